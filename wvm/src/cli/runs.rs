//! `run`, `rerun`, `status` and `cancel`.

use std::{collections::BTreeSet, path::PathBuf};

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use wvm_author::{Own, Worklet};
use wvm_protocol::Fate;
use wvm_types::{Object, RunId, Span, text::hint};
use wvm_worklet::{Report, Status};

use super::{Exit, Follower, Remote, given, outputs, paint, pair, stop_signal};
use crate::{
    operator::{Launched, Operator, RerunChoices, Trouble},
    profile,
};

/// A worklet and its parameters.
#[derive(Args)]
pub(super) struct Launch {
    /// A worklet's folder or file, or oci://REGISTRY/NAME:TAG
    path: PathBuf,
    /// Set a parameter, over the operator's profile
    #[arg(short, long = "param", value_name = "KEY=VALUE", value_parser = pair::<String, String>)]
    params: Vec<(String, String)>,
}

impl Launch {
    pub(super) fn load(&self, own: Own, remote: &Remote) -> Result<(Worklet, Object)> {
        let (flags, worklet) = (given(&self.params)?, Worklet::load(&self.path, own)?);
        worklet.warnings().iter().for_each(paint::warn);
        let params = profile::bind(&remote.home.path()?, &worklet.plan, flags)?;
        Ok((worklet, params))
    }
}

/// What to do with a run once it is launched.
#[derive(Args)]
struct Following {
    /// Print the run's id once it is launched, and return
    #[arg(long)]
    detach: bool,
    /// Stop following after this long; the run goes on
    #[arg(long, value_name = "DURATION", conflicts_with = "detach")]
    timeout: Option<Span>,
}

impl Following {
    /// Learns of the fleet's other hosts, since the run may outlast those that the operator's file lists.
    async fn prepare(&self, remote: &Remote, operator: &Operator) -> Result<()> {
        if remote.via.is_none() && !self.detach {
            operator.hosts().await?;
        }
        Ok(())
    }

    async fn show(&self, remote: &Remote, operator: &Operator, Launched { run, warning }: Launched) -> Result<Exit> {
        if let Some(warning) = warning {
            paint::warn(warning);
        }
        if self.detach {
            return remote.output.show(&run, |run| println!("{}", run.id));
        }
        show(remote, operator, run, self.timeout).await.map(|run| Exit::from(&run))
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    launch: Launch,
    /// Walk the route, make the reads, and report the changes without making them
    #[arg(long)]
    dry_run: bool,
    /// Launch only once for this key; a repeat shows the first run
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    following: Following,
    #[command(flatten)]
    remote: Remote,
}

impl Run {
    pub(super) async fn main(self) -> Result<Exit> {
        ensure!(self.key.as_deref() != Some(""), "--key is empty");
        let (worklet, params) = self.launch.load(Own::Build, &self.remote)?;
        let operator = self.remote.operator_with_urgency(worklet.plan.is_urgent()).await?;
        self.following.prepare(&self.remote, &operator).await?;
        let launched = operator.launch_once(&worklet, &params, self.key.as_deref(), self.dry_run).await?;
        self.following.show(&self.remote, &operator, launched).await
    }
}

#[derive(Args)]
pub struct Rerun {
    id: RunId,
    /// Begin at this step, with the state that the run ended with and the outputs of the steps above
    #[arg(long, value_name = "STEP")]
    from: Option<String>,
    /// Walk the route, make the reads, and report the changes without making them
    #[arg(long)]
    dry_run: bool,
    /// Make the changes, although the earlier run was a dry run
    #[arg(long, conflicts_with = "dry_run")]
    for_real: bool,
    #[command(flatten)]
    following: Following,
    #[command(flatten)]
    remote: Remote,
}

impl Rerun {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let dry_run = (self.dry_run || self.for_real).then_some(self.dry_run);
        self.following.prepare(&self.remote, &operator).await?;
        let launched = operator.rerun(self.id, RerunChoices { from: self.from, dry_run, key: None }).await?;
        self.following.show(&self.remote, &operator, launched).await
    }
}

impl From<Fate> for Exit {
    fn from(fate: Fate) -> Self {
        match fate {
            Fate::Made => Self::Succeeded,
            Fate::Refused => Self::Failed,
            Fate::Pending => Self::Unknown,
        }
    }
}

impl From<&Report> for Exit {
    fn from(run: &Report) -> Self {
        if run.status.is_final() { Self::failed_if(run.status != Status::Succeeded) } else { Self::Unknown }
    }
}

/// Gives the run when it has ended, or as it stands after `patience`. If `is_live`, each hop is printed as it ends.
pub(super) async fn follow(operator: &Operator, run: Report, patience: Option<Span>, is_live: bool) -> Result<Report> {
    let (id, stopped) = (run.id, stop_signal()?);
    tokio::select! {
        run = Follower::new(operator, is_live).follow(run, patience) => run,
        () = stopped => Err(Trouble::Unknown(format!("interrupted. The run goes on: `wvm status {id}` shows it, `wvm cancel {id}` stops it")))?,
    }
}

async fn show(remote: &Remote, operator: &Operator, run: Report, patience: Option<Span>) -> Result<Report> {
    let run = follow(operator, run, patience, !remote.output.json).await?;
    remote.output.show(&run, |_| {})?;
    Ok(run)
}

#[derive(Args)]
pub struct Show {
    id: RunId,
    /// Follow it until it ends
    #[arg(long)]
    wait: bool,
    /// Stop following after this long
    #[arg(long, value_name = "DURATION", requires = "wait")]
    timeout: Option<Span>,
    /// Print the whole output of this step, by host
    #[arg(long = "output", value_name = "STEP", conflicts_with = "json")]
    step: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

impl Show {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let run = operator.report(self.id).await?;
        let patience = if self.wait { self.timeout } else { Some(Span::ZERO) };
        let Some(step) = self.step else { return Ok(Exit::from(&show(&self.remote, &operator, run, patience).await?)) };
        let run = follow(&operator, run, patience, false).await?;
        let visits = || run.trail.iter().filter(|record| record.control.is_none() && !record.undo);
        let of_step = Vec::from_iter(visits().filter(|record| record.step == step));
        let steps = BTreeSet::from_iter(visits().map(|record| &record.step));
        ensure!(!of_step.is_empty(), "no step called `{step}` has ended in this run: {}", hint(&step, steps));
        outputs::print(&of_step);
        Ok(Exit::from(&run))
    }
}

#[derive(Args)]
pub struct Cancel {
    id: RunId,
    /// How long to watch it undo
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    timeout: Span,
    #[command(flatten)]
    remote: Remote,
}

impl Cancel {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator_with_urgency(true).await?;
        let cancelling = operator.cancel(self.id).await?;
        let run = show(&self.remote, &operator, cancelling.run.clone(), Some(self.timeout)).await?;
        let result = cancelling.result(&run);
        if result.fate != Fate::Made {
            paint::warn(result.text);
        }
        Ok(result.fate.into())
    }
}
