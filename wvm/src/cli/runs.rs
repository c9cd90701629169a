//! `run`, `rerun`, `status` and `cancel`.

use std::{collections::BTreeSet, path::PathBuf};

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use http::StatusCode;
use wvm_author::{Own, Worklet};
use wvm_protocol::new_run_id;
use wvm_types::{Digest, Object, Outcome, RunId, Span, text::join};
use wvm_worklet::{Report, Status};

use super::{Exit, Follower, Remote, given, paint, pair, stop_signal};
use crate::{
    operator::{Operator, Trouble},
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
        let mut params = profile::params(&remote.home.path()?, &worklet.plan)?;
        params.extend(flags);
        let params = worklet.plan.bind(&params).map_err(anyhow::Error::msg)?;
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

    async fn show(&self, remote: &Remote, operator: &Operator, run: Report) -> Result<Exit> {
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
        let id = match &self.key {
            Some(key) => Digest::of_parts(&[b"key", key.as_bytes(), &[self.dry_run.into()]]).into(),
            None => new_run_id(),
        };
        let run = match self.earlier(&operator, id).await? {
            Some(earlier) => earlier,
            None => {
                self.following.prepare(&self.remote, &operator).await?;
                operator.launch(&worklet, &params, (id, self.dry_run), None).await?
            }
        };
        self.following.show(&self.remote, &operator, run).await
    }

    async fn earlier(&self, operator: &Operator, id: RunId) -> Result<Option<Report>> {
        if self.key.is_none() {
            return Ok(None);
        }
        match operator.report(id).await {
            Err(Trouble::Refused(StatusCode::NOT_FOUND, _)) => Ok(None),
            found => {
                let run = found?;
                paint::warn(format_args!(
                    "this key launched {} {}, and nothing is launched now",
                    run.name,
                    paint::ago(run.launched)
                ));
                Ok(Some(run))
            }
        }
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
    #[command(flatten)]
    following: Following,
    #[command(flatten)]
    remote: Remote,
}

impl Rerun {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let (earlier, _) = operator.verified(self.id).await?;
        let rerun = earlier.prepare_rerun(self.from.as_deref()).map_err(anyhow::Error::msg)?;
        let undone =
            earlier.visits().filter(|it| it.outcome == Outcome::Undone && rerun.earlier.contains_key(&it.step));
        let undone = BTreeSet::from_iter(undone.map(|it| &it.step));
        if !undone.is_empty() {
            paint::warn(format_args!("these steps were undone, and are not done again: {}", join(undone, ", ")));
        }
        self.following.prepare(&self.remote, &operator).await?;
        let run = operator.rerun(&earlier, rerun, self.dry_run || earlier.is_dry()).await?;
        self.following.show(&self.remote, &operator, run).await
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
        let run: Report = operator.report(self.id).await?;
        let mut untold = Vec::new();
        if !run.status.is_final() {
            untold = operator.cancel(self.id).await?.unreachable;
        }
        let run = follow(&self.remote, &operator, run, Some(self.timeout)).await?;
        if run.status.is_final() && run.status != Status::Cancelled {
            paint::warn(format_args!("the run ended as {}, not as cancelled", run.status));
            return Ok(Exit::Failed);
        }
        if run.status == Status::InDoubt || run.custodian.is_some_and(|custodian| untold.contains(&custodian)) {
            paint::warn(format_args!(
                "the cancellation is recorded, but the host that has the run has not heard, and may go on with it. \
                 If that host is gone for good: wvm resolve {} --fail",
                self.id
            ));
            return Ok(Exit::Unknown);
        }
        Ok(Exit::Succeeded)
    }
}
