//! SWIM (the foca crate) and the swapping of member tables, as a state machine. Its caller gives it the time and its
//! inputs, and sends what it asks to have sent.

mod dial_out;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
    time::Duration,
};

use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use foca::{AccumulatingRuntime, Config, Foca, NoCustomBroadcast, OwnedNotification as Notice, State, Timer};
use rand::{SeedableRng as _, rngs::StdRng, seq::IndexedRandom as _};
use tracing::{debug, info};
use wvm_types::{Name, Signed, Signer, Span, Time, Trust, TrustError, limits};

use crate::{
    Member, Membership,
    record::{CheckedCodec, Generation, Id, MemberFlags},
};

pub const GOSSIP_PATH: &str = "/peer/v1/gossip";
pub const MEMBER_RECORDS_PATH: &str = "/peer/v1/cards";
pub const GOSSIP_BYTES: usize = 64 * limits::KIB;

/// More member records than this at once are a large fleet's table, which is no news to its members.
const RETOLD: usize = 256;
const SEEK_ALONE: Duration = Duration::from_millis(500);
const SEEK_JOINED: Duration = Duration::from_secs(20);

pub enum SwimInput {
    Packet(Bytes),
    /// The member records that another host holds, each with whether it is alive.
    Records(Vec<(Signed, bool)>),
    /// What this host says of itself, after a reload.
    Renew(Box<Announcement>),
}

/// What a host says of itself, and where it looks for the others.
pub struct Announcement {
    pub signer: Signer,
    pub address: String,
    pub flags: MemberFlags,
    pub seeds: Vec<String>,
}

/// One reading of a host's two clocks.
#[derive(Clone, Copy)]
pub struct Moment {
    pub wall: Time,
    /// No step of the wall clock moves it.
    pub steady: Time,
}

pub enum Outgoing {
    /// To be posted to [`GOSSIP_PATH`]. It may be lost.
    Packet(Box<Member>, Bytes),
    /// To be posted to whichever host is at `address`. The answer is for [`SwimInput::Records`].
    Swap { address: String, path: String, body: Bytes },
    /// The fleet has a record of this host with this other address. The host has moved, or a copy of it runs there.
    OtherAddress(String),
    /// What others say of hosts that dial out. Those are never probed, and their relays have the last word on them.
    Relayed(Vec<Member>),
}

pub struct Swim {
    foca: Foca<Id, CheckedCodec, StdRng, NoCustomBroadcast>,
    runtime: AccumulatingRuntime<Id>,
    rng: StdRng,
    now: Moment,
    timers: BinaryHeap<Reverse<(Time, Timer<Id>)>>,
    suspected_since: BTreeMap<Name, Time>,
    /// When tables are next swapped, and how long the pause after that is.
    seek_at: Time,
    seek_pause: Duration,
    /// For a host that dials out: when it last had a relay or an answer.
    last_contact: Time,
    me: Member,
    signer: Signer,
    seeds: Vec<String>,
    trust: Arc<Trust>,
    table: Arc<Membership>,
    outgoing: Vec<Outgoing>,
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
    /// Announces this host and keeps `table` current. `table` may hold members from before a restart.
    pub fn new(own: Announcement, trust: Arc<Trust>, table: Arc<Membership>, mut rng: StdRng, now: Moment) -> Self {
        let Announcement { signer, address, flags, seeds } = own;
        let before = table.get(&signer.identity.name).map(|me| me.generation).unwrap_or_default();
        let me = Member::sign(&signer, address, flags, before, now.wall);
        table.update(me.clone());
        let mut swim = Self {
            foca: Foca::new(me.id(), config(1), StdRng::from_rng(&mut rng), CheckedCodec(trust.clone())),
            runtime: AccumulatingRuntime::new(),
            timers: BinaryHeap::new(),
            suspected_since: BTreeMap::new(),
            seek_at: now.steady,
            seek_pause: SEEK_ALONE,
            last_contact: now.steady,
            outgoing: Vec::new(),
            rng,
            now,
            me,
            signer,
            seeds,
            trust,
            table,
        };
        if swim.me.dials_out() {
            // The fleet may have forgotten an ephemeral member meanwhile, and would then never say that it is down.
            swim.take_to_be_down(|member| member.identity.ephemeral.is_some());
            return swim;
        }
        // Remembered members go to SWIM as they were last seen, so that it finds out which have gone since.
        swim.learn(swim.table.all());
        swim.flush();
        swim
    }

    /// When [`Swim::wake`] is next to be called, by the steady clock.
    pub fn due(&self) -> Time {
        if self.me.dials_out() {
            return self.seek_at.min(self.now.steady + dial_out::TICK);
        }
        self.timers.peek().map_or(self.seek_at, |Reverse((at, _))| self.seek_at.min(*at))
    }

    /// Does the first thing that is due, if any is.
    pub fn wake(&mut self, now: Moment) {
        self.now = now;
        let due = self.due();
        if due > now.steady {
            return;
        }
        if self.me.dials_out() {
            self.seek();
        } else if due == self.seek_at {
            self.seek();
            // Quickly at first, so that hosts which start together find each other at once.
            self.seek_at = now.steady + Span::of(self.seek_pause);
            self.seek_pause = self.seek_pause.mul_f32(1.3).min(SEEK_JOINED);
        } else if let Some(Reverse((_, timer))) = self.timers.pop() {
            report(self.foca.handle_timer(timer, &mut self.runtime));
            self.show_suspects();
        }
        self.flush();
    }

