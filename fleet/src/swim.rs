//! Drives SWIM (the foca crate), carrying its packets inside the mutual TLS links.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use foca::{AccumulatingRuntime, Config, Foca, NoCustomBroadcast, OwnedNotification as Notice, State, Timer};
use http::Method;
use rand::{rngs::StdRng, seq::IndexedRandom as _};
use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, sleep_until},
};
use tracing::{debug, info};
use wvm_types::{Signed, Signer, Trust, TrustError, limits};

use crate::{
    Links, Member, Membership,
    record::{CheckedCodec, Generation, Id, MemberFlags},
};

pub const GOSSIP_PATH: &str = "/peer/v1/gossip";
pub const MEMBER_RECORDS_PATH: &str = "/peer/v1/cards";
pub const GOSSIP_BYTES: usize = 64 * limits::KIB;

const QUEUE: usize = 256;
/// More member records than this at once are a large fleet's table, which is no news to its members.
const RETOLD: usize = 256;
const SEND_TIMEOUT: Duration = Duration::from_secs(3);
/// A newcomer to a large fleet is sent megabytes.
const SWAP_TIMEOUT: Duration = Duration::from_secs(20);
const SEEK_ALONE: Duration = Duration::from_millis(500);
const SEEK_JOINED: Duration = Duration::from_secs(20);

pub enum SwimInput {
    Packet(Bytes),
    /// The member records that another host holds, each with whether it is alive.
    Records(Vec<(Signed, bool)>),
    /// This host's identity, seeds and wishes, after a reload.
    Renew(Box<Signer>, Vec<String>, MemberFlags),
}

pub struct Swim {
    foca: Foca<Id, CheckedCodec, StdRng, NoCustomBroadcast>,
    runtime: AccumulatingRuntime<Id>,
    timers: BinaryHeap<Reverse<(Instant, Timer<Id>)>>,
    me: Member,
    signer: Signer,
    seeds: Vec<String>,
    trust: Arc<Trust>,
    table: Arc<Membership>,
    links: Arc<Links>,
    inbox: mpsc::Sender<SwimInput>,
    sending: Arc<Semaphore>,
}

fn config(members: usize) -> Config {
    let size = u32::try_from(members).ok().and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MIN);
    let mut config = Config::new_lan(size.max(const { NonZeroU32::new(5).expect("not zero") }));
    config.max_packet_size = const { NonZeroUsize::new(GOSSIP_BYTES).expect("not zero") };
    // `seek` does this, and also reaches hosts that are known only by their address.
    config.periodic_announce = None;
    config
}

impl Swim {
    /// Announces this host at `address` and keeps `table` current. `table` may hold members from before a restart.
    pub fn start(
        (signer, trust): (Signer, Arc<Trust>),
        (address, seeds, flags): (String, Vec<String>, MemberFlags),
        table: Arc<Membership>,
        links: Arc<Links>,
    ) -> mpsc::Sender<SwimInput> {
        let before = table.get(&signer.identity.name).map(|me| me.generation).unwrap_or_default();
        let me = Member::sign(&signer, address, flags, before);
        table.update(me.clone());
        let (inbox, inputs) = mpsc::channel(QUEUE);
        let mut swim = Self {
            foca: Foca::new(me.id(), config(1), rand::make_rng(), CheckedCodec(trust.clone())),
            runtime: AccumulatingRuntime::new(),
            timers: BinaryHeap::new(),
            inbox: inbox.clone(),
            sending: Arc::new(Semaphore::new(QUEUE)),
            me,
            signer,
            seeds,
            trust,
            table,
            links,
        };
        // Remembered members go to SWIM as they were last seen, so that it finds out which have gone since.
        swim.learn(swim.table.all());
        tokio::spawn(swim.run(inputs));
        inbox
    }

    async fn run(mut self, mut inputs: mpsc::Receiver<SwimInput>) {
        let (mut seek_at, mut pause) = (Instant::now(), SEEK_ALONE);
        loop {
            self.flush();
            let timer_at = self.timers.peek().map_or(seek_at, |Reverse((at, _))| *at);
            tokio::select! {
                Some(input) = inputs.recv() => self.handle(input),
                () = sleep_until(timer_at.min(seek_at)) => {
                    if timer_at < seek_at && let Some(Reverse((_, timer))) = self.timers.pop() {
                        report(self.foca.handle_timer(timer, &mut self.runtime));
                        continue;
                    }
                    self.seek();
                    // Quickly at first, so that hosts which start together find each other at once.
                    seek_at = Instant::now() + pause;
                    pause = pause.mul_f32(1.3).min(SEEK_JOINED);
                }
            }
        }
    }

    fn handle(&mut self, input: SwimInput) {
        match input {
            SwimInput::Packet(packet) => report(self.foca.handle_data(&packet, &mut self.runtime)),
            SwimInput::Records(records) => {
                let members =
                    records.into_iter().filter_map(|(record, alive)| Member::open(record, alive, &self.trust).ok());
                self.learn(members.collect());
            }
            SwimInput::Renew(signer, seeds, flags) => {
                let changed = signer.identity.certificate != self.signer.identity.certificate || flags != self.me.flags;
                (self.signer, self.seeds, self.me.flags) = (*signer, seeds, flags);
                if changed {
                    self.renew(self.me.generation);
                }
                self.seek();
            }
        }
    }

