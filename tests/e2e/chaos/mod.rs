//! Worklets over five daemons that are killed, destroyed, paused and cut off. `xtask/chaos` runs the full size.
//!
//! Every step appends a line to one file, and the verdict is reached from that file. Where hosts are destroyed, a change
//! may remain if the run's report says so.

mod judge;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{RngExt as _, SeedableRng as _, rngs::StdRng};
use rustix::process::Signal;
use tokio::sync::Semaphore;
use wvm::operator::{Operator, Trouble};
use wvm_author::{Own, Worklet};
use wvm_types::{Digest, Object, RunId};

use self::judge::{Admitted, nothing_admitted, verdicts};
use crate::{
    harness::*,
    namespaces::{address, network},
};

const HOSTS: [&str; 5] = ["h1", "h2", "h3", "h4", "h5"];
const RUNS_FOR_EACH_KILL: usize = 40;
const CALLERS_OF_A_HOST: usize = 2;
/// How many kills a pause or a cut lasts for.
const SPELL: usize = 3;
/// The first three hosts are the witnesses, and two of them keep their journals so that a majority lives.
const SPARED_HOSTS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Damage {
    /// A host that is killed comes back with its journal.
    Kills,
    /// A host that is killed may come back with no journal, and the runs have witnesses.
    Destruction,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Tour,
    /// Its fourth step fails.
    Doomed,
    /// It holds a lock of the fleet with one slot.
    Locked,
    /// Its second step visits every host at once.
    Fanned,
}

impl Kind {
    fn of(run: usize) -> Self {
        match run % 49 {
            0 => Self::Locked,
            1..8 => Self::Fanned,
            8..20 => Self::Doomed,
            _ => Self::Tour,
        }
    }

    /// How many lines a step writes.
    fn width(self, step: usize) -> usize {
        if self == Self::Fanned && step == 1 { HOSTS.len() } else { 1 }
    }

    fn manifest(self, damage: Damage) -> String {
        let write =
            |verb: &str, step: usize| format!("{{ text = \"${{ params.run }} {verb} {step} ${{ host.name }}\\n\" }}");
        let step = |step: usize| {
            let on = match self.width(step) {
                1 => format!("on = \"${{ params.on{step} }}\""),
                _ => "on = \"fleet=test\"\nvisit = \"all\"".into(),
            };
            format!(
                "[[step]]\nid = \"s{step}\"\n{on}\nreach = \"2h\"\ncall = \"files.append:all/log\"\nwith = {}\n\
                 undo = {{ call = \"files.append:all/log\", with = {} }}\n",
                write("do", step),
                write("undo", step)
            )
        };
        let hosts = (0..3).map(|step| format!("on{step} = {{ type = \"host\", within = \"fleet=test\" }}\n"));
        let (witnesses, lock) = match damage {
            Damage::Kills => ("", "lock = { name = 'one', keeper = 'h1' }\n"),
            Damage::Destruction => (
                "witnesses = ['h1', 'h2', 'h3']\ntakeover_after = '3s'\n",
                "lock = { name = 'one', keeper = ['h1', 'h2', 'h3'] }\n",
            ),
        };
        [
            "name = \"chaos\"\nexpires = \"3h\"\n",
            witnesses,
            if self == Self::Locked { lock } else { "" },
            "[params]\nrun = { type = \"int\" }\n",
            &String::from_iter(hosts.chain((0..3).map(step))),
            if self == Self::Doomed { "[[step]]\nid = \"doom\"\ncall = \"files.read:all/missing\"\n" } else { "" },
        ]
        .concat()
    }
}

fn id(run: usize) -> RunId {
    Digest::of(&run.to_le_bytes()).into()
}

