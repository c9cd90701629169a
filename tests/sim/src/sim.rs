//! One seed: a fleet starts in calm weather, goes through a storm of faults and operators, and is audited as it settles.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use rand::{RngExt as _, SeedableRng as _, distr::uniform::SampleRange, rngs::Xoshiro256PlusPlus};
use tokio::time::sleep;
use wvm_fleet::MemberFlags;
use wvm_node::Bug;
use wvm_protocol::{Answer, Request};
use wvm_testfleet::{CallError, Discovery, Scheduler, TestFleet};
use wvm_types::{Name, Span, Time};

use crate::{
    cast::{Cast, START, name},
    disasters::Replacement,
    faults::Weather,
    junction::Attempt,
    ledger::{Check, Ledger},
};

/// By then all that can expire has, and its grace has run out.
const END: Span = Span::minutes(30);
const AUDIT_EVERY: Duration = Duration::from_secs(4);
/// For each host.
const MOST_TURNS: u64 = 1_000_000;
/// Of each thousand seeds, those whose worklet is a program.
pub const PROGRAM_SEEDS: std::ops::Range<u64> = 850..1000;

pub struct Sim {
    pub cast: Arc<Cast>,
    pub fleet: Arc<TestFleet>,
    pub bug: Option<Bug>,
    pub dice: Mutex<Xoshiro256PlusPlus>,
    /// How long faults and operators are at work.
    pub storm: Span,
    /// Whether the worklet is a program, and no manifest.
    pub is_program: bool,
    pub weather: Mutex<Weather>,
    /// The links that are cut, each from its first host to its second.
    pub cuts: Mutex<BTreeSet<(usize, usize)>>,
    /// The attempt that each task is making, by the task's number.
    pub attempts: Mutex<BTreeMap<u64, Arc<Attempt>>>,
    /// The disks that hosts are to have when they next start.
    pub replacements: Mutex<BTreeMap<usize, Replacement>>,
    pub ledger: Arc<Mutex<Ledger>>,
    /// Each task that is yet to do something to the fleet has a clone.
    actors: Arc<()>,
    pub me: Weak<Self>,
}

/// Tells one seed's story, and gives its ledger.
pub fn play(cast: &Arc<Cast>, seed: u64, bug: Option<Bug>) -> Ledger {
    let ledger = Arc::<Mutex<Ledger>>::default();
    let story = |scheduler| Sim::new(cast.clone(), scheduler, seed, bug, ledger.clone()).run();
    let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        Scheduler::run(Some(seed), MOST_TURNS * cast.hosts.len() as u64, story)
    }));
    let mut ledger = std::mem::take(&mut *ledger.lock());
    match ended {
        Ok(Ok(Ok(()))) => {}
        Ok(Ok(Err(why))) => ledger.breach(Check::Panic, format!("{why:#}")),
        Ok(Err(why)) => ledger.breach(Check::EndsOrExplains, format!("{why:#}")),
        Err(_) => ledger.breach(Check::Panic, "something panicked".into()),
    }
    ledger
}

impl Sim {
    fn new(
        cast: Arc<Cast>,
        scheduler: Arc<Scheduler>,
        seed: u64,
        bug: Option<Bug>,
        ledger: Arc<Mutex<Ledger>>,
    ) -> Arc<Self> {
        let mut dice = Xoshiro256PlusPlus::seed_from_u64(seed);
        Arc::new_cyclic(|me: &Weak<Self>| {
            let mut fleet =
                TestFleet::new(scheduler, me.clone(), cast.trust.clone(), START, Discovery::Gossip).with_seed(seed);
            for (index, signer) in cast.hosts.iter().enumerate() {
                let interest = Vec::from_iter((index == 2).then(|| name("w"))).into();
                fleet.add_host(signer.clone(), MemberFlags { interest, ..MemberFlags::default() }, true);
            }
            Self {
                fleet: Arc::new(fleet),
                storm: Span::seconds([10, 20, 45][dice.random_range(0..3)]),
                dice: Mutex::new(dice),
                weather: Mutex::default(),
                cuts: Mutex::default(),
                attempts: Mutex::default(),
                replacements: Mutex::default(),
                actors: Arc::default(),
                is_program: PROGRAM_SEEDS.contains(&(seed % 1000)),
                me: me.clone(),
                cast,
                bug,
                ledger,
            }
        })
    }

