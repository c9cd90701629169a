//! What an operator signs about a run as it stands, and what came of it. The command line and the console both come
//! through here.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use serde::Serialize;
use wvm_author::Uploads;
use wvm_fleet::{Link, clock};
use wvm_gauges::Deployment;
use wvm_protocol::{Amended, Applied, Cancellation, Fate, Ordered, Route, RunQuery, WaitQuery, routes};
use wvm_types::{Digest, Name, Object, RunId, Signed, Span, text::join};
use wvm_worklet::{Amendment, Decision, Edit, Report, Resolution, Run, Status, Verifier};

use super::{Operator, Trouble, call_uploading};

/// The longest that one request waits for a run to take an edit.
const POLL: Duration = Duration::from_secs(15);
/// How often, and how far apart, a run is looked at to see what it has made of a decision.
const LOOKS: u32 = 20;
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

/// What came of an order, in words for the person who gave it.
#[derive(Serialize)]
pub struct OrderResult {
    pub fate: Fate,
    pub text: String,
    pub warnings: Vec<String>,
}

impl OrderResult {
    pub fn new(fate: Fate, text: impl Into<String>) -> Self {
        Self { fate, text: text.into(), warnings: Vec::new() }
    }

    pub fn warning(mut self, warning: Option<String>) -> Self {
        self.warnings.extend(warning);
        self
    }
}

/// Nothing but the input for an approval, or a denial's reason.
pub enum Answer {
    Approve(Object),
    Deny(Option<String>),
}

pub struct Decided {
    pub step: String,
    pub result: OrderResult,
}

pub struct Resolving {
    pub retry: bool,
    pub force: bool,
}

/// A cancellation that has been sent, or that came too late to be.
pub struct Cancelling {
    /// As it was before.
    pub run: Report,
    untold: Vec<Name>,
}

impl Cancelling {
    /// What it has come to, given the run as it stands now.
    pub fn result(&self, now: &Report) -> OrderResult {
        let left = (!now.remains_changed.is_empty()).then(|| {
            let changes = now.remains_changed.iter().map(|it| format!("{} on {}", it.step, it.host));
            format!("this remains changed: {}", join(changes, ", "))
        });
        let is_unheard = now.custodian.as_ref().is_some_and(|custodian| self.untold.contains(custodian));
        match now.status {
            Status::Cancelled if self.run.status.is_final() => OrderResult::new(Fate::Made, "It had been cancelled."),
            Status::Cancelled => OrderResult::new(Fate::Made, "Cancelled.").warning(left),
            Status::Succeeded => {
                OrderResult::new(Fate::Refused, "It had succeeded, so nothing was cancelled or undone.")
            }
            status if status.is_final() => {
                OrderResult::new(Fate::Refused, format!("The run ended as {status}, not as cancelled."))
            }
            status if status == Status::InDoubt || is_unheard => OrderResult::new(
                Fate::Pending,
                format!(
                    "The cancellation is recorded, but the host that has the run has not heard, and may go on with it. \
                     If that host is gone for good: `wvm resolve {} --fail`",
                    now.id
                ),
            ),
            _ => OrderResult::new(Fate::Made, "Its host has the cancellation, and the run has yet to stop and undo."),
        }
    }
}

impl Operator {
    pub async fn report(&self, run: RunId) -> Result<Report, Trouble> {
        self.call(routes::RUN.at(run).query(&RunQuery::default())).await
    }

    /// What is signed is derived from the run's signatures, and not from what a host says of them.
    pub async fn verified(&self, id: RunId) -> Result<(Run, Report)> {
        let report = self.report(id).await?;
        let run = Verifier::new(self.credentials.trust.clone()).open(report.receipt.as_deref().unwrap_or_default())?;
        ensure!(run.id == id, "the host answered with another run");
        Ok((run, report))
    }

    /// With `step`, only if that is the one that waits. With `point`, only if the run still stands there.
    pub async fn decide(
        &self,
        id: RunId,
        step: Option<String>,
        point: Option<Digest>,
        answer: Answer,
    ) -> Result<Decided> {
        let (run, before) = self.verified(id).await?;
        let status = before.waiting_for.as_ref().map_or(before.status.to_string(), |it| format!("waiting for {it}"));
        let waiting = run.awaited_approval().and(run.due_step());
        let waiting = waiting.with_context(|| format!("run {id} is not waiting for a person: it is {status}"))?;
        ensure!(step.is_none_or(|step| step == waiting), "the step that waits is `{waiting}`");
        ensure!(
            point.is_none_or(|point| point == run.point()),
            "the run has moved or been edited since you looked, so nothing was decided: look at it again"
        );
        let (approve, input, reason) = match answer {
            Answer::Approve(input) => (true, input, None),
            Answer::Deny(reason) => (false, Object::new(), reason),
        };
        let decision = Decision { run: id, point: run.point(), approve, input, reason, at: clock::now() };
        self.call(routes::DECIDE.json(&self.signer().sign(&decision))).await?;

        let (verb, noun) = if approve { ("Approved", "approval") } else { ("Denied", "denial") };
        let result = match self.still_awaited(&run, before.waiting_for).await {
            None => OrderResult::new(Fate::Made, format!("{verb} step `{waiting}` of {}.", run.plan.name)),
            Some(awaited) => OrderResult::new(
                Fate::Pending,
                format!("Your {noun} is recorded. Step `{waiting}` still waits for {awaited}."),
            ),
        };
        Ok(Decided { step: waiting.into(), result })
    }

