//! A deterministic simulator. It runs the daemon's own nodes, routes and journals on hosts that crash at any commit, over
//! a network that loses, delays, repeats and cuts. See `docs/reliability.md`.

mod audit;
mod cast;
mod disasters;
mod faults;
mod gauge;
mod junction;
mod ledger;
mod liar;
mod operator;
mod program;
mod sim;
mod takeovers;
mod workload;

use std::{
    collections::BTreeMap,
    ops::Range,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering},
};

use clap::Parser;
use tracing_subscriber::fmt::format::Writer;
use wvm_node::Bug;

use crate::{
    cast::Cast,
    ledger::{Breach, Counts},
    sim::play,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
    /// Plant a mistake in the hosts, such as acknowledge-first. `node/src/planted.rs` lists them
    #[arg(long, value_parser = |text: &str| serde_json::from_value::<Bug>(text.into()))]
    plant: Option<Bug>,
}

#[derive(Default)]
struct Summary {
    counts: Counts,
    breaches: BTreeMap<u64, Breach>,
}

/// Starts each line of a trace with the milliseconds since its first line, and with the host whose task it is from.
fn stamp(line: &mut Writer<'_>) -> std::fmt::Result {
    thread_local! {
        static FIRST: tokio::time::Instant = tokio::time::Instant::now();
    }
    let host = wvm_testfleet::current_host().map(|host| host.to_string()).unwrap_or_default();
    write!(line, "{:>8} {host:>3}", FIRST.with(|first| first.elapsed().as_millis()))
}

fn explore(options: Options) -> Summary {
    let Range { start, end } = options.from..options.from + options.seeds;
    let next = AtomicU64::new(start);
    let work = || {
        let (cast, mut summary) = (Cast::new(options.hosts.into()), Summary::default());
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < end
        {
            let ledger = play(&cast, seed, options.plant);
            summary.counts.add(ledger.counts);
            summary.breaches.extend(ledger.breach.map(|breach| (seed, breach)));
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
    if options.trace {
        let stamp: fn(&mut Writer<'_>) -> std::fmt::Result = stamp;
        tracing_subscriber::fmt().with_timer(stamp).with_target(false).init();
    }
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
    use crate::ledger::Check;

    const QUICK: Options = Options { seeds: 180, from: 0, hosts: 5, trace: false, plant: None };

    #[test]
    fn the_promises_hold_with_every_feature_in_use() {
        let Summary { counts, breaches } = explore(QUICK);
        assert_eq!(breaches, BTreeMap::new());
        let unused = workload::features().map(|(_, feature)| feature).filter(|it| !counts.0.contains_key(*it));
        assert_eq!(Vec::from_iter(unused), [""; 0]);
        for what in [
            "crashes",
            "moves",
            "resolutions",
            "takeovers",
            "residents started again",
            "hosts rebuilt",
            "hosts restored",
            "undos",
            "runs that rules launched",
            "forgeries refused",
            "runs that ended as succeeded",
        ] {
            assert!(counts.0.contains_key(what), "there were no {what}");
        }
    }

    #[test]
    fn the_promises_hold_for_programs() {
        let Summary { counts, breaches } = explore(Options { from: sim::PROGRAM_SEEDS.start, seeds: 40, ..QUICK });
        assert_eq!(breaches, BTreeMap::new());
        for what in ["programs that returned", "forged steps refused", "takeovers", "undos"] {
            assert!(counts.0.contains_key(what), "there were no {what}");
        }
    }

    #[test]
    fn a_seed_always_tells_the_same_story() {
        let story = |cast: &_, seed| {
            let ledger = play(cast, seed, None);
            (ledger.story.unwrap(), ledger.counts.0)
        };
        let much_used = Cast::new(5);
        for seed in (0..17).chain(sim::PROGRAM_SEEDS.take(3)) {
            assert_eq!(story(&much_used, seed), story(&Cast::new(5), seed), "seed {seed}");
        }
    }

    /// Each search starts at a seed that has shown its bug. That only saves time: if the stories change, it goes on.
    #[test]
    fn each_checker_finds_the_bug_that_is_planted_for_it() {
        let cast = Cast::new(5);
        for (bug, check, first) in [
            (Bug::SilenceMeansNo, Check::OneCustodian, 20),
            (Bug::AcknowledgeFirst, Check::NothingLost, 93),
            (Bug::UnsavedMark, Check::NoRepeat, 23),
            (Bug::HastyUndo, Check::UndoInOrder, 17),
            (Bug::UnsavedLease, Check::WithinSlots, 126),
            (Bug::WetRun, Check::WithinCharter, 45),
            (Bug::NoReplay, Check::OneCustodian, sim::PROGRAM_SEEDS.start + 2),
            (Bug::NoAlarm, Check::EndsOrExplains, 5),
            (Bug::ForgottenCalls, Check::HonestReport, 5),
            (Bug::AcknowledgeEventsFirst, Check::NoEventLost, 15),
            (Bug::DroppedParcel, Check::NoEventLost, 1),
            (Bug::UnsavedRuleState, Check::NoRecoveryLost, 1),
            (Bug::UnsavedRuleState, Check::WithinBudget, 11),
            (Bug::NoSwaps, Check::MembersAgree, 56),
            (Bug::NoComparing, Check::MapsAgree, 1),
            (Bug::UnwitnessedMark, Check::Fenced, 519),
            (Bug::WitnessAcceptsOldEpoch, Check::OneVerdict, 177),
            (Bug::RebuiltWitnessVotes, Check::NothingLost, 17),
        ] {
            let finds = |seed| play(&cast, seed, Some(bug)).breach.is_some_and(|(broken, _)| broken == check);
            assert!((first..first + 1000).any(finds), "{check:?} did not find {bug:?}");
        }
    }
}
