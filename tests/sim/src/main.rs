//! A deterministic simulator. It drives the product's own `Custody` and `Verifier` as the daemon does, on hosts that
//! crash between any two effects, over a network that loses, delays, repeats and cuts. See `docs/reliability.md`.

mod cast;
mod driver;
mod faults;
mod host;
mod intake;
mod junction;
mod ledger;
mod liar;
mod network;
mod operator;
mod sim;
mod workload;

use std::{
    collections::BTreeMap,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering},
};

use clap::Parser;

use crate::{
    cast::Cast,
    ledger::{Breach, Check, Counts},
    sim::{Bug, Sim},
};

#[derive(Clone, Copy, Parser)]
struct Options {
    /// How many seeds to run
    #[arg(long, default_value_t = 100_000)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    from: u64,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(4..))]
    hosts: u16,
    /// Print all that happens
    #[arg(long)]
    trace: bool,
    /// Drive the hosts with this mistake
    #[arg(long)]
    plant: Option<Bug>,
}

#[derive(Default)]
struct Summary {
    counts: Counts,
    breaches: BTreeMap<u64, Breach>,
}

fn play(mut sim: Sim<'_>) -> Sim<'_> {
    if catch_unwind(AssertUnwindSafe(|| sim.run())).is_err() {
        sim.ledger.breach(Check::Panic, "something panicked".into());
    }
    sim
}

fn explore(options: Options) -> Summary {
    let Range { start, end } = options.from..options.from + options.seeds;
    let next = AtomicU64::new(start);
    let work = || {
        let (cast, mut summary) = (Cast::new(options.hosts.into()), Summary::default());
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < end
        {
            let sim = play(Sim::new(&cast, seed, options.plant, options.trace));
            summary.counts.add(sim.ledger.counts);
            summary.breaches.extend(sim.ledger.breach.map(|breach| (seed, breach)));
        }
        summary
    };
    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..std::thread::available_parallelism().map_or(1, usize::from)).map(|_| scope.spawn(work)));
        threads.into_iter().fold(Summary::default(), |mut all, thread| {
            let its = thread.join().expect("panics are caught");
            all.counts.add(its.counts);
            all.breaches.extend(its.breaches);
            all
        })
    })
}

fn main() -> ExitCode {
    let options = Options::parse();
    let Summary { counts, breaches } = explore(options);
    counts.0.iter().filter(|(what, _)| !what.contains('=')).for_each(|(what, count)| println!("{count:>10}  {what}"));
    for (seed, (check, why)) in breaches.iter().take(20) {
        println!("seed {seed}: {check:?}: {why}");
    }
    println!("{} seeds on {} hosts, and {} broke a promise", options.seeds, options.hosts, breaches.len());
    if breaches.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Options = Options { seeds: 500, from: 0, hosts: 5, trace: false, plant: None };

    #[test]
    fn the_promises_hold_with_every_feature_in_use() {
        let Summary { counts, breaches } = explore(QUICK);
        assert_eq!(breaches, BTreeMap::new());
        let unused = workload::features().map(|(_, feature)| feature).filter(|it| !counts.0.contains_key(*it));
        assert_eq!(Vec::from_iter(unused), [""; 0]);
        for what in
            ["crashes", "moves", "resolutions", "undos", "times in doubt", "forgeries refused", "ended as succeeded"]
        {
            assert!(counts.0.contains_key(what), "there were no {what}");
        }
    }

    /// The story is rare. If the workloads change, look for another seed that tells it.
    #[test]
    fn a_child_that_is_resolved_and_succeeds_again_is_sent_to_undo_again() {
        let Summary { counts, breaches } = explore(Options { from: 97_021, seeds: 1, ..QUICK });
        assert_eq!((breaches, counts.0.get("resolved children sent to undo")), (BTreeMap::new(), Some(&1)));
    }

    #[test]
    fn a_seed_always_tells_the_same_story() {
        let story = |seed| {
            let cast = Cast::new(5);
            let mut sim = Sim::new(&cast, seed, None, false);
            sim.run();
            (sim.ledger.heads, sim.ledger.counts.0, sim.now)
        };
        (0..10).for_each(|seed| assert_eq!(story(seed), story(seed)));
    }

    #[test]
    fn each_checker_finds_the_bug_that_is_planted_for_it() {
        let cast = Cast::new(5);
        for (bug, check) in [
            (Bug::SilenceMeansNo, Check::OneCustodian),
            (Bug::AcknowledgeFirst, Check::NothingLost),
            (Bug::UnsavedMark, Check::NoRepeat),
            (Bug::HastyUndo, Check::UndoInOrder),
            (Bug::UnsavedLease, Check::WithinSlots),
            (Bug::WetRun, Check::WithinCharter),
            (Bug::NoAlarm, Check::EndsOrExplains),
            (Bug::ForgottenCalls, Check::HonestReport),
        ] {
            let finds = |seed| {
                play(Sim::new(&cast, seed, Some(bug), false)).ledger.breach.is_some_and(|(broken, _)| broken == check)
            };
            assert!((0..2000).any(finds), "{check:?} did not find {bug:?}");
        }
    }
}
