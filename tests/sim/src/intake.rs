//! What a host does with a request, as the daemon's intake does.

use serde_json::json;
use wvm_jacket::ENDED;
use wvm_types::Outcome;
use wvm_worklet::{
    Reason, Refusal, Run, Situation, VerifiedResident,
    custody::{Custody, Input, Phase, Work},
    topics::{self, RecordChange},
    wire::{Parcel, Snapshot},
};

use crate::{
    cast::number,
    driver::LOCKS,
    ledger::Check,
    network::{Body, Request},
    sim::{Bug, Sim},
};

impl Sim<'_> {
    /// Nothing stands for an answer that leaves the sender none the wiser.
    pub fn take(&mut self, Request { from, to, body }: &Request) -> Option<Input> {
        let answer = match body {
            Body::Envelope(bytes) => {
                let parcel = Parcel::decode(bytes).expect("it was encoded");
                let key = format!("delivery/{}/{}", from.host, parcel.fingerprint());
                self.once(*to, key, |sim| Some(sim.receive(*to, from.host, parcel)))?
            }
            Body::Resident(bytes) => {
                let snapshot = Snapshot::decode(bytes).expect("it was encoded");
                let passage = serde_json::from_slice::<Work>(&snapshot.work).ok().and_then(|work| work.passage());
                let key = format!("passage/{}/{}/{}", from.host, snapshot.id, passage.unwrap_or_default());
                self.once(*to, key, |sim| {
                    match sim.cast.verifier.admit_resident(
                        snapshot,
                        &sim.cast.hosts[from.host].identity,
                        &sim.view(*to),
                    ) {
                        Ok(verified) => sim.house(*to, verified),
                        Err(refusal) => Some(Err(refusal)),
                    }
                })?
            }
            Body::Ending { envelope, report } => {
                self.cast.verifier.open(envelope).and_then(|run| self.hear(*to, &run, report.as_ref()))
            }
        };
        if let Err(refusal) = &answer {
            self.ledger.counts.note(&format!("refused as {:?}", refusal.reason));
            // No honest host signs what another finds wrong in itself.
            if matches!(refusal.reason, Reason::Forged | Reason::Malformed | Reason::Version) {
                self.ledger.breach(Check::NothingLost, format!("h{to} refused h{}: {refusal}", from.host));
            }
        }
        Some(answer.map_or_else(Input::Refused, |()| Input::Acknowledged))
    }

    /// The same request always gets the same answer.
    fn once(
        &mut self,
        host: usize,
        key: String,
        decide: impl FnOnce(&mut Self) -> Option<Result<(), Refusal>>,
    ) -> Option<Result<(), Refusal>> {
        let earlier = self.hosts[host].disk.once.get(&key).cloned();
        let refusal = earlier.or_else(|| decide(self).map(Result::err))?;
        self.hosts[host].disk.once.insert(key, refusal.clone());
        Some(refusal.map_or(Ok(()), Err))
    }

    fn receive(&mut self, host: usize, sender: usize, parcel: Parcel) -> Result<(), Refusal> {
        let run = self.cast.verifier.admit(parcel, self.name(sender), &self.view(host))?;
        self.check_epoch(host, &run)?;
        let task = self.task(host, Custody::take(run, &self.view(host)));
        if !self.has(Bug::AcknowledgeFirst) && !self.commit(&task, task.custody.claim()) {
            return Err(Reason::Replayed.because("this host has had this step of the run before"));
        }
        self.ledger.counts.note("hops");
        self.start(task, Input::Wake);
        Ok(())
    }

    /// Nothing while what the resident left behind here has yet to be cleared away.
    pub fn house(
        &mut self,
        host: usize,
        VerifiedResident { run, work, topic_records }: VerifiedResident,
    ) -> Option<Result<(), Refusal>> {
        let (id, moves) = (run.resident()?, work.placement.moves);
        if self.hosts[host].disk.stays.values().any(|stay| stay.run.resident() == Some(id)) {
            return None;
        }
        let task = self.task(host, Custody::recover(run, Phase::Working(Box::new(work)), None, &self.view(host)));
        if !self.commit(&task, Some(format!("resident/{id}/{moves}"))) {
            return Some(Err(Reason::Replayed.because("this host has had that move of the resident before")));
        }
        let stale = [topics::LEAVING, topics::PLACEMENT_ORDER, topics::CHECKPOINT]
            .map(|key| RecordChange::Remove(topics::resident(id), key.into()));
        stale
            .into_iter()
            .chain(topic_records.into_iter().map(RecordChange::Put))
            .for_each(|it| self.hosts[host].disk.perform(&it));
        self.ledger.counts.note("moves");
        self.start(task, Input::Wake);
        Some(Ok(()))
    }

    fn check_epoch(&mut self, host: usize, run: &Run) -> Result<(), Refusal> {
        let known = self.hosts[host].disk.epoch(run);
        if known < run.epoch() {
            self.supersede(host, run, run.epoch());
        }
        (known <= run.epoch()).then_some(()).ok_or_else(|| Reason::Superseded.because("it has been resolved"))
    }

    fn hear(&mut self, host: usize, run: &Run, report: Option<&Situation>) -> Result<(), Refusal> {
        if let Some(situation) = report {
            self.check_epoch(host, run)?;
            if self.hosts[host].disk.read(&topics::awaited(&run.plan.name), self.name(host).as_str()).next().is_some() {
                self.raise(host, &format!("{ENDED}{}", run.plan.name), json!({"run": run.id, "status": Outcome::Ok}));
            }
            if run.lock_kept_by(self.name(host)).is_some() {
                self.hosts[host].disk.leases.0.remove(&run.id);
                self.ring(host, LOCKS);
            }
            self.hosts[host].disk.record(run, situation);
        }
        let topic_record = run.result_for_parent().filter(|(home, _)| number(home) == Some(host));
        topic_record.into_iter().for_each(|(_, topic_record)| self.post(host, topic_record));
        Ok(())
    }
}
