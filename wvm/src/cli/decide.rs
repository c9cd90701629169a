//! `approve`, `answer`, `deny` and `resolve`: what an operator signs about a run as it stands.

use anstream::println;
use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use wvm_fleet::clock;
use wvm_protocol::routes;
use wvm_types::{RunId, text::join};
use wvm_worklet::{Report, Resolution, Status};

use super::{Exit, Remote, given, paint, pair};
use crate::operator::Answer;

#[derive(Args)]
pub struct Approve {
    id: RunId,
    /// A value that the step asks for
    #[arg(short = 'p', long = "input", value_name = "KEY=VALUE", value_parser = pair::<String, String>)]
    input: Vec<(String, String)>,
    /// Decide only if this is the step that waits
    #[arg(long, value_name = "ID")]
    step: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Args)]
pub struct Deny {
    id: RunId,
    /// Why, for the report
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Args)]
#[command(group = ArgGroup::new("how").required(true))]
pub struct Resolve {
    id: RunId,
    /// Count the step that is due as interrupted, and follow its `on_failure`
    #[arg(long, group = "how")]
    fail: bool,
    /// Set out for that step again, although it may have been done
    #[arg(long, group = "how")]
    retry: bool,
    /// Go on without the run's witnesses, when no majority of them answers
    ///
    /// The host that had the run is then not fenced off. So a change may be made twice, the run may end in two ways, and
    /// nothing takes it over again.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Resolve {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, id) = (self.remote.operator_with_urgency(true).await?, self.id);
        let host = operator.settle_on_one().await?;
        let (run, Report { status, .. }) = operator.verified(id).await?;
        ensure!(
            matches!(status, Status::InDoubt | Status::Waiting),
            "run {id} is {status}, so there is nothing to resolve"
        );
        ensure!(!self.force || run.is_witnessed(), "run {id} has no witnesses, so it needs no --force");
        let order = operator.signer().sign(&Resolution {
            run: id,
            point: run.point(),
            host: host.clone(),
            retry: !self.fail,
            at: clock::now(),
            force: self.force,
        });
        self.remote.output.show(&operator.call(routes::RESOLVE.json(&order)).await?, |ordered| {
            if self.force {
                paint::warn(format_args!(
                    "the run has no witnesses any more: a change may be made twice, and nothing takes it over"
                ));
            } else if !ordered.unreachable.is_empty() && !run.is_witnessed() {
                paint::warn(format_args!(
                    "work may be repeated until these hosts hear of it: {}",
                    join(&ordered.unreachable, ", ")
                ));
            }
            println!("{host} has taken the run over. To follow it: wvm status {id} --wait");
        })
    }
}

impl Approve {
    pub(super) async fn main(self) -> Result<Exit> {
        decide(&self.remote, self.id, self.step, Answer::Approve(given(&self.input)?)).await
    }
}

impl Deny {
    pub(super) async fn main(self) -> Result<Exit> {
        decide(&self.remote, self.id, None, Answer::Deny(self.reason)).await
    }
}

async fn decide(remote: &Remote, id: RunId, step: Option<String>, answer: Answer) -> Result<Exit> {
    let approved = matches!(answer, Answer::Approve(_));
    let run = remote.operator().await?.decide(id, step, answer).await?;
    let waiting = run.due_step().unwrap_or_default();
    remote.output.show(&serde_json::json!({"run": id, "step": waiting, "approved": approved}), |_| {
        let verb = if approved { "Approved" } else { "Denied" };
        println!("{verb} step {waiting} of {}. To follow it: wvm status {id} --wait", run.plan.name);
    })
}
