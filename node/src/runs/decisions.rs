//! Gets an operator's decision to the host where the run waits for it.

use std::sync::Arc;

use tracing::info;
use wvm_protocol::peer;
use wvm_types::{Signed, to_json};
use wvm_worklet::{
    Decision, Reason, Refusal, Run,
    topics::{self, TopicRecord},
};

use super::{NotTaken, RunManager};
use crate::QUESTION;

impl RunManager {
    /// Returns once the run's custodian has committed the decision. With `relay`, that may be another host.
    pub async fn decide(self: Arc<Self>, signed: Signed, relay: bool) -> Result<(), NotTaken> {
        let (Decision { run: id, .. }, _) = self.trust.open(&signed).map_err(Refusal::from)?;
        let found = if relay { self.find(id).await? } else { self.known(id)? };
        let found =
            found.ok_or_else(|| Reason::Unauthorized.because(format!("no host that answers knows of a run {id}")))?;
        let run: &Run = &found.run;
        let (decision, signer) =
            self.verifier.decision(run, &signed).map_err(|why| Reason::Unauthorized.because(why))?;
        let custodian = run.last_hop();
        if *custodian != self.name && relay {
            let relayed = self.peers.ask(custodian, peer::DECIDE.json(&signed), QUESTION).await;
            return relayed.map_err(|why| NotTaken::Busy(format!("{custodian} has the run: {why}")));
        }
        let (topic, key) = (topics::run(id), format!("{}{}", topics::decisions(decision.point), signer.name));
        let earlier = self
            .journal
            .post(TopicRecord { topic, key, body: to_json(&signed), keep_until: run.last_moment() })
            .await?;
        let earlier = earlier.and_then(|json| self.verifier.decision(run, &serde_json::from_slice(&json).ok()?).ok());
        if earlier.is_some_and(|(earlier, _)| (earlier.approve, earlier.input) != (decision.approve, decision.input)) {
            return Err(Reason::Replayed
                .because(format!("{signer} has decided otherwise already: `wvm cancel` stops the run"))
                .into());
        }
        info!(run = %id, by = %signer.name, "{}", if decision.approve { "approved" } else { "denied" });

        Ok(())
    }
}
