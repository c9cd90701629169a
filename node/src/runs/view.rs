//! This host at one moment, as the pure crates see it.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use tracing::error;
use wvm_jacket::TUPLE;
use wvm_store::{Reader, TupleChange};
use wvm_types::{Capability, ClockStep, Event, Identity, Kind, Name, Query, RunId, Selector, Signed, Signer, Time};
use wvm_worklet::{Candidate, Entry, Run, Site, Verifier, Which, World};

use super::RunManager;
use crate::{Reading, Settings};

pub struct View<'a> {
    manager: &'a RunManager,
    settings: Arc<Settings>,
    now: Time,
    clock_steps: ClockStep,
    facts: OnceLock<Value>,
    /// Why the first read of the journal that failed did so.
    read_error: OnceLock<String>,
    /// Whether a topic that is remembered to be empty is read all the same.
    reads_afresh: bool,
}

impl<'a> View<'a> {
    fn new(manager: &'a RunManager, Reading { now, steps }: Reading) -> Self {
        let settings = manager.settings.get();
        let (facts, read_error) = (OnceLock::new(), OnceLock::new());
        Self { manager, settings, now, clock_steps: steps, facts, read_error, reads_afresh: false }
    }

    /// Makes this view see a record that is committed and has yet to be announced.
    pub(super) fn read_afresh(&mut self) {
        self.reads_afresh = true;
    }

    pub fn clock_steps(&self) -> ClockStep {
        self.clock_steps
    }

    /// Fails if a read has failed. The pure crates were then told that nothing was there, so whatever they decided
    /// must be thrown away.
    pub fn check_reads(&self) -> Result<()> {
        self.read_error.get().map_or(Ok(()), |why| Err(anyhow!("{why}")))
    }

    fn read<T: Default>(&self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> T {
        self.noting_failure(self.manager.journal.read(read))
    }

    fn read_topic<T: Default>(&self, topic: &str, read: impl FnOnce(Reader<'_>) -> Result<T>) -> T {
        match self.reads_afresh {
            true => self.read(read),
            false => self.noting_failure(self.manager.journal.read_topic(topic, read)),
        }
    }

    fn noting_failure<T: Default>(&self, read: Result<T>) -> T {
        read.unwrap_or_else(|why| {
            self.read_error.get_or_init(|| format!("{why:#}"));
            T::default()
        })
    }
}

impl World for View<'_> {
    fn now(&self) -> Time {
        self.now
    }

    fn signer(&self) -> &Signer {
        &self.settings.signer
    }

    fn sign_entry(&self, entry: &Entry) -> Signed {
        self.manager.trust.sign_and_remember(self.signer(), entry)
    }

    fn facts(&self) -> Value {
        self.facts.get_or_init(|| self.settings.machine.facts()).clone()
    }

    fn locate(&self, query: &Query) -> Result<Vec<Name>, String> {
        self.settings.machine.locate(query).unwrap_or_else(|| self.manager.tree().hosts(query))
    }

    fn members(&self, selector: &Selector) -> Vec<Candidate> {
        let members = self.manager.members.table().matching(selector).into_iter();
        members
            .map(|member| Candidate {
                dials_out: member.dials_out(),
                identity: member.identity,
                is_available: member.alive && !member.flags.draining,
                is_up: member.alive,
                interest: member.flags.interest,
                incarnation: member.flags.incarnation,
            })
            .collect()
    }
}

impl Site for View<'_> {
    fn verifier(&self) -> &Verifier {
        &self.manager.verifier
    }

    fn started(&self) -> Time {
        self.manager.started + self.clock_steps
    }

    fn is_linked(&self, host: &Name) -> bool {
        self.manager.peers.is_live(host)
    }

    fn topic_records(&self, topic: &str, prefix: &str) -> Vec<(String, Vec<u8>)> {
        self.read_topic(topic, |journal| journal.records(topic, prefix))
    }

    fn topic_records_after(&self, topic: &str, prefix: &str, position: i64) -> Vec<(i64, String, Vec<u8>)> {
        self.read_topic(topic, |journal| journal.records_after(topic, prefix, position))
    }

    fn first_topic_record(&self, topic: &str, prefix: &str) -> Option<(String, Vec<u8>)> {
        self.read_topic(topic, |journal| journal.first_record(topic, prefix))
    }

    fn has_resident(&self, id: RunId) -> bool {
        self.read(|journal| journal.resident(id)).is_some()
    }

    fn event(&self, kind: &str, since: Time, which: Which) -> Option<(i64, Value)> {
        let Some(store) = kind.strip_prefix(TUPLE) else {
            return self.read(|journal| journal.event(kind, since, which));
        };
        let TupleChange { key, position, stamp, writer, tuple } =
            self.read(|journal| journal.tuple(store, which, self.now))?;
        let data = json!({"key": key, "value": tuple.map(|tuple| tuple.value)});
        let event = Event::new(kind, "/stores".into(), position.to_string(), Time::from_millis(stamp), writer, data);
        Some((position, event.into_value()))
    }

    fn permits(&self, operator: &Identity, right: &Capability) -> Result<(), String> {
        self.settings.machine.permits(operator, right).map_err(|why| why.to_string())
    }

    fn may_read(&self, reader: &Identity, kind: &str) -> Result<(), String> {
        self.settings.machine.guard(reader, "subscribe", kind).map_err(|why| why.to_string())
    }

    fn freeze(&self, needs: &[Capability]) -> Option<String> {
        self.manager.deployments.freeze().filter(|_| needs.iter().any(|need| self.settings.machine.may_change(need)))
    }

    fn is_revoked(&self, run: &Run) -> bool {
        let (revocations, root) = (&self.manager.trust.revocations, run.root());
        revocations.check(&run.signer).is_err()
            || run.bounds().is_some()
                && revocations.latest(Kind::Host, &root.origin).is_some_and(|at| root.launched <= at)
    }

    fn opening(&self, needs: &[Capability]) -> Option<Time> {
        match needs.iter().any(|need| self.settings.machine.may_change(need)) {
            true => self.settings.maintenance.opening(self.now),
            false => Some(self.now),
        }
    }
}

impl RunManager {
    /// This host at this moment, for the pure crates.
    pub fn world(&self) -> View<'_> {
        View::new(self, self.env.clock().read())
    }

    /// This host at the moment of an earlier reading of its clock.
    pub(crate) fn world_at(&self, clock: Reading) -> View<'_> {
        View::new(self, clock)
    }

    /// Waits until this host's certificate is in date, since what it signed before that would never verify.
    pub(super) async fn certified_world(&self) -> View<'_> {
        loop {
            let settings = self.settings.get();
            let world = self.world();
            let Err(why) = world.signer().identity.valid_at(world.now()) else { return world };
            error!("a run waits until this host has joined again and been sent SIGHUP: {why}");
            while Arc::ptr_eq(&settings, &self.settings.get())
                && world.signer().identity.valid_at(self.env.now()).is_err()
            {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
