//! Crashes, failed commits, cuts and steps of the clock. Each seed has its own weather, so that some runs get far and
//! others do not.

use std::{sync::Arc, time::Duration};

use rand::{Rng, seq::IndexedRandom as _};
use wvm_node::Env;
use wvm_store::MemoryDisk;
use wvm_testfleet::{Commit, Equipment, Fate, Scenario};
use wvm_types::{Name, Span};

use crate::{cast::number, junction::SimulatedMachine, ledger::Check, sim::Sim};

/// The chance of each fault, at each occasion for it.
#[derive(Clone, Copy, Default)]
pub struct Weather {
    crash: f64,
    failed_commit: f64,
    loss: f64,
    delay: f64,
    repeat: f64,
    pub lies: f64,
    /// How far a clock is off at most, in milliseconds. The greatest puts some past the limit between two hosts.
    pub skew: i64,
    /// How many cuts, partitions, steps and crashes come out of the blue in a minute.
    blows: i64,
}

impl Weather {
    /// Whether every host that is up can reach every other, and none crashes by chance.
    pub fn is_calm(&self) -> bool {
        self.crash == 0.0 && self.loss == 0.0 && self.delay == 0.0 && self.blows == 0
    }

    pub fn choose(dice: &mut impl Rng) -> Self {
        let mut pick = |choices: &[f64]| *choices.choose(dice).expect("there are choices");
        Self {
            crash: pick(&[0.0, 0.003, 0.01, 0.04]),
            failed_commit: pick(&[0.0, 0.0, 0.03]),
            loss: pick(&[0.0, 0.02, 0.2]),
            delay: pick(&[0.0, 0.02, 0.2]),
            repeat: pick(&[0.0, 0.02, 0.2]),
            lies: pick(&[0.0, 0.0, 0.5]),
            skew: pick(&[0.0, 2e3, 2e3, 2e4, 1e5, 2e5]) as i64,
            blows: pick(&[0.0, 6.0, 18.0]) as i64,
        }
    }
}

impl Sim {
    pub fn plan_faults(&self) {
        let blows = self.weather.lock().blows * self.storm.as_millis() / 60_000;
        for _ in 0..blows as usize * self.cast.hosts.len().div_ceil(5) {
            self.within(self.storm, async |sim| sim.strike());
        }
    }

    fn strike(&self) {
        let host = self.any_host();
        let other = self.any_host();
        match self.roll(0..6) {
            0 => self.fleet.crash(self.name(host)),
            1 => {
                self.count("steps of a clock");
                self.fleet.step_clock(self.name(host), self.roll(-20_000..20_000));
            }
            2 => {
                self.count("partitions");
                let (inside, outside): (Vec<usize>, _) =
                    (0..self.cast.hosts.len()).partition(|it| [host, other].contains(it));
                self.cut(inside.iter().flat_map(|a| outside.iter().flat_map(|b| [(*a, *b), (*b, *a)])).collect());
            }
            _ if host == other => {}
            _ => {
                self.count("one-way cuts");
                self.cut(vec![(host, other)]);
            }
        }
    }

    fn cut(&self, links: Vec<(usize, usize)>) {
        tracing::info!("cuts {links:?}");
        self.cuts.lock().extend(&links);
        self.within(Span::seconds(30), async move |sim| {
            tracing::info!("mends {links:?}");
            sim.cuts.lock().retain(|link| !links.contains(link));
        });
    }

    /// An occasion for a crash, in one of the host's own tasks. After a crash it never returns.
    pub async fn may_crash(&self, host: usize) {
        let crash = self.weather.lock().crash;
        if self.chance(crash) {
            self.fleet.crash(self.name(host));
            std::future::pending().await
        }
    }
}

impl Scenario for Sim {
    fn equip(&self, host: &Name) -> Equipment {
        let machine = Arc::new(SimulatedMachine { sim: self.me.clone(), host: number(host).unwrap_or_default() });
        Equipment { machine: machine.clone(), guests: machine.clone(), telemetry: machine }
    }

    fn adjust(&self, env: Env) -> Env {
        env.with_bug(self.bug)
    }

    fn on_crash(self: Arc<Self>, host: &Name) {
        tracing::info!("{host} CRASHES");
        let place = number(host).unwrap_or_default();
        if self.ledger.lock().lost.contains(&place) {
            return;
        }
        self.count("crashes");
        let host = host.clone();
        let outage = Span::seconds(if self.chance(0.2) { 40 } else { 2 });
        self.within(outage, async move |sim| {
            if sim.ledger.lock().lost.contains(&place) {
                return;
            }
            tracing::info!("{host} restarts");
            if let Err(why) = sim.prepare_disk(place).and(sim.fleet.start(&host).await) {
                sim.ledger.lock().breach(Check::Panic, format!("{host} cannot start: {why:#}"));
            }
            // A disaster may have come while it was starting.
            if sim.ledger.lock().lost.contains(&place) || sim.replacements.lock().contains_key(&place) {
                sim.fleet.crash(&host);
            }
        });
    }

    fn transit(&self, from: &Name, to: &Name) -> Option<Duration> {
        let weather = *self.weather.lock();
        if self.cuts.lock().contains(&number(from).zip(number(to))?) || self.chance(weather.loss) {
            self.count("messages lost");
            return None;
        }
        let most = if self.chance(weather.delay) { 30_000 } else { 20 };
        Some(Duration::from_millis(self.roll(1..most)))
    }

    fn is_repeated(&self) -> bool {
        let repeat = self.weather.lock().repeat;
        self.chance(repeat)
    }

    fn commit(&self, _: &Name) -> Commit {
        let weather = *self.weather.lock();
        let fate = match () {
            _ if self.chance(weather.crash) => Fate::CrashesBefore,
            _ if self.chance(weather.crash) => Fate::CrashesAfter,
            _ if self.chance(weather.failed_commit) => Fate::Fails,
            _ => Fate::Succeeds,
        };
        self.ledger.lock().counts.note_if(fate == Fate::Fails, "failed commits");
        // A slow disk lets the network overtake a commit.
        let most = if self.chance(weather.delay) { 200 } else { 4 };
        Commit { takes: Duration::from_millis(self.roll(0..most)), fate }
    }

    fn on_commit(self: Arc<Self>, host: &Name, disk: &MemoryDisk, custodies: Vec<String>) {
        for key in custodies {
            if let Err(why) = self.observe(number(host).unwrap_or_default(), disk, key) {
                self.ledger
                    .lock()
                    .breach(Check::NothingLost, format!("what {host} committed cannot be opened: {why:#}"));
            }
        }
    }
}
