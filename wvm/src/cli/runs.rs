//! `run`, `rerun`, `status` and `cancel`.

use std::path::PathBuf;

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use wvm_author::{Own, Worklet};
use wvm_protocol::Fate;
use wvm_types::{Object, RunId, Span};
use wvm_worklet::{Report, Status};

use super::{Exit, Follower, Remote, given, paint, pair, stop_signal};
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
        follow(remote, operator, run, self.timeout).await.map(|run| exit(&run))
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

fn exit(run: &Report) -> Exit {
    match run.status {
        Status::Succeeded => Exit::Succeeded,
        status if status.is_final() => Exit::Failed,
        _ => Exit::Unknown,
    }
}

async fn follow(remote: &Remote, operator: &Operator, run: Report, patience: Option<Span>) -> Result<Report> {
    let (id, stopped) = (run.id, stop_signal()?);
    let run = tokio::select! {
        run = Follower::new(operator, !remote.output.json).follow(run, patience) => run?,
        () = stopped => Err(Trouble::Unknown(format!("interrupted. The run goes on: `wvm status {id}` shows it, `wvm cancel {id}` stops it")))?,
    };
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
    #[command(flatten)]
    remote: Remote,
}

impl Show {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let run = operator.report(self.id).await?;
        follow(&self.remote, &operator, run, if self.wait { self.timeout } else { Some(Span::ZERO) })
            .await
            .map(|run| exit(&run))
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
        let run = follow(&self.remote, &operator, cancelling.run.clone(), Some(self.timeout)).await?;
        let result = cancelling.result(&run);
        if result.fate != Fate::Made {
            paint::warn(result.text);
        }
        Ok(result.fate.into())
    }
}
