//! Keeps the table of members: drives SWIM, stores what it learns, and tells the fleet how this host stands.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use bytes::Bytes;
use http::Method;
use rand::{SeedableRng as _, rngs::StdRng};
use serde::Serialize;
use tokio::{
    sync::{Semaphore, mpsc},
    time::Instant,
};
use tracing::{debug, error};
use wvm_fleet::{
    Announcement, GOSSIP_PATH, Member, MemberFlags, Membership, Moment, Outgoing, RelayedAddress, Swim, SwimInput,
};
use wvm_store::{MemberRow, Write};
use wvm_types::{Digest, Incarnation, Name, Signed, Time, Trust, to_json};
use wvm_worklet::topics::{self, RecordChange, TopicRecord};

use crate::{
    Basics, Bug, Copies, CurrentSettings, Env, Journal, QUESTION, Transport, ephemeral::Ephemerals,
    one_way::OneWayMembers, vouching::Vouching,
};

/// How many inputs may wait for SWIM, and how many of its messages may be on their way. More are lost, as on a network.
const QUEUE: usize = 256;
const SWAP_TIMEOUT: Duration = Duration::from_secs(20);
const SAVE_PAUSE: Duration = Duration::from_millis(250);
/// For how long after its start a host that knows no other member puts launches off.
const FINDING_THE_FLEET: Duration = Duration::from_secs(2);
/// For how long after its start a host allows that a name which it has no record of may be a member's.
const MEETING_THE_FLEET: Duration = Duration::from_secs(30);

/// Gossip has something to do every second or so. A silence of this length means that the whole daemon was not running.
const STALL: Duration = Duration::from_secs(4);

/// Counts the times that this daemon has been paused for long enough that others may have stood in for it.
#[derive(Default)]
pub(crate) struct Stalls(parking_lot::Mutex<(u64, Option<Instant>)>);

impl Stalls {
    /// Notes that the daemon is running now, and gives the count.
    pub fn count(&self) -> u64 {
        let (count, seen) = &mut *self.0.lock();
        *count += u64::from(seen.replace(Instant::now()).is_some_and(|seen| seen.elapsed() > STALL));
        *count
    }
}

pub struct Members {
    env: Arc<Env>,
    trust: Arc<Trust>,
    settings: CurrentSettings,
    journal: Arc<Journal>,
    table: Arc<Membership>,
    transport: Arc<dyn Transport>,
    inbox: mpsc::Sender<SwimInput>,
    sending: Arc<Semaphore>,
    is_draining: AtomicBool,
    incarnation: Incarnation,
    copies: Copies,
    opened: Instant,
    /// On a host that dials out, the addresses of the relays that it has a link to.
    relays: parking_lot::Mutex<Vec<String>>,
    vouching: Arc<Vouching>,
    one_way: OneWayMembers,
    pub(crate) stalls: Stalls,
    pub(crate) ephemerals: Arc<Ephemerals>,
}

impl Members {
    /// Reads back the members that were known when the host stopped. The receiver is for [`Members::join`].
    pub(crate) fn open(basics: &Basics) -> Result<(Arc<Self>, mpsc::Receiver<SwimInput>)> {
        for MemberRow { record, alive, .. } in basics.journal.read(|journal| journal.members())? {
            if let Ok(member) = Member::open(record, alive, &basics.trust) {
                basics.members.update(member);
            }
        }
        let is_draining = basics.journal.read(|journal| journal.first_record(topics::DRAIN, topics::DRAIN))?.is_some();
        let (inbox, inputs) = mpsc::channel(QUEUE);
        let members = Self {
            env: basics.env.clone(),
            trust: basics.trust.clone(),
            settings: basics.settings.clone(),
            journal: basics.journal.clone(),
            table: basics.members.clone(),
            transport: basics.transport.clone(),
            sending: Arc::new(Semaphore::new(QUEUE)),
            is_draining: is_draining.into(),
            incarnation: basics.journal.read(|journal| journal.incarnation())?,
            copies: Copies::new(basics),
            opened: Instant::now(),
            relays: Default::default(),
            vouching: Vouching::new(basics),
            one_way: OneWayMembers::default(),
            stalls: Stalls::default(),
            ephemerals: Ephemerals::new(basics),
            inbox,
        };
        Ok((Arc::new(members), inputs))
    }

    pub fn table(&self) -> &Membership {
        &self.table
    }

    pub fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    pub fn copies(&self) -> &Copies {
        &self.copies
    }

