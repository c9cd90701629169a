//! The hosts of a test, and what can be done to them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, atomic::Ordering},
};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use wvm_fleet::{Member, MemberFlags, Membership};
use wvm_node::Node;
use wvm_store::MemoryDisk;
use wvm_types::{Digest, Incarnation, Name, Signer, Time, Trust};

use crate::{Scenario, Scheduler, clock::TrueTime, host::Host};

/// How hosts know of each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Discovery {
    /// As daemons do. Each host is started by the test, and has the first host as its seed.
    Gossip,
    /// All share one table that never changes, and a host starts when it is first needed.
    Fixed,
}

pub struct TestFleet {
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) scenario: Weak<dyn Scenario>,
    pub(crate) trust: Arc<Trust>,
    /// Whether each host verifies signatures for itself, as daemons do. It is quicker for them to share what they know.
    pub(crate) verifies_apart: bool,
    pub(crate) time: TrueTime,
    /// The hosts' randomness comes from it.
    pub(crate) seed: u64,
    /// There is none if the hosts gossip.
    pub(crate) fixed_members: Option<Arc<Membership>>,
    pub(crate) hosts: BTreeMap<Name, Host>,
}

impl TestFleet {
    /// A fleet with no host yet, whose clock starts now.
    pub fn new(
        scheduler: Arc<Scheduler>,
        scenario: Weak<dyn Scenario>,
        trust: Arc<Trust>,
        start: Time,
        discovery: Discovery,
    ) -> Self {
        let fixed_members =
            (discovery == Discovery::Fixed).then(|| Arc::new(Membership::new(trust.revocations.clone())));
        let time = TrueTime::starting_at(start);
        Self { scheduler, scenario, trust, verifies_apart: false, time, seed: 0, fixed_members, hosts: BTreeMap::new() }
    }

    pub fn verifying_apart(self) -> Self {
        Self { verifies_apart: true, ..self }
    }

    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Adds a host that has yet to start. `is_alive` is what a fixed table says of it.
    pub fn add_host(&mut self, signer: Signer, flags: MemberFlags, is_alive: bool) {
        let name = signer.identity.name.clone();
        if let Some(table) = &self.fixed_members {
            let flags = MemberFlags { incarnation: Some(Incarnation::default()), ..flags.clone() };
            let mut member = Member::first(&signer, name.to_string(), flags, self.now());
            member.alive = is_alive;
            table.update(member);
        }
        self.hosts.insert(name, Host::new(signer, flags));
    }

    /// Erases a disk that an earlier test has used, and gives it to a host that has yet to start.
    pub fn reuse_disk(&self, host: &Name, disk: MemoryDisk) -> Result<()> {
        disk.erase()?;
        *self.host(host)?.disk.lock() = Some(disk);
        Ok(())
    }

    /// Puts a module on every host's disk.
    pub fn stock(&self, digest: Digest, bytes: &Bytes) {
        for host in self.hosts.values() {
            host.modules.lock().insert(digest, (bytes.clone(), false));
        }
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// The true time.
    pub fn now(&self) -> Time {
        self.time.now()
    }

    pub(crate) fn host(&self, name: &Name) -> Result<&Host> {
        self.hosts.get(name).with_context(|| format!("the fleet has no host called {name}"))
    }

    /// A host that is up.
    pub fn node(&self, host: &Name) -> Option<Arc<Node>> {
        Some(self.hosts.get(host)?.running()?.node.clone())
    }

    /// What a host has committed, whether it is up or not.
    pub fn disk(&self, host: &Name) -> Result<MemoryDisk> {
        self.host(host)?.disk()
    }

    /// Stops a host at once, and loses all that it has not committed.
    pub fn crash(&self, host: &Name) {
        let Some(running) = self.hosts.get(host).and_then(|host| host.running.lock().take()) else { return };
        self.scheduler.kill(&running.spawner.process);
        if let Some(scenario) = self.scenario.upgrade() {
            scenario.on_crash(host);
        }
    }

    /// Sets a host's clock forwards or back.
    pub fn step_clock(&self, host: &Name, millis: i64) {
        let Some(host) = self.hosts.get(host) else { return };
        host.clock_error_ms.fetch_add(millis, Ordering::Relaxed);
        if let Some(running) = &*host.running.lock() {
            running.clock.note_step(millis);
        }
    }

    /// What became of the first task of a host that has died, if one has.
    pub fn task_failure(&self) -> Option<String> {
        self.hosts
            .iter()
            .find_map(|(name, host)| Some(format!("on {name}, {}", host.running()?.node.env().task_failure()?)))
    }
}
