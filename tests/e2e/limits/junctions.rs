//! One attempt of a junction. `crate::junctions` has those that never stop.

use super::*;

/// Runs `swell`, and gives its entry of the trail.
fn attempt(trial: &Trial, needs: &str, with: &str) -> Tried {
    let step = format!("[[step]]\nid = 's'\nneeds = [{needs}]\njacket.timeout = '5m'\n{}", swell(with));
    trial.try_run(&step).map(|mut run| run["trail"][0].take())
}

#[test]
fn what_it_holds_and_gives() {
    let Some(trial) = Trial::of(&["a"], "").with_junctions() else { return };
    let sized = |what: &str, bytes: usize| attempt(&trial, "", &format!("what = '{what}', bytes = {bytes}"));
    trial.both("64 MiB", (60 * MIB, 1000 * MIB), |n| sized("memory", n));
    trial.both("1 MiB", (limits::OUTPUT_BYTES - 2, 4 * MIB), |n| sized("output", n));
    trial.both("1 MiB", (limits::STATE_BYTES - 20, 4 * MIB), |n| sized("state", n));
    trial.both("64 KiB", (limits::EVENT_BYTES - 500, 4 * MIB), |n| sized("emit", n));
    trial.both("kept 16", (limits::LOG_BYTES, 4 * MIB), |n| {
        all_of(n, sized("log", n)?["logs"][0].as_str().unwrap().len())
    });
    trial.both("kept 2", (limits::ERROR_BYTES, 4 * MIB), |n| all_of(n, sized("error", n).unwrap_err().len()));
    trial.both("100 events", (limits::EVENTS_EMITTED, 1 << 30), |n| {
        attempt(&trial, "", &format!("what = 'emit', times = {n}"))
    });
}

#[test]
fn its_calls() {
    let Some(trial) = Trial::of(&["a"], "").with_junctions() else { return };
    trial.both("2 MiB", (limits::CALL_BYTES - 20, 6 * MIB), |n| {
        attempt(&trial, "'files.write:data'", &format!("what = 'files.write:data/f', text = 'text', bytes = {n}"))
    });
    trial.both("kept 64.", (limits::CALLS_RECORDED, 2000), |n| {
        let entry = attempt(&trial, "'files.read:data'", &format!("what = 'files.stat:data/N', times = {n}"))?;
        all_of(n, count(&entry["calls"]))
    });
    trial.both("10000", (limits::CALLS, 1 << 30), |n| {
        attempt(&trial, "'host.facts'", &format!("what = 'host.facts', times = {n}"))
    });
}

/// Arguments with which `swell` puts this many tuples of 60 KiB.
fn tuples(capability: &str, count: usize) -> String {
    format!("what = '{capability}', key = 'key', text = 'value', bytes = {}, times = {count}", 60 * KIB)
}

#[test]
fn tuples_of_a_run() {
    let Some(trial) = Trial::of(&["a"], "[adapters.store.s]").with_junctions() else { return };
    trial.both("64 KiB", (limits::TUPLE_BYTES - 100, 1_000_000), |n| {
        trial.try_call("store.put:s", &format!("key = \"k\", value = \"{}\"", x(n)))
    });
    trial.both("256", (limits::KEY_BYTES, 1_000_000), |n| {
        trial.try_call("store.put:s", &format!("key = \"{}\", value = 1", x(n)))
    });
    trial.both("1 MiB", (17, 100), |n| attempt(&trial, "", &tuples("tuples.put", n)));
    trial.both("kept 8.", (8, 100), |n| {
        attempt(&trial, "'store.write:s'", &tuples("store.put:s", n))?;
        all_of(n, count(&trial.try_call("store.query:s", "prefix = 'n'")?["tuples"]))
    });
    attempt(&trial, "'store.write:s'", "what = 'store.put:s', key = 'key', text = 'value', times = 1100").unwrap();
    trial.both("kept 1000.", (limits::PAGE, 1 << 30), |n| {
        all_of(n, count(&trial.try_call("store.query:s", &format!("limit = {n}"))?["tuples"]))
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn tuples_of_a_resident_and_of_a_store() {
    let Some(trial) = Trial::of(&["a"], "[adapters.store.s]").with_junctions() else { return };
    trial.both("16 MiB", (270, 9000), |n| {
        trial.try_run(&format!("[[step]]\nid = 's'\njacket.drop_off = true\n{}", swell(&tuples("tuples.put", n))))
    });
    trial.both("256 MiB", (4300, 10_000), |n| attempt(&trial, "'store.write:s'", &tuples("store.put:s", n)));
}