    /// Whether this host has seeds and has heard of no other member, as when it has just been rebuilt.
    pub(crate) fn is_seeking_the_fleet(&self) -> bool {
        let settings = self.settings.get();
        self.table.count() <= 1 && settings.seeds.iter().any(|seed| *seed != settings.address)
    }

    /// Gives a host that has just started a moment to find the others, so that it does not take itself for the whole fleet.
    pub(crate) async fn await_the_fleet(&self) {
        let mut changes = self.table.changes();
        let finding = async { while self.is_seeking_the_fleet() && changes.changed().await.is_ok() {} };
        let _ = tokio::time::timeout_at(self.opened + FINDING_THE_FLEET, finding).await;
    }

    /// Whether `host` may be a member that this host, which has just started, has yet to hear of.
    pub(crate) fn is_yet_to_meet(&self, host: &Name) -> bool {
        self.table.get(host).is_none() && self.opened.elapsed() < MEETING_THE_FLEET
    }

    /// The first `count` of the hosts that are up, in an order that follows from `seed`. Hosts that agree on who is up agree
    /// on these. A host of release 0.1 is never among them, nor one that dials out.
    pub(crate) fn elect(&self, count: usize, seed: &impl Serialize, except: Option<&Name>) -> Vec<Member> {
        let mut hosts = self.table.all();
        hosts.retain(|it| it.alive && it.flags.incarnation.is_some() && !it.dials_out());
        hosts.retain(|it| Some(&it.identity.name) != except);
        hosts.sort_by_cached_key(|it| Digest::of(&to_json(&(seed, &it.identity.name))));
        hosts.truncate(count);
        hosts
    }

