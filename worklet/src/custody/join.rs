//! `visit = "all"`: the run stays on one host while a clone goes to each host of a wave, and brings back its entry.
//!
//! A clone is a custody like any other, so promises 1 to 3 hold for each of them.

use serde_json::Value;
use wvm_types::{Signed, Span, Time, text::join};

use super::{Custody, Ending, Next, Phase, Work};
use crate::{Refusal, Verifier, World, route::Stop};

/// How long a wave may take before the run says whom it waits for.
const QUIET: Span = Span::seconds(3);
const NAMED: usize = 8;

impl Custody {
    /// Takes the entry that a clone has brought back. The next turn commits it.
    pub fn adopt(&mut self, entry: Signed, verifier: &Verifier) -> Result<(), Refusal> {
        verifier.extend(&mut self.run, entry).map(|()| self.dirty = true)
    }

    pub(super) fn join(&mut self, stop: &Stop, (since, forked): (Time, bool), world: &dyn World) -> Next {
        let out = self.run.route.clones_out();
        if out.is_empty() {
            let ending = Ending::success(Value::Null);
            return self.conclude(stop, Work::since(since), ending, world);
        }
        if !forked {
            self.phase = Phase::Joining { since, forked: true };
            return Next::Fork(out.iter().map(|host| self.run.clone().into_clone(host.clone())).collect());
        }
        if world.now() < since + QUIET {
            return Next::Join(Some(since + QUIET));
        }
        let more = if out.len() > NAMED { format!(" and {} more", out.len() - NAMED) } else { String::new() };
        self.situation.waiting_for = Some(format!("{}{more} to finish", join(out.iter().take(NAMED), ", ")));
        Next::Join(None)
    }
}
