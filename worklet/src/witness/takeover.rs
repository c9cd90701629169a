//! The entry with which a witness takes a run over, and the check that every later host makes of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use wvm_types::{Capability, Name, Outcome, Signed, is_default, limits, text::join};

use super::{promise::Quorum, record::add_marks};
use crate::{ControlStep, Entry, Reason::Unauthorized, Record, Refusal, Run, Verifier, World};

pub(crate) const STEP: &str = "(takeover)";

/// The output of the entry.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Takeover {
    pub epoch: i64,
    /// The hosts that may have had the run, and did not answer the taker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub silent: Vec<Name>,
    /// The changes that may have begun at the stop that is due, on each of its hosts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub marks: BTreeMap<Name, Vec<Capability>>,
}

impl Run {
    /// Refuses one more takeover of a run that has had its limit of them.
    pub fn check_takeovers(&self) -> Result<(), Refusal> {
        if self.route.takeovers < limits::TAKEOVERS {
            return Ok(());
        }
        Err(Unauthorized.because(format!("it has had its limit of {} takeovers: `wvm resolve` it", limits::TAKEOVERS)))
    }
}

impl Verifier {
    /// The promises that let `taker` go on from this trail. It must have all that any of those witnesses had accepted.
    pub(super) fn quorum_for_run(&self, run: &Run, promises: &[Signed], taker: &Name) -> Result<Quorum, Refusal> {
        let quorum = self.quorum(run, run.id, promises)?;
        if quorum.taker != *taker || quorum.epoch <= run.epoch() || run.verdict().is_some() {
            return Err(Unauthorized.because(format!("the witnesses did not promise the run to {taker} from here")));
        }
        let has_all = quorum.promises.iter().all(|it| {
            it.accepted <= run.position()
                && (it.accepted.epoch < run.epoch() || it.head == run.head_after(it.accepted.length))
        });
        if !has_all {
            return Err(Unauthorized.because(format!("{taker} left out entries that a witness had accepted")));
        }
        Ok(quorum)
    }

    /// The epoch that the witnesses have promised to an operator's resolution on `taker`.
    pub(crate) fn promised_epoch(&self, run: &Run, promises: &[Signed], taker: &Name) -> Result<i64, Refusal> {
        Ok(self.quorum_for_run(run, promises, taker)?.epoch)
    }

    fn takeover(&self, run: &Run, promises: &[Signed], taker: &Name, silent: Vec<Name>) -> Result<Takeover, Refusal> {
        let quorum = self.quorum_for_run(run, promises, taker)?;
        run.check_takeovers()?;
        let mut marks = run.route.marks.clone();
        for stop in run.markable_stops() {
            let key = run.stop_key(&stop);
            let Some(host) = stop.host else { continue };
            for changes in quorum.promises.iter().filter_map(|it| it.marks.get(&key)) {
                add_marks(marks.entry(host.clone()).or_default(), changes);
            }
        }
        Ok(Takeover { epoch: quorum.epoch, silent, marks })
    }

    pub(crate) fn check_takeover(&self, run: &Run, entry: &Entry, taker: &Name) -> Result<(), Refusal> {
        let claimed = Takeover::deserialize(&entry.record.output).unwrap_or_default();
        let is_witness = run.witnesses().iter().any(|witness| witness.host == *taker);
        let promised = self.takeover(run, &entry.signatures, taker, claimed.silent.clone())?;
        if claimed != promised || entry.state != run.signed_state || !is_witness {
            return Err(Unauthorized.because(format!("{taker} did other than the witnesses' promises say")));
        }
        Ok(())
    }

    /// Takes a run over on this host, in the epoch that these witnesses have promised.
    pub fn take_over(
        &self,
        mut run: Run,
        promises: Vec<Signed>,
        silent: Vec<Name>,
        world: &dyn World,
    ) -> Result<Run, Refusal> {
        let me = &world.signer().identity.name;
        let takeover = self.takeover(&run, &promises, me, silent)?;
        let mut notes = vec![match &takeover.silent[..] {
            [] => format!("no host confirmed that it had the run for {}", run.takeover_after()),
            hosts => format!("{} did not answer for {}", join(hosts, ", "), run.takeover_after()),
        }];
        let step = run.due_step().unwrap_or_default();
        notes.extend(
            takeover.marks.keys().take(limits::LIST_ITEMS).map(|host| format!("step `{step}` had begun on {host}")),
        );
        let record = Record {
            host: Some(me.clone()),
            control: Some(ControlStep::Takeover),
            output: json!(takeover),
            notes,
            ..Record::new(STEP, Outcome::Ok, world.now())
        };
        run.append(record, (None, promises), world);
        Ok(run)
    }
}
