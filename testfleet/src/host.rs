//! One host of a test: what outlasts a crash, and how a node is started on that.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering},
    },
};

use anyhow::{Context as _, Result, anyhow};
use bytes::Bytes;
use parking_lot::Mutex;
use rand::{SeedableRng as _, rngs::StdRng};
use wvm_api::Server;
use wvm_fleet::{MemberFlags, Membership};
use wvm_node::{
    Clock as _, Env, Node, Platform, Settings, Tasks as _,
    builtin::{STD, STD_DIGEST},
};
use wvm_registry::{Medium, Registry};
use wvm_store::{MemoryDisk, MemoryWriter, Write};
use wvm_types::{Digest, Name, Signer, Trust};

use crate::{
    Equipment, Fate, TestFleet,
    clock::HostClock,
    network::{Network, pass},
    scheduler::{Process, Spawner},
};

pub(crate) struct Host {
    pub signer: Signer,
    flags: MemberFlags,
    /// It is made when it is first needed.
    pub disk: Mutex<Option<MemoryDisk>>,
    pub modules: Arc<Mutex<BTreeMap<Digest, (Bytes, bool)>>>,
    pub clock_error_ms: Arc<AtomicI64>,
    pub running: Mutex<Option<Arc<Running>>>,
    starts: AtomicU64,
    starting: tokio::sync::Mutex<()>,
}

/// A host from its start until its crash.
pub(crate) struct Running {
    pub node: Arc<Node>,
    pub server: Server,
    pub spawner: Arc<Spawner>,
    pub clock: Arc<HostClock>,
    is_listening: AtomicBool,
}

impl Host {
    pub fn new(signer: Signer, flags: MemberFlags) -> Self {
        Self {
            signer,
            flags,
            disk: Mutex::default(),
            modules: Arc::new(Mutex::new([(*STD_DIGEST, (STD.clone(), false))].into())),
            clock_error_ms: Arc::default(),
            running: Mutex::default(),
            starts: AtomicU64::default(),
            starting: Default::default(),
        }
    }

    pub fn disk(&self) -> Result<MemoryDisk> {
        let mut disk = self.disk.lock();
        match &*disk {
            Some(disk) => Ok(disk.clone()),
            None => Ok(disk.insert(MemoryDisk::new()?).clone()),
        }
    }

    /// The host, once it takes requests.
    pub fn running(&self) -> Option<Arc<Running>> {
        self.running.lock().clone().filter(|running| running.is_listening.load(Ordering::Relaxed))
    }
}

/// The keys of the custodies that these writes save or release.
fn custodies<'a>(writes: impl Iterator<Item = &'a Write>, keys: &mut Vec<String>) {
    for write in writes {
        match write {
            Write::SaveCustody(row) | Write::ReleaseCustody(row) => keys.push(row.key.clone()),
            Write::Optional(writes) => custodies(writes.iter(), keys),
            _ => {}
        }
    }
}

impl TestFleet {
    /// Starts a host from what it has on its disk, unless it is up. It may crash again before this returns.
    pub async fn start(self: &Arc<Self>, name: &Name) -> Result<()> {
        let host = self.host(name)?;
        let _one_at_a_time = host.starting.lock().await;
        if host.running.lock().is_some() {
            return Ok(());
        }
        let running = Arc::new(Box::pin(self.open(host)).await?);
        *host.running.lock() = Some(running.clone());
        match self.fixed_members {
            Some(_) => running.node.start_in_fixed_fleet()?,
            None => running.node.start().await?,
        }
        self.scenario.upgrade().context("the test has ended")?.on_start(running.node.clone()).await?;
        running.is_listening.store(true, Ordering::Relaxed);
        Ok(())
    }

    async fn open(self: &Arc<Self>, host: &Host) -> Result<Running> {
        let scenario = self.scenario.upgrade().context("the test has ended")?;
        let name = &host.signer.identity.name;
        let Equipment { machine, guests, telemetry } = scenario.equip(name);
        let spawner = Arc::new(Spawner { scheduler: self.scheduler.clone(), process: Process::new(name.clone()) });
        let clock = Arc::new(HostClock::new(self.time, host.clock_error_ms.clone()));
        let seed =
            Digest::of(format!("{} {name} {}", self.seed, host.starts.fetch_add(1, Ordering::Relaxed)).as_bytes());
        let disk = host.disk()?;
        let (store, writer) = disk.open(clock.read().now)?;
        spawner.spawn(Box::pin(self.clone().write(name.clone(), disk, writer)));
        let platform = Platform {
            env: scenario.adjust(Env::new(clock.clone(), StdRng::from_seed(*seed.as_bytes()), spawner.clone())),
            trust: self.trust_of_a_host()?,
            registry: Registry::open(Medium::Memory(host.modules.clone()))?,
            members: (self.fixed_members.clone())
                .unwrap_or_else(|| Arc::new(Membership::new(self.trust.revocations.clone()))),
            transport: Arc::new(Network::new(Arc::downgrade(self), host.signer.identity.clone())),
            store,
            guests,
            telemetry,
        };
        let settings = Settings {
            signer: host.signer.clone(),
            address: name.to_string(),
            seeds: self.hosts.keys().take(1).filter(|seed| *seed != name).map(Name::to_string).collect(),
            flags: host.flags.clone(),
            authority: None,
            maintenance: Default::default(),
            exports: Vec::new(),
            registries: Vec::new(),
            limits: Default::default(),
            machine,
        };
        let node = Node::open(platform, settings).await?;
        Ok(Running { server: Server::new(node.clone()), node, spawner, clock, is_listening: false.into() })
    }

    fn trust_of_a_host(&self) -> Result<Arc<Trust>> {
        if !self.verifies_apart {
            return Ok(self.trust.clone());
        }
        let mut trust = Trust::new(self.trust.certificate())?;
        trust.revocations = self.trust.revocations.clone();
        Ok(Arc::new(trust))
    }

    /// Does the work of the journal's thread.
    async fn write(self: Arc<Self>, host: Name, disk: MemoryDisk, mut writer: MemoryWriter) {
        loop {
            writer.take_queued().await;
            let Some(scenario) = self.scenario.upgrade() else { return };
            let commit = scenario.commit(&host);
            pass(commit.takes).await;
            if commit.fate == Fate::CrashesBefore {
                return self.crash(&host);
            }
            let mut keys = Vec::new();
            custodies(writer.writes(), &mut keys);
            writer.finish((commit.fate == Fate::Fails).then(|| anyhow!("the disk has failed")));
            scenario.on_commit(&host, &disk, keys);
            if commit.fate == Fate::CrashesAfter {
                return self.crash(&host);
            }
        }
    }
}