/// Launches each of these runs on one host, asking again until that is acknowledged.
async fn launch(operator: Operator, worklets: Arc<Vec<Worklet>>, runs: Vec<usize>, allowed: Arc<Semaphore>) {
    for run in runs {
        allowed.acquire().await.unwrap().forget();
        let mut random = StdRng::seed_from_u64(run as u64);
        let hosts = (0..3).map(|step| (format!("on{step}"), HOSTS[random.random_range(..HOSTS.len())].into()));
        let params = Object::from_iter(hosts.chain([("run".into(), run.into())]));
        while let Err(trouble) =
            operator.launch(&worklets[Kind::of(run) as usize], &params, (id(run), false), None).await
        {
            // A launch is refused while most of its witnesses are down, or by a rebuilt host that has not met the others.
            let may_pass = ["witnesses", "no host called"].iter().any(|text| trouble.to_string().contains(text));
            assert!(may_pass || !matches!(trouble, Trouble::Refused(..)), "run {run}: {trouble}");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Gives up only once `left` has stood still for five minutes, which is several times the longest pause between tries.
fn await_none(what: &str, mut left: impl FnMut() -> usize) {
    let (mut last, mut since) = (left(), Instant::now());
    while last > 0 {
        assert!(since.elapsed() < Duration::from_secs(300), "{last} {what} are stuck");
        std::thread::sleep(Duration::from_millis(200));
        if let now = left()
            && now != last
        {
            (last, since) = (now, Instant::now());
        }
    }
}

/// Waits for each run to end. A run whose host was destroyed is in no host's custody until it is taken over.
fn await_reports(fleet: &TestFleet, runs: usize) -> Vec<Admitted> {
    let operator = Operator::open(&fleet.fleet.home()).unwrap();
    let ended = |run| fleet.runtime.block_on(operator.report(id(run))).ok().filter(|it| it.ended.is_some());
    let reports = Vec::from_iter((0..runs).map(|run| until(&format!("run {} to end", id(run)), || ended(run))));
    println!("{} takeovers", reports.iter().map(|report| report.takeovers).sum::<usize>());
    reports.into_iter().map(Admitted::from).collect()
}

#[test]
fn nothing_is_lost_or_repeated_through_kills_pauses_and_cuts() {
    chaos(Damage::Kills);
}

#[test]
fn nothing_is_lost_or_repeated_when_hosts_are_destroyed() {
    chaos(Damage::Destruction);
}

fn chaos(damage: Damage) {
    let runs: usize = std::env::var("WVM_CHAOS_RUNS").map_or(400, |it| it.parse().unwrap());
    // Each takeover waits for seconds, so there are fewer runs with witnesses.
    let runs = if damage == Damage::Destruction { runs / 4 + 100 } else { runs };
    let Some((_hub, nets)) = network(HOSTS.len()) else { return };
    let (mut fleet, start) = (TestFleet::empty(), Instant::now());
    fleet.write("all/log", "");
    HOSTS.iter().for_each(|name| fleet.add(name, "fleet=test", "all = \"../all\"\n"));
    HOSTS.iter().enumerate().for_each(|(host, name)| fleet.readdress(name, &format!("{}:7400", address(host))));
    HOSTS.iter().zip(&nets).for_each(|(name, net)| fleet.start_under(name, &net.wrapper()));
    fleet.start_all();

    let load = |kind: Kind| Worklet::load(&fleet.write("worklet.toml", &kind.manifest(damage)), Own::Skip).unwrap();
    let worklets = Arc::new(Vec::from([Kind::Tour, Kind::Doomed, Kind::Locked, Kind::Fanned].map(load)));
    let (allowed, callers) = (Arc::new(Semaphore::new(0)), CALLERS_OF_A_HOST * HOSTS.len());
    let launchers = Vec::from_iter((0..callers).map(|caller| {
        let operator = Operator::open(&fleet.fleet.home()).unwrap();
        fleet.runtime.block_on(operator.only_via(&fleet.fleet.hosts[caller % HOSTS.len()].address)).unwrap();
        fleet.runtime.spawn(launch(
            operator,
            worklets.clone(),
            (caller..runs).step_by(callers).collect(),
            allowed.clone(),
        ))
    }));

    let (kills, mut random, log) = (runs.div_ceil(RUNS_FOR_EACH_KILL), StdRng::seed_from_u64(0), fleet.path("all/log"));
    let (mut paused, mut pauses, mut cuts, mut destroyed) = (None, 0, 0, 0);
    let heal = |fleet: &TestFleet, paused: Option<usize>| {
        paused.into_iter().for_each(|host| signal(fleet.fleet.hosts[host].pid, Signal::CONT));
        nets.iter().for_each(|net| net.shell("nft flush chain chaos input"));
    };
    for round in 0..kills {
        let mut any = || random.random_range(..HOSTS.len());
        let (victim, one, other) = (any(), any(), any());
        if round % SPELL == 0 {
            heal(&fleet, paused.take());
            match round / SPELL % 3 {
                1 => (paused, pauses) = (Some(one), (pauses + 1, signal(fleet.fleet.hosts[one].pid, Signal::STOP)).0),
                // It hears nothing from one host or, if that is itself, from any. They still hear it.
                2 => {
                    let from = if one == other {
                        format!("{}-{}", address(0), address(HOSTS.len() - 1))
                    } else {
                        address(other)
                    };
                    nets[one].shell(&format!("nft add rule chaos input ip saddr {from} drop"));
                    cuts += 1;
                }
                _ => {}
            }
        }
        // The kill comes while lines are being written, unless none can be.
        let (written, begun) = (|| log.metadata().unwrap().len(), Instant::now());
        let enough = written() + random.random_range(1..1000);
        allowed.add_permits(RUNS_FOR_EACH_KILL);
        while written() < enough && begun.elapsed() < Duration::from_secs(2) {
            std::thread::sleep(Duration::from_millis(1));
        }
        fleet.kill(HOSTS[victim]);
        if damage == Damage::Destruction && victim >= SPARED_HOSTS {
            fleet.erase_journal(HOSTS[victim]);
            destroyed += 1;
        }
        fleet.start_under(HOSTS[victim], &nets[victim].wrapper());
    }
    heal(&fleet, paused);

    await_none("launchers", || launchers.iter().filter(|it| !it.is_finished()).count());
    launchers.into_iter().for_each(|launcher| fleet.runtime.block_on(launcher).unwrap());
    let held = |name: &&str| fleet.count(name, "SELECT count(*) FROM custody").map_or(1, |it| it as usize);
    // A run could be missed by one pass over the hosts, while it moves.
    await_none("runs", || HOSTS.iter().cycle().take(3 * HOSTS.len()).map(held).sum());

    let admitted = match damage {
        Damage::Kills => nothing_admitted(runs),
        Damage::Destruction => await_reports(&fleet, runs),
    };

    let log = fleet.read("all/log");
    let verdicts = verdicts(&log, &admitted);
    println!(
        "{runs} runs, {} lines, {kills} kills, {destroyed} journals destroyed, {pauses} pauses, {cuts} cuts, {:.0?}",
        log.lines().count(),
        start.elapsed()
    );
    verdicts.iter().for_each(|(Ok(verdict) | Err(verdict), runs)| println!("{:>6}  {verdict}", runs.len()));
    for (verdict, run) in verdicts.iter().filter_map(|(verdict, runs)| Some((verdict.err()?, runs[0]))) {
        let lines = Vec::from_iter(log.lines().filter(|line| line.starts_with(&format!("{run} "))));
        println!("{verdict}: {lines:?}\n{}", fleet.wvm(&["status", &id(run).to_string()]).stdout);
    }
    assert!(verdicts.keys().all(Result::is_ok) && verdicts.contains_key(&Ok("done")));
    assert!(HOSTS.iter().all(|name| !fleet.log(name).contains("panicked")));
}