    pub(crate) fn is_elected(&self, count: usize, seed: &impl Serialize, except: Option<&Name>) -> bool {
        let me = &self.settings.get().signer.identity.name;
        self.elect(count, seed, except).iter().any(|member| member.identity.name == *me)
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    pub(crate) async fn set_draining(&self, is_on: bool) -> Result<()> {
        let change = match is_on {
            true => RecordChange::Put(TopicRecord {
                topic: topics::DRAIN.into(),
                key: topics::DRAIN.into(),
                body: Vec::new(),
                keep_until: Time::from_millis(i64::MAX),
            }),
            false => RecordChange::Remove(topics::DRAIN.into(), String::new()),
        };
        self.journal.commit(vec![Write::ChangeRecords(change)]).await?;
        self.is_draining.store(is_on, Ordering::Relaxed);
        self.announce().await
    }

    fn announcement(&self) -> Announcement {
        let settings = self.settings.get();
        let relays = self.relays.lock();
        let through_relays =
            |own| RelayedAddress { relays: relays.iter().map(String::as_str).collect(), ..own }.to_string();
        Announcement {
            signer: settings.signer.clone(),
            address: RelayedAddress::parse(&settings.address).map_or_else(|| settings.address.clone(), through_relays),
            flags: MemberFlags {
                draining: self.is_draining(),
                incarnation: Some(self.incarnation),
                ..settings.flags.clone()
            },
            seeds: settings.seeds.clone(),
        }
    }

    /// Tells the fleet how this host now stands.
    pub(crate) async fn announce(&self) -> Result<()> {
        self.inbox.send(SwimInput::Renew(Box::new(self.announcement()))).await.ok().context("membership has stopped")
    }

    /// For a host that dials out: tells the fleet which relays reach it, and asks the first of them for news.
    pub async fn announce_relays(&self, relays: Vec<String>) -> Result<()> {
        *self.relays.lock() = relays;
        self.announce().await
    }

    /// The hosts that have a relay link to this one.
    pub fn relayed_hosts(&self) -> Vec<Name> {
        self.transport.relayed_hosts()
    }

    pub fn note_call(&self, caller: &Name) {
        self.one_way.note_call(caller);
    }

    /// The members that call this host, and that it cannot connect to.
    pub(crate) fn one_way_callers(&self) -> Vec<Name> {
        self.one_way.list(|host| self.table.get(host).is_some_and(|member| !member.dials_out()))
    }

    /// If there is no room for them, a later swap brings them.
    pub fn take_records(&self, records: Vec<(Signed, bool)>) {
        let _ = self.inbox.try_send(SwimInput::Records(records));
    }

    /// Takes a packet of gossip, and says whether there was room for it.
    pub fn take_packet(&self, packet: Bytes) -> bool {
        self.inbox.try_send(SwimInput::Packet(packet)).is_ok()
    }

    /// Takes another host's own record, and gives the records in which its table differs from this one.
    pub fn swap_records(&self, theirs: Signed, summary: Digest, checksums: &[u8]) -> Vec<(Signed, bool)> {
        if summary != self.table.summary() {
            self.take_records(vec![(theirs, true)]);
        }
        self.table.records_for(summary, checksums)
    }

    fn moment(&self) -> Moment {
        let clock = self.env.clock().read();
        Moment { wall: clock.now, steady: clock.now - clock.steps }
    }

    /// Puts this host in its own table, and starts looking for the others. It fails if the host still runs at the address
    /// that this journal last had.
    pub(crate) async fn join(self: &Arc<Self>, inputs: mpsc::Receiver<SwimInput>) -> Result<()> {
        let settings = self.settings.get();
        if let Some(before) = self.table.get(&settings.signer.identity.name).filter(|it| it.address != settings.address)
        {
            self.copies.look_at(&before.address).await;
        }
        if let Some(why) = self.env.task_failure() {
            bail!(why);
        }
        self.copies.note_joined();
        let rng = self.env.with_rng(StdRng::from_rng);
        let swim = Swim::new(self.announcement(), self.trust.clone(), self.table.clone(), rng, self.moment());
        self.env.spawn_service("membership", self.clone().gossip(Box::new(swim), inputs));
        if RelayedAddress::parse(&settings.address).is_none() {
            self.env.spawn_service("judging relayed members", self.vouching.clone().keep_judging());
        }
        self.env.spawn_service("forgetting ephemeral members", self.ephemerals.clone().keep_forgetting());
        self.env.spawn_service("storing the members", self.clone().store_changes());
        Ok(())
    }

    async fn gossip(self: Arc<Self>, mut swim: Box<Swim>, mut inputs: mpsc::Receiver<SwimInput>) {
        loop {
            self.stalls.count();
            for outgoing in swim.take_outgoing() {
                self.send(outgoing);
            }
            let pause = swim.due().since(self.env.steady()).duration();
            // An acknowledgement that is waiting counts before the timer that would give up on it.
            match tokio::time::timeout(pause, inputs.recv()).await {
                Ok(Some(input)) => swim.handle(input, self.moment()),
                Ok(None) => return,
                Err(_) => swim.wake(self.moment()),
            }
        }
    }

    fn send(self: &Arc<Self>, outgoing: Outgoing) {
        let Ok(permit) = self.sending.clone().try_acquire_owned() else { return };
        let members = self.clone();
        self.env.spawn("gossip", async move {
            members.exchange(outgoing).await.unwrap_or_else(|why| debug!("gossip: {why:#}"));
            drop(permit);
        });
    }

    async fn exchange(&self, outgoing: Outgoing) -> Result<()> {
        match outgoing {
            Outgoing::Packet(member, packet) => {
                let connection = self.transport.connect(&member).await;
                self.one_way.note_connection(&member.identity.name, connection.is_ok());
                connection?.request(Method::POST, GOSSIP_PATH, packet, QUESTION).await?;
                Ok(())
            }
            Outgoing::Relayed(members) => {
                self.vouching.hear(members);
                Ok(())
            }
            Outgoing::OtherAddress(address) => {
                self.copies.look_at(&address).await;
                Ok(())
            }
            Outgoing::Swap { .. } if self.env.has(Bug::NoSwaps) && self.table.all().len() > 1 => Ok(()),
            Outgoing::Swap { address, path, body } => {
                let connection = self.transport.connect_to(&address).await?;
                let reply = connection.request(Method::POST, &path, body, SWAP_TIMEOUT).await?;
                ensure!(reply.status.is_success(), "{address} answered {}", reply.status);
                let records = SwimInput::Records(serde_json::from_slice(&reply.body)?);
                self.inbox.send(records).await.ok().context("membership has stopped")
            }
        }
    }

    async fn store_changes(self: Arc<Self>) {
        let mut changes = self.table.changes();
        let mut stored = HashMap::new();
        loop {
            let mut changed = Vec::new();
            for member in self.table.all() {
                let name = member.identity.name.clone();
                let state = (member.record.signature.clone(), member.alive);
                if stored.insert(name.clone(), state.clone()) != Some(state) {
                    changed.push(MemberRow { name, record: member.record, alive: member.alive });
                }
            }
            if let Err(why) = self.journal.commit_unhurried(vec![Write::SaveMembers(changed)]).await {
                error!("{why:#}");
                stored.clear();
            }
            tokio::time::sleep(SAVE_PAUSE).await;
            let _ = changes.changed().await;
        }
    }
}
