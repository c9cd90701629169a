//! Crashes, cuts and jumps of the clock. Each seed has its own weather, so that some runs get far and others do not.

use rand::{Rng, RngExt as _, seq::IndexedRandom as _};
use wvm_types::Span;
use wvm_worklet::{World as _, topics};

use crate::{
    cast::START,
    sim::{Bug, Happening, STORM, Sim},
};

/// The chance of each fault, at each occasion for it.
#[derive(Default)]
pub struct Weather {
    crash: f64,
    pub loss: f64,
    pub delay: f64,
    pub echo: f64,
    pub lies: f64,
    /// That a host's table of members is wrong.
    pub misled: f64,
    /// How far a clock is off at most, in milliseconds. The greatest puts some past the limit between two hosts.
    pub skew: i64,
    /// How many cuts, jumps and crashes come out of the blue.
    blows: usize,
}

impl Weather {
    pub fn choose(dice: &mut impl Rng) -> Self {
        let mut pick = |choices: &[f64]| *choices.choose(dice).expect("there are choices");
        let [loss, delay, echo] = [(); 3].map(|()| pick(&[0.0, 0.02, 0.2]));
        let (crash, lies, misled) = (pick(&[0.0, 0.003, 0.01, 0.04]), pick(&[0.0, 0.0, 0.5]), pick(&[0.0, 0.0, 0.3]));
        let (skew, blows) = (pick(&[0.0, 2e3, 2e3, 2e4, 1e5, 2e5]) as i64, pick(&[0.0, 4.0, 16.0]) as usize);
        Self { crash, loss, delay, echo, lies, misled, skew, blows }
    }
}

impl Sim<'_> {
    pub fn is_calm(&self) -> bool {
        self.now >= START + STORM
    }

    pub fn plan_faults(&mut self) {
        for _ in 0..self.weather.blows * self.hosts.len().div_ceil(5) {
            self.within(STORM, |sim| sim.strike());
        }
        self.after(STORM.as_millis(), Happening::Call(Box::new(|sim| sim.weather = Weather::default())));
    }

    fn strike(&mut self) {
        let (host, other) = (self.any_host(), self.any_host());
        match self.dice.random_range(0..5) {
            0 => self.crash(host),
            1 => {
                self.ledger.counts.note("jumps of a clock");
                self.hosts[host].skew += self.dice.random_range(-20_000..20_000);
                self.ring(host, "");
            }
            _ if host == other => {}
            _ => {
                self.ledger.counts.note("one-way cuts");
                self.cuts.insert((host, other));
                self.within(Span::seconds(30), move |sim| _ = sim.cuts.remove(&(host, other)));
            }
        }
    }

    /// An occasion for a crash. Says whether the host is down.
    pub fn crashes(&mut self, host: usize) -> bool {
        if self.chance(self.weather.crash) {
            self.crash(host);
        }
        !self.hosts[host].is_up
    }

    fn crash(&mut self, host: usize) {
        if !std::mem::take(&mut self.hosts[host].is_up) {
            return;
        }
        self.trace(host, format_args!("CRASHES"));
        self.ledger.counts.note("crashes");
        self.ledger.crash(host, self.now);
        let forgets = self.has(Bug::UnsavedLease);
        let it = &mut self.hosts[host];
        (it.tasks, it.step_lock) = Default::default();
        it.disk.leases.0.retain(|_, _| !forgets);
        let outage = Span::seconds(if self.chance(0.2) { 40 } else { 2 });
        self.within(outage, move |sim| {
            sim.trace(host, format_args!("restarts"));
            (sim.hosts[host].is_up, sim.hosts[host].started) = (true, sim.view(host).now());
            sim.recover(host);
            sim.ring(host, topics::MAINTENANCE);
        });
    }
}
