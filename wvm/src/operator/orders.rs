//! What an operator signs about the fleet as it stands. The command line and the console both come through here.

use anyhow::{Context as _, Result, ensure};
use wvm_fleet::clock;
use wvm_gauges::Deployment;
use wvm_protocol::{Applied, Cancellation, Ordered, Route, RunQuery, routes};
use wvm_types::{Object, RunId, Signed};
use wvm_worklet::{Decision, Report, Run, Verifier};

use super::{Operator, Trouble};

/// Nothing but the input for an approval, or a denial's reason.
pub enum Answer {
    Approve(Object),
    Deny(Option<String>),
}

impl Operator {
    /// What is signed is derived from the run's signatures, and not from what a host says of them.
    pub async fn verified(&self, id: RunId) -> Result<(Run, Report)> {
        let report = self.report(id).await?;
        let run = Verifier::new(self.credentials.trust.clone()).open(report.receipt.as_deref().unwrap_or_default())?;
        ensure!(run.id == id, "the host answered with another run");
        Ok((run, report))
    }

    /// With `step`, only if that is the one that waits. Gives the run as it was.
    pub async fn decide(&self, id: RunId, step: Option<String>, answer: Answer) -> Result<Run> {
        let (run, report) = self.verified(id).await?;
        let status = report.waiting_for.map_or(report.status.to_string(), |awaited| format!("waiting for {awaited}"));
        let waiting = run.awaited_approval().and(run.due_step());
        let waiting = waiting.with_context(|| format!("run {id} is not waiting for a person: it is {status}"))?;
        ensure!(step.is_none_or(|step| step == waiting), "the step that waits is `{waiting}`");
        let (approve, input, reason) = match answer {
            Answer::Approve(input) => (true, input, None),
            Answer::Deny(reason) => (false, Object::new(), reason),
        };
        let decision = Decision { run: id, point: run.point(), approve, input, reason, at: clock::now() };
        self.call(routes::DECIDE.json(&self.signer().sign(&decision))).await?;
        Ok(run)
    }

    pub async fn report(&self, run: RunId) -> Result<Report, Trouble> {
        self.call(routes::RUN.at(run).query(&RunQuery::default())).await
    }

    pub async fn cancel(&self, run: RunId) -> Result<Ordered, Trouble> {
        self.call(routes::CANCEL.json(&self.signer().sign(&Cancellation { run }))).await
    }

    /// Signs and sends a document that needs no module: a removal, a switch or a directive.
    pub async fn publish(&self, route: Route<(), Signed, Applied>, document: &Deployment) -> Result<Applied, Trouble> {
        self.call(route.json(&self.signer().sign(document))).await
    }
}