    async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let weather = Weather::choose(&mut *self.dice.lock());
        for host in 0..self.cast.hosts.len() {
            self.fleet.reuse_disk(self.name(host), self.cast.disks[host].clone())?;
            self.fleet.step_clock(self.name(host), self.roll(-weather.skew..=weather.skew));
            self.fleet.start(self.name(host)).await?;
        }
        while self.find_disagreement().is_some() && self.now() < START + Span::minutes(1) {
            sleep(Duration::from_millis(250)).await;
        }
        self.prepare().await?;
        self.ledger.lock().is_calm = weather.is_calm();

        *self.weather.lock() = weather;
        self.plan_faults();
        self.plan_disasters();
        self.plan_operators();
        sleep(self.storm.duration()).await;
        *self.weather.lock() = Weather::default();
        self.ledger.lock().unhealthy.clear();

        self.settle(Self::audit).await?;
        if self.chance(0.2) {
            self.lose(self.any_host());
            self.settle(|sim| Ok(sim.find_disagreement())).await?;
        }
        if let Some(why) = self.fleet.task_failure() {
            self.ledger.lock().breach(Check::Panic, why);
        }
        self.ledger.lock().note_story(&(self.now(), self.fleet.scheduler().turns()));
        Ok(())
    }

    /// Waits until `audit` finds nothing amiss. What it still finds at the end is a breach.
    async fn settle(&self, audit: impl Fn(&Self) -> anyhow::Result<Option<(Check, String)>>) -> anyhow::Result<()> {
        let end = self.now() + END;
        while self.ledger.lock().breach.is_none() {
            let is_over = self.now() >= end;
            if is_over || Arc::strong_count(&self.actors) == 1 {
                match audit(self)? {
                    None => break,
                    Some((check, why)) if is_over => self.ledger.lock().breach(check, why),
                    Some(_) => {}
                }
            }
            sleep(AUDIT_EVERY).await;
        }
        Ok(())
    }

    /// The true time. Each host has its own.
    pub fn now(&self) -> Time {
        self.fleet.now()
    }

    /// Does something at some time within a span from now. The audit waits for it.
    pub fn within<F: Future + Send>(&self, span: Span, act: impl FnOnce(Arc<Self>) -> F + Send + 'static) {
        let Some(sim) = self.me.upgrade() else { return };
        let delay = Duration::from_millis(self.roll(0..=span.as_millis().unsigned_abs()));
        let actor = self.actors.clone();
        self.fleet.scheduler().spawn(async move {
            sleep(delay).await;
            act(sim).await;
            drop(actor);
        });
    }

    pub fn roll<T: rand::distr::uniform::SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.dice.lock().random_range(range)
    }

    pub fn chance(&self, share: f64) -> bool {
        share > 0.0 && self.dice.lock().random_bool(share)
    }

    pub fn any_host(&self) -> usize {
        self.roll(0..self.cast.hosts.len())
    }

    pub fn name(&self, host: usize) -> &Name {
        &self.cast.hosts[host].identity.name
    }

    pub fn count(&self, what: &str) {
        self.ledger.lock().counts.note(what);
    }

    /// Sends a request as the first operator.
    pub async fn call<A: Answer>(&self, host: usize, request: Request<A>) -> Result<A, CallError> {
        let path = request.path.clone();
        let answer = self.fleet.call(&self.cast.operators[0].identity, self.name(host), request).await;
        tracing::info!("asked h{host} for {path}: {:?}", answer.as_ref().map(|_| ()));
        answer
    }

    /// Sends a request to one host after another until one has done it or refused it.
    pub async fn insist<A: Answer>(&self, request: Request<A>) -> Result<A, CallError> {
        loop {
            match self.call(self.any_host(), request.clone()).await {
                Err(CallError::Unknown(_)) => {}
                answer => return answer,
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}
