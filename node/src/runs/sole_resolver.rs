//! Lets only one host resolve a run at a time, among the hosts that can reach each other.
//!
//! A host first notes that it is resolving the run, and then asks all the others whether they are. So of two that begin
//! together, at least one sees the other. The one whose name sorts later gives up, and the other waits for it. The note
//! stays until every host has been told of the new epoch, so a later resolution starts from that.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use wvm_protocol::peer;
use wvm_types::{Name, RunId};
use wvm_worklet::{Reason, Refusal};

use super::RunManager;
use crate::QUESTION;

const ASK_AGAIN: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(10);

/// This host's note that it is resolving a run.
pub(super) struct Resolving<'a> {
    manager: &'a RunManager,
    run: RunId,
}

impl Drop for Resolving<'_> {
    fn drop(&mut self) {
        self.manager.resolving.lock().remove(&self.run);
    }
}

fn is_taken(host: &Name) -> Refusal {
    Reason::Replayed.because(format!("the run is being resolved through {host} already: look at it again"))
}

impl RunManager {
    pub fn is_resolving(&self, run: RunId) -> bool {
        self.resolving.lock().contains(&run)
    }

    /// Ends once no other host that answers is resolving the run.
    pub(super) async fn become_sole_resolver(&self, run: RunId) -> Result<Resolving<'_>, Refusal> {
        if !self.resolving.lock().insert(run) {
            return Err(is_taken(&self.name));
        }
        let note = Resolving { manager: self, run };
        let give_up = Instant::now() + PATIENCE;
        loop {
            let answers = self.peers.gather(peer::IS_RESOLVING.at(run).urgent_if(true), QUESTION).await.answers;
            match answers.into_iter().find(|(_, is_resolving)| *is_resolving) {
                None => return Ok(note),
                Some((rival, _)) if rival < self.name || Instant::now() >= give_up => return Err(is_taken(&rival)),
                Some(_) => sleep(ASK_AGAIN).await,
            }
        }
    }
}
