//! `approve`, `answer`, `deny` and `resolve`: what an operator signs about a run as it stands.

use anstream::println;
use anyhow::{Context as _, Result, ensure};
use clap::{ArgGroup, Args};
use wvm_fleet::clock;
use wvm_types::{RunId, text::join};
use wvm_worklet::{Decision, Report, Resolution, Run, Status, Verifier};

use super::{Exit, Remote, given, paint, pair};
use crate::{
    operator::{Operator, Uploads},
    protocol::Ordered,
};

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
    #[command(flatten)]
    remote: Remote,
}

impl Resolve {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, id) = (self.remote.operator().await?, self.id);
        let host = operator.settle_on_one().await?;
        let (run, Report { status, .. }) = verified(&operator, id).await?;
        ensure!(
            matches!(status, Status::InDoubt | Status::Waiting),
            "run {id} is {status}, so there is nothing to resolve"
        );
        let order = operator.signer().sign(&Resolution {
            run: id,
            point: run.point(),
            host: host.clone(),
            retry: !self.fail,
            at: clock::now(),
        });
        self.remote.output.show(
            &operator.post::<Ordered>("/v1/resolutions", &order, &Uploads::new()).await?,
            |ordered| {
                if !ordered.unreachable.is_empty() {
                    paint::warn(format_args!(
                        "work may be repeated until these hosts hear of it: {}",
                        join(&ordered.unreachable, ", ")
                    ));
                }
                println!("{host} has taken the run over. To follow it: wvm status {id} --wait");
            },
        )
    }
}

impl Approve {
    pub(super) async fn main(self) -> Result<Exit> {
        let input = given(&self.input)?;
        decide(&self.remote, self.id, self.step, |decision| Decision { input, ..decision }).await
    }
}

impl Deny {
    pub(super) async fn main(self) -> Result<Exit> {
        decide(&self.remote, self.id, None, |decision| Decision { approve: false, reason: self.reason, ..decision })
            .await
    }
}

/// What is signed is derived from the run's signatures, and not from what a host says of them.
async fn verified(operator: &Operator, id: RunId) -> Result<(Run, Report)> {
    let report: Report = operator.get(&format!("/v1/runs/{id}")).await?;
    let run = Verifier::new(operator.credentials.trust.clone()).open(report.receipt.as_deref().unwrap_or_default())?;
    ensure!(run.id == id, "the host answered with another run");
    Ok((run, report))
}

async fn decide(
    remote: &Remote,
    id: RunId,
    step: Option<String>,
    fill: impl FnOnce(Decision) -> Decision,
) -> Result<Exit> {
    let operator = remote.operator().await?;
    let (run, report) = verified(&operator, id).await?;
    let status = report.waiting_for.map_or(report.status.to_string(), |awaited| format!("waiting for {awaited}"));
    let waiting = run.awaited_approval().and(run.due_step());
    let waiting = waiting.with_context(|| format!("run {id} is not waiting for a person: it is {status}"))?;
    ensure!(step.is_none_or(|step| step == waiting), "the step that waits is `{waiting}`");
    let decision = fill(Decision {
        run: id,
        point: run.point(),
        approve: true,
        input: Default::default(),
        reason: None,
        at: clock::now(),
    });
    operator.post::<()>("/v1/decisions", &operator.signer().sign(&decision), &Uploads::new()).await?;
    remote.output.show(&serde_json::json!({"run": id, "step": waiting, "approved": decision.approve}), |_| {
        let verb = if decision.approve { "Approved" } else { "Denied" };
        println!("{verb} step {waiting} of {}. To follow it: wvm status {id} --wait", run.plan.name);
    })
}