    /// What a run waits for once it has counted a new decision, unless it has gone on.
    async fn still_awaited(&self, run: &Run, before: Option<String>) -> Option<String> {
        for _ in 0..LOOKS {
            match self.verified(run.id).await {
                Ok((now, _)) if now.point() != run.point() => return None,
                Ok((_, now)) if now.waiting_for.is_some() && now.waiting_for != before => return now.waiting_for,
                Ok(_) => tokio::time::sleep(BETWEEN_LOOKS).await,
                Err(_) => break,
            }
        }
        Some(before.unwrap_or("its host to count that".into()))
    }

    pub async fn cancel(&self, id: RunId) -> Result<Cancelling, Trouble> {
        let run = self.report(id).await?;
        let mut untold = Vec::new();
        if !run.status.is_final() {
            untold = self.call(routes::CANCEL.json(&self.signer().sign(&Cancellation { run: id }))).await?.unreachable;
        }
        Ok(Cancelling { run, untold })
    }

    /// Has the first host that answers take a run over.
    pub async fn resolve(&self, id: RunId, Resolving { retry, force }: Resolving) -> Result<(Ordered, OrderResult)> {
        let (run, Report { status, .. }) = self.verified(id).await?;
        ensure!(
            matches!(status, Status::InDoubt | Status::Waiting),
            "run {id} is {status}, so there is nothing to resolve"
        );
        ensure!(!force || run.is_witnessed(), "run {id} has no witnesses, so it needs no --force");
        let point = run.point();
        let send = |link: Link| async move {
            let host = link.peer.name.clone();
            let order = Resolution { run: id, point, host: host.clone(), retry, at: clock::now(), force };
            let request = routes::RESOLVE.json(&self.signer().sign(&order));
            Ok((host, call_uploading(&link, &request, self.is_urgent, &Uploads::new()).await?))
        };
        let (host, ordered) = self.first_that_answers(send).await?;
        let warning = match force {
            true => {
                Some("the run has no witnesses any more: a change may be made twice, and nothing takes it over".into())
            }
            false => (!ordered.unreachable.is_empty() && !run.is_witnessed()).then(|| {
                format!("work may be repeated until these hosts hear of it: {}", join(&ordered.unreachable, ", "))
            }),
        };
        Ok((ordered, OrderResult::new(Fate::Made, format!("{host} has taken the run over.")).warning(warning)))
    }

    /// Sends edits to a run, and waits up to `patience` for it to judge them.
    pub async fn reroute(&self, run: RunId, edits: Vec<Edit>, patience: Span) -> Result<(Amended, OrderResult)> {
        let asked = join(&edits, "; ");
        let order = self.signer().sign(&Amendment { run, edits, at: clock::now() });
        let until = Instant::now() + patience.duration();
        let amended = loop {
            let wait = until.saturating_duration_since(Instant::now()).min(POLL);
            let query = WaitQuery { wait: Some(Span::of(wait)) };
            let amended = self.call(routes::AMEND.query(&query).json(&order)).await?;
            if amended.outcome != Fate::Pending || wait < POLL {
                break amended;
            }
        };
        let text = match amended.outcome {
            Fate::Made => format!("Rerouted: {asked}."),
            Fate::Refused => format!("Refused: {}", amended.error.as_deref().unwrap_or_default()),
            Fate::Pending => "The run is busy, and judges the edit when it next waits or ends a step.".into(),
        };
        let untold = (amended.outcome == Fate::Pending && !amended.unreachable.is_empty())
            .then(|| format!("these hosts have not heard of it: {}", join(&amended.unreachable, ", ")));
        let result = OrderResult::new(amended.outcome, text).warning(untold);
        Ok((amended, result))
    }

    /// Signs and sends a document that needs no module: a removal, a switch or a directive.
    pub async fn publish(&self, route: Route<(), Signed, Applied>, document: &Deployment) -> Result<Applied, Trouble> {
        self.call(route.json(&self.signer().sign(document))).await
    }
}