    fn learn(&mut self, members: Vec<Member>) {
        if members.is_empty() {
            return;
        }
        let (mine, others): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|member| member.identity.name == self.me.identity.name);
        // The fleet has a later member record of this host, whose clock must have been set back, or believes it dead.
        let mut mine = mine.iter().filter(|it| it.generation.certified == self.me.generation.certified);
        if let Some(record) = mine.find(|it| (it.generation, !it.alive) > (self.me.generation, false)) {
            self.renew(record.generation);
        }
        // Hearsay that a member is down is only taken of one that is not known at all.
        let is_news = |it: &Member| it.alive || self.table.get(&it.identity.name).is_none_or(|known| !known.alive);
        let others: Vec<Member> = others.into_iter().filter(is_news).collect();
        let updates =
            others.iter().map(|it| foca::Member::new(it.id(), 0, if it.alive { State::Alive } else { State::Down }));
        report(self.foca.apply_many(updates, others.len() <= RETOLD, &mut self.runtime));
        for member in others.into_iter().filter(|it| !it.alive) {
            self.table.update(member);
        }
        report(self.foca.gossip(&mut self.runtime));
    }

    fn renew(&mut self, after: Generation) {
        self.me = Member::sign(&self.signer, self.me.address.clone(), self.me.flags.clone(), after);
        self.table.update(self.me.clone());
        report(self.foca.change_identity(self.me.id(), &mut self.runtime));
    }

    /// Swaps member records with the seeds that are not known to be alive and with one member. That joins the
    /// fleet, heals a partition, and fills in whatever gossip has missed.
    fn seek(&self) {
        let members = self.table.all();
        let missing = self.seeds.iter().filter(|seed| !members.iter().any(|it| it.alive && it.address == **seed));
        let others: Vec<_> = members.iter().filter(|it| it.address != self.me.address).collect();
        let summary = Bytes::from(wvm_types::to_json(&(&self.me.record, self.table.summary())));
        let path = format!("{MEMBER_RECORDS_PATH}?{}", BASE64_URL_SAFE_NO_PAD.encode(self.table.checksums()));
        for address in missing.chain(others.choose(&mut rand::rng()).map(|it| &it.address)) {
            let (address, path) = (address.clone(), path.clone());
            let (links, inbox, summary) = (self.links.clone(), self.inbox.clone(), summary.clone());
            self.spawn(async move {
                let reply =
                    links.to_address(&address).await?.request(Method::POST, &path, summary, SWAP_TIMEOUT).await?;
                ensure!(reply.status.is_success(), "{address} answered {}", reply.status);
                let records = serde_json::from_slice(&reply.body)?;
                inbox.send(SwimInput::Records(records)).await.map_err(|_| anyhow::anyhow!("membership has stopped"))
            });
        }
    }

    fn flush(&mut self) {
        while let Some(notice) = self.runtime.to_notify() {
            let (id, alive) = match notice {
                Notice::MemberUp(id) => (id, true),
                Notice::MemberDown(id) => (id, false),
                Notice::Rename(_, id) => {
                    let alive = self.foca.iter_members().any(|member| *member.id() == id);
                    (id, alive)
                }
                Notice::Defunct => {
                    self.renew(self.me.generation);
                    continue;
                }
                _ => continue,
            };
            if self.table.get(&id.name).is_none_or(|known| known.alive != alive) {
                info!(host = %id.name, "member is {}", if alive { "up" } else { "down" });
            }
            self.member(id, alive).into_iter().for_each(|member| self.table.update(member));
            report(self.foca.set_config(config(self.foca.num_members() + 1)));
        }
        while let Some((after, timer)) = self.runtime.to_schedule() {
            self.timers.push(Reverse((Instant::now() + after, timer)));
        }
        while let Some((to, packet)) = self.runtime.to_send() {
            let (links, member) = (self.links.clone(), self.member(to, true));
            self.spawn(async move {
                links.to_member(&member?).await?.request(Method::POST, GOSSIP_PATH, packet, SEND_TIMEOUT).await?;
                Ok(())
            });
        }
    }

    fn member(&self, id: Id, alive: bool) -> Result<Member, TrustError> {
        match self.table.get(&id.name) {
            Some(known) if known.record == id.record => Ok(Member { alive, ..known }),
            _ => Member::open(id.record, alive, &self.trust),
        }
    }

    /// SWIM expects packets to be lost, so one that finds the queue full is dropped.
    fn spawn(&self, send: impl Future<Output = Result<()>> + Send + 'static) {
        if let Ok(permit) = self.sending.clone().try_acquire_owned() {
            tokio::spawn(async move {
                report(send.await);
                drop(permit);
            });
        }
    }
}

fn report<E: std::fmt::Display>(result: Result<(), E>) {
    if let Err(error) = result {
        debug!("gossip: {error}");
    }
}
