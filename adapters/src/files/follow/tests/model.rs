//! A seeded model of a log, which knows the truth about each line.

use std::collections::BTreeSet;

use rand::{RngExt as _, SeedableRng as _, rngs::StdRng};

use super::*;

/// One log under random writes, rotations and restarts, with the truth about each line.
struct Model {
    logs: Logs,
    random: StdRng,
    /// `rename`, `copy` or `link`.
    scheme: &'static str,
    kept: u32,
    rotations: u32,
    /// The descriptor of a writer that is slow to open the new file.
    stale: Option<File>,
    written: u32,
    seen: BTreeSet<u32>,
    /// The lines up to this one have been seen, or were followed by a reported loss.
    accounted: u32,
    /// Whether the follower knows any of the log's present contents. What it has never seen can vanish without trace.
    is_marked: bool,
}

impl Model {
    fn write(&mut self, through_stale: bool) {
        self.logs.tick();
        let most = if self.random.random_ratio(1, 30) { 2500 } else { 3 };
        let mut file = self.stale.take_if(|_| through_stale).unwrap_or_else(|| self.logs.open("app.log"));
        let first = self.written + 1;
        self.written += self.random.random_range(1..=most);
        file.write_all((first..=self.written).map(|n| format!("{n}\n")).collect::<String>().as_bytes()).unwrap();
    }

    fn rotate(&mut self) {
        if self.scheme == "copy" && self.kept == 0 && !self.is_marked {
            self.write(false);
            self.read();
        }
        self.is_marked = false;
        self.rotations += 1;
        self.logs.tick();
        let logs = &self.logs;
        self.stale = (self.scheme != "copy" && self.kept > 0).then(|| logs.open("app.log"));
        if self.scheme == "link" {
            logs.write(&format!("days/{:08}.log", self.rotations), "");
            symlink(logs.at(&format!("days/{:08}.log", self.rotations)), logs.at("new")).unwrap();
            logs.rename("new", "app.log");
            if let Some(oldest) = self.rotations.checked_sub(self.kept + 1) {
                logs.remove(&format!("days/{oldest:08}.log"));
            }
            return;
        }
        for number in (1..=self.kept).rev().filter(|number| logs.at(&format!("app.log.{number}")).exists()) {
            logs.rename(&format!("app.log.{number}"), &format!("app.log.{}", number + 1));
        }
        if self.scheme == "copy" {
            logs.copy_and_truncate("app.log", "app.log.1");
        } else {
            logs.rename("app.log", "app.log.1");
            logs.write("app.log", "");
        }
        if logs.at(&format!("app.log.{}", self.kept + 1)).exists() {
            logs.remove(&format!("app.log.{}", self.kept + 1));
        }
    }

    /// One call. Says whether it has caught up.
    fn call(&mut self) -> bool {
        let answer = self.logs.advance().unwrap();
        for line in answer.lines {
            assert!(self.seen.insert(line.parse().unwrap()), "line {line} came twice");
        }
        if !answer.lost.is_empty() {
            self.accounted = self.written;
        }
        self.is_marked = fs::metadata(self.logs.at("app.log")).unwrap().len() > 0;
        answer.lag_bytes == 0
    }

    fn read(&mut self) {
        while !self.call() {}
        let missing = (self.accounted + 1..=self.written).find(|line| !self.seen.contains(line));
        assert_eq!(missing, None, "a line was lost without a word");
        self.accounted = self.written;
    }

    fn run(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let scheme = ["rename", "copy", "link"][random.random_range(0..3)];
        let kept = [0, 1, 2, 100][random.random_range(0..4)];
        let logs = Logs::of("app.log");
        if scheme == "link" {
            logs.write("days/00000000.log", "");
            symlink("days/00000000.log", logs.at("app.log")).unwrap();
        }
        logs.write("app.log", "0\n");
        let (rotations, stale, written, seen, accounted, is_marked) = Default::default();
        let mut model = Self { logs, random, scheme, kept, rotations, stale, written, seen, accounted, is_marked };
        model.read();
        for _ in 0..40 {
            let action = model.random.random_range(0..12);
            println!("{scheme}, keeping {kept}, after line {}: action {action}", model.written);
            match action {
                0..=3 => model.write(false),
                4 => model.write(true),
                5 | 6 => model.rotate(),
                7 => model.logs.restart(),
                // The answer is given, and its commit fails.
                8 => drop(model.logs.call().unwrap()),
                9 => drop(model.call()),
                _ => model.read(),
            }
        }
        model.read();
        model
    }
}

#[test]
fn under_any_writes_rotations_links_and_restarts_each_line_is_seen_once_or_counted_as_lost() {
    let seeds = std::env::var("WVM_SEEDS").map_or(300, |seeds| seeds.parse().unwrap());
    let mut with_losses = 0;
    for seed in 0..seeds {
        let model = std::panic::catch_unwind(|| Model::run(seed)).unwrap_or_else(|_| panic!("seed {seed} failed"));
        with_losses += u64::from(model.seen.len() < model.written as usize);
        if model.kept == 100 {
            // Nothing was deleted, so crying wolf would be wrong too.
            assert_eq!(model.seen.len(), model.written as usize, "seed {seed}");
            let is_first_copy = model.scheme == "copy" && model.logs.lost.len() == 1;
            assert!(model.logs.lost.is_empty() || is_first_copy, "seed {seed}: {:?}", model.logs.lost);
        }
    }
    assert!(with_losses > 0, "no seed lost a line, so none tried the reports");
}
