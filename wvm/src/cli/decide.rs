//! `approve`, `answer` and `deny`.

use anstream::println;
use anyhow::{Context as _, Result, ensure};
use clap::Args;
use wvm_fleet::clock;
use wvm_types::RunId;
use wvm_worklet::{Decision, Report, Verifier};

use super::{Exit, Remote, given, pair};
use crate::operator::Uploads;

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

async fn decide(
    remote: &Remote,
    id: RunId,
    step: Option<String>,
    fill: impl FnOnce(Decision) -> Decision,
) -> Result<Exit> {
    let operator = remote.operator().await?;
    let report: Report = operator.get(&format!("/v1/runs/{id}")).await?;
    // What is signed comes from the signatures, and not from what a host says of them.
    let run = Verifier::new(operator.credentials.trust.clone()).open(&report.receipt.unwrap_or_default())?;
    let waiting = run.awaited_approval().filter(|_| run.id == id).and(run.due_step());
    let waiting = waiting.with_context(|| format!("run {id} is {}, and not waiting for a person", report.status))?;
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
