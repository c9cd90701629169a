//! Decides from the lines that the steps wrote whether each run kept the promises.

use std::collections::BTreeMap;

use wvm_worklet::{Report, Status};

use super::Kind;

/// What became of a run, or else which promise its lines break.
type Verdict = Result<&'static str, &'static str>;

/// What the report of a run with witnesses admits. A run without witnesses is allowed nothing.
#[derive(Default)]
pub struct Admitted {
    has_failed: bool,
    /// The steps and hosts whose change may remain, or may have been made late.
    remains: Vec<(String, String)>,
}

impl From<Report> for Admitted {
    fn from(report: Report) -> Self {
        Self {
            has_failed: report.status != Status::Succeeded,
            remains: report.remains_changed.into_iter().map(|it| (it.step, it.host.to_string())).collect(),
        }
    }
}

struct Line<'a> {
    /// In the file.
    place: usize,
    undoes: bool,
    step: usize,
    host: &'a str,
    may_remain: bool,
}

fn judge(kind: Kind, lines: &[Line<'_>], admitted: &Admitted) -> Verdict {
    let same = |one: &Line<'_>, other: &Line<'_>| (one.step, one.host) == (other.step, other.host);
    let (undone, done): (Vec<_>, Vec<_>) = lines.iter().partition(|line| line.undoes);
    let is_whole = |step| done.iter().filter(|line| line.step == step).count() == kind.width(step);
    let certain = Vec::from_iter(lines.iter().filter(|line| !line.may_remain));
    let undoing = Vec::from_iter(certain.iter().skip_while(|line| !line.undoes));
    let is_dealt_with = |one: &&Line<'_>| one.may_remain || undone.iter().any(|other| same(one, other));
    match () {
        _ if lines.is_empty() && !admitted.has_failed => Err("lost"),
        _ if done.iter().any(|one| done.iter().filter(|other| same(one, other)).count() > 1) => Err("repeated"),
        _ if undoing.iter().any(|line| !line.undoes) => Err("went on after an undo"),
        _ if !done.is_sorted_by_key(|line| line.step) || !done.iter().all(|line| (0..line.step).all(is_whole)) => {
            Err("skipped a step")
        }
        _ if undone.is_empty() && kind != Kind::Doomed && (0..3).all(is_whole) && !admitted.has_failed => Ok("done"),
        _ if !done.iter().all(is_dealt_with) => Err("left half done"),
        _ if !undoing.iter().rev().is_sorted_by_key(|line| line.step) => Err("undone out of order"),
        _ if !admitted.remains.is_empty() => Ok("undone, but for what its report says may remain"),
        _ if kind == Kind::Doomed => Ok("undone, as it fails"),
        _ => Ok("undone, as a kill interrupted it"),
    }
}

/// The runs under each verdict. `admitted` has an entry for each run.
pub fn verdicts(log: &str, admitted: &[Admitted]) -> BTreeMap<Verdict, Vec<usize>> {
    let mut stories = Vec::from_iter(admitted.iter().map(|_| Vec::new()));
    for (place, line) in log.lines().enumerate() {
        let [run, verb, step, host] = Vec::from_iter(line.split(' '))[..] else { panic!("a torn line: {line}") };
        let run: usize = run.parse().unwrap();
        let may_remain = admitted[run].remains.contains(&(format!("s{step}"), host.into()));
        stories[run].push(Line { place, undoes: verb == "undo", step: step.parse().unwrap(), host, may_remain });
    }
    let span = |run: usize| {
        let places = || stories[run].iter().filter(|line| !line.may_remain).map(|line| line.place);
        Some((places().min()?, places().max()?, run))
    };
    let mut locked = Vec::from_iter((0..stories.len()).filter(|run| Kind::of(*run) == Kind::Locked).filter_map(span));
    locked.sort();
    let intruders =
        locked.windows(2).filter(|pair| pair[1].0 < pair[0].1).map(|pair| (Err("shared the lock"), pair[1].2));
    let judged = stories.iter().enumerate().map(|(run, lines)| (judge(Kind::of(run), lines, &admitted[run]), run));

    let mut verdicts = BTreeMap::<_, Vec<_>>::new();
    for (verdict, run) in judged.chain(intruders) {
        verdicts.entry(verdict).or_default().push(run);
    }
    verdicts
}

pub fn nothing_admitted(runs: usize) -> Vec<Admitted> {
    (0..runs).map(|_| Admitted::default()).collect()
}

#[test]
fn the_judge_sees_each_broken_promise() {
    let log = |lines: &str| String::from_iter(lines.split_terminator(',').map(|line| format!("20 {line} h1\n")));
    for (lines, verdict) in [
        ("", "lost"),
        ("do 0,do 1,do 1,do 2", "repeated"),
        ("do 0,undo 0,do 1", "went on after an undo"),
        ("do 0,do 2", "skipped a step"),
        ("do 0,do 1", "left half done"),
        ("do 0,do 1,undo 0,undo 1", "undone out of order"),
    ] {
        assert!(verdicts(&log(lines), &nothing_admitted(21))[&Err(verdict)].contains(&20), "{lines}");
    }
    assert_eq!(verdicts("0 do 0 h1\n49 do 0 h1\n0 do 1 h1\n", &nothing_admitted(50))[&Err("shared the lock")], [49]);

    let mut admitted = nothing_admitted(21);
    admitted[20] = Admitted { has_failed: true, remains: vec![("s1".into(), "h1".into())] };
    assert_eq!(verdicts(&log("do 0,do 1"), &admitted)[&Err("left half done")], [20]);
    assert_eq!(
        verdicts(&log("do 0,undo 0,do 1"), &admitted)[&Ok("undone, but for what its report says may remain")],
        [20]
    );
}