    /// SWIM suspects a live member for ever if that member never heard of the suspicion, and the timer that was to declare it
    /// down is another host's or was cancelled. So a suspicion that has long outlasted such a timer is not shown.
    fn show_suspects(&mut self) {
        let now = self.now.steady;
        let suspects = self.foca.iter_members().filter(|member| member.state() == State::Suspect);
        let since = |name: &Name| (name.clone(), self.suspected_since.get(name).copied().unwrap_or(now));
        self.suspected_since = suspects.map(|member| since(&member.id().name)).collect();
        let longest = Span::of(2 * config(self.foca.num_members() + 1).suspect_to_down_after);
        let recent = self.suspected_since.iter().filter(|(_, since)| now < **since + longest);
        self.table.set_suspects(recent.map(|(name, _)| name.clone()).collect());
    }

    pub fn handle(&mut self, input: SwimInput, now: Moment) {
        self.now = now;
        match input {
            SwimInput::Packet(_) if self.me.dials_out() => {}
            SwimInput::Packet(packet) => report(self.foca.handle_data(&packet, &mut self.runtime)),
            SwimInput::Records(records) => {
                let members =
                    records.into_iter().filter_map(|(record, alive)| Member::open(record, alive, &self.trust).ok());
                let members = members.collect();
                if self.me.dials_out() { self.believe(members) } else { self.learn(members) }
            }
            SwimInput::Renew(own) => {
                let Announcement { signer, address, flags, seeds } = *own;
                let changed = signer.identity.certificate != self.signer.identity.certificate
                    || flags != self.me.flags
                    || address != self.me.address;
                self.note_contact();
                self.me.address = address;
                self.signer = signer;
                self.seeds = seeds;
                self.me.flags = flags;
                if changed {
                    self.renew(self.me.generation);
                }
                self.seek();
            }
        }
        self.flush();
    }

    pub fn take_outgoing(&mut self) -> Vec<Outgoing> {
        std::mem::take(&mut self.outgoing)
    }

    fn learn(&mut self, members: Vec<Member>) {
        if members.is_empty() {
            return;
        }
        let (mine, others): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|member| member.identity.name == self.me.identity.name);
        let elsewhere = mine.iter().find(|it| it.address != self.me.address);
        self.outgoing.extend(elsewhere.map(|it| Outgoing::OtherAddress(it.address.clone())));
        // The fleet has a later member record of this host, whose clock must have been set back, or believes it dead.
        let mut mine = mine.iter().filter(|it| it.generation.certified == self.me.generation.certified);
        if let Some(record) = mine.find(|it| (it.generation, !it.alive) > (self.me.generation, false)) {
            self.renew(record.generation);
        }
        let (relayed, others): (Vec<_>, Vec<_>) = others.into_iter().partition(Member::dials_out);
        self.outgoing.extend((!relayed.is_empty()).then_some(Outgoing::Relayed(relayed)));
        // Hearsay that a member is down is only taken of one that is not known at all.
        // It is not taken of an ephemeral one, which this host may have forgotten a moment before the other.
        let is_news = |it: &Member| {
            it.alive || self.table.get(&it.identity.name).map_or(it.identity.ephemeral.is_none(), |known| !known.alive)
        };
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
        self.me = Member::sign(&self.signer, self.me.address.clone(), self.me.flags.clone(), after, self.now.wall);
        self.table.update(self.me.clone());
        report(self.foca.change_identity(self.me.id(), &mut self.runtime));
    }

    /// Swaps member records with the seeds that are not known to be alive and with one member. That joins the
    /// fleet, heals a partition, and fills in whatever gossip has missed.
    fn seek(&mut self) {
        if self.me.dials_out()
            && let Some(relay) = self.choose_relay_to_ask()
        {
            return self.swap_with([relay]);
        }
        let members = self.table.all();
        let missing = self.seeds.iter().filter(|seed| !members.iter().any(|it| it.alive && it.address == **seed));
        let others: Vec<_> = members.iter().filter(|it| it.address != self.me.address && !it.dials_out()).collect();
        let addresses = Vec::from_iter(missing.chain(others.choose(&mut self.rng).map(|it| &it.address)).cloned());
        self.swap_with(addresses);
    }

    fn swap_with(&mut self, addresses: impl IntoIterator<Item = String>) {
        let summary = Bytes::from(wvm_types::to_json(&(&self.me.record, self.table.summary())));
        let path = format!("{MEMBER_RECORDS_PATH}?{}", BASE64_URL_SAFE_NO_PAD.encode(self.table.checksums()));
        for address in addresses {
            self.outgoing.push(Outgoing::Swap { address, path: path.clone(), body: summary.clone() });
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
            if self.table.get(&id.name).is_none_or(|known| known.alive != alive && !known.dials_out()) {
                info!(host = %id.name, "member is {}", if alive { "up" } else { "down" });
            }
            self.member(id, alive).into_iter().for_each(|member| self.table.update(member));
            report(self.foca.set_config(config(self.foca.num_members() + 1)));
        }
        while let Some((after, timer)) = self.runtime.to_schedule() {
            self.timers.push(Reverse((self.now.steady + Span::of(after), timer)));
        }
        while let Some((to, packet)) = self.runtime.to_send() {
            match self.member(to, true) {
                Ok(member) => self.outgoing.push(Outgoing::Packet(Box::new(member), packet)),
                Err(why) => debug!("gossip: {why}"),
            }
        }
    }

    fn member(&self, id: Id, alive: bool) -> Result<Member, TrustError> {
        match self.table.get(&id.name) {
            Some(known) if known.record == id.record => Ok(Member { alive, ..known }),
            _ => Member::open(id.record, alive, &self.trust),
        }
    }
}

fn report<E: std::fmt::Display>(result: Result<(), E>) {
    if let Err(error) = result {
        debug!("gossip: {error}");
    }
}
