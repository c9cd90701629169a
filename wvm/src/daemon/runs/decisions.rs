//! Gets an operator's decision to the host where the run waits for it.

use std::sync::Arc;

use tracing::{error, info};
use wvm_fleet::clock;
use wvm_types::{Digest, Signed, Time, to_json};
use wvm_worklet::{Decision, Reason, Refusal, Run};

use super::{Held, NotTaken};
use crate::{
    daemon::{Node, peers::QUESTION},
    journal::once,
};

pub const DECISIONS_PATH: &str = "/peer/v1/decisions";

fn prefix(point: Digest) -> String {
    format!("decision/{point}/")
}

impl Held {
    /// Counts the decisions once another has come, the run is cancelled, or it is `until`.
    pub(super) async fn count(&mut self, until: Time, cancelled: bool) {
        let seat = self.node.board.seat(self.run().id);
        let mut mail = std::pin::pin!(seat.mail.notified());
        mail.as_mut().enable();
        if self.decisions().len() == self.counted {
            tokio::select! {
                () = mail => {}
                () = clock::sleep_until(until) => {}
                () = seat.cancelled.cancelled(), if !cancelled => {}
            }
        }
        let decisions = self.decisions();
        self.counted = decisions.len();
        self.custody.count(&decisions, &self.node.verifier);
    }

    fn decisions(&self) -> Vec<Signed> {
        let stored = self.node.journal.look(|db| once::answers_under(db, &prefix(self.run().point())));
        let stored = stored.inspect_err(|why| error!(run = %self.run().id, "{why:#}")).unwrap_or_default();
        stored.iter().filter_map(|json| serde_json::from_slice(json).ok()).collect()
    }
}

impl Node {
    /// Returns once the run's custodian has committed the decision. With `relay`, that may be another host.
    pub async fn decide(self: Arc<Self>, signed: Signed, relay: bool) -> Result<(), NotTaken> {
        let (Decision { run: id, .. }, _) = self.trust.open(&signed).map_err(Refusal::from)?;
        let found = if relay { self.find(id).await? } else { self.known(id)? };
        let found =
            found.ok_or_else(|| Reason::Unauthorized.because(format!("no host that answers knows of a run {id}")))?;
        let run: &Run = &found.run;
        let (decision, signer) =
            self.verifier.decision(run, &signed).map_err(|why| Reason::Unauthorized.because(why))?;
        let custodian = run.witness();
        if *custodian != self.name && relay {
            let relayed = self.ask(custodian, DECISIONS_PATH, Some(to_json(&signed).into()), QUESTION).await;
            return relayed.map(drop).map_err(|why| NotTaken::Busy(format!("{custodian} has the run: {why}")));
        }
        let (key, keep_until) = (format!("{}{}", prefix(decision.point), signer.name), run.last_moment());
        let earlier = self.journal.write(move |db| once::settle(db, &key, &to_json(&signed), keep_until)).await?;
        let earlier = earlier.and_then(|json| self.verifier.decision(run, &serde_json::from_slice(&json).ok()?).ok());
        if earlier.is_some_and(|(earlier, _)| (earlier.approve, earlier.input) != (decision.approve, decision.input)) {
            return Err(Reason::Replayed
                .because(format!("{signer} has decided otherwise already: `wvm cancel` stops the run"))
                .into());
        }
        info!(run = %id, by = %signer.name, "{}", if decision.approve { "approved" } else { "denied" });
        self.board.seat(id).mail.notify_waiters();
        Ok(())
    }
}
