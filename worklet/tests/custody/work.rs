//! Attempts on one host: what a crash, a failure and a cancellation lead to (promise 2).

use serde_json::{Value, json};
use wvm_types::Outcome;

use crate::rig::*;

fn undoable(id: &str) -> Value {
    step(id, "a", json!({"undo": {"call": format!("exec.run:undo-{id}")}}))
}

#[test]
fn a_crash_before_any_change_runs_the_attempt_again() {
    let mut rig = Rig::launch(&[step("one", "a", json!({}))]);
    assert_eq!(rig.wake(), "run exec.run:one");
    assert_eq!(rig.crash(), "run exec.run:one");
    assert_eq!(rig.end(Outcome::Ok), "release");
    assert_eq!(rig.story(), "succeeded: one ok");
}

#[test]
fn a_crash_during_a_change_fails_the_step_and_does_not_repeat_it() {
    let mut rig = Rig::launch(&[step("one", "a", json!({}))]);
    rig.wake();
    rig.mark("exec.run:one");
    assert_eq!(rig.crash(), "release");
    assert_eq!(rig.story(), "failed: one interrupted");
}

#[test]
fn an_idempotent_step_is_repeated_after_a_crash_but_not_without_end() {
    let mut rig = Rig::launch(&[step("one", "a", json!({"jacket": {"idempotent": true}}))]);
    rig.wake();
    for _ in 0..wvm_types::limits::RESUMES {
        rig.mark("exec.run:one");
        assert_eq!(rig.crash(), "run exec.run:one");
    }
    rig.mark("exec.run:one");
    assert_eq!(rig.crash(), "release");
    assert_eq!(rig.story(), "failed: one interrupted");
}

#[test]
fn a_failure_undoes_the_earlier_steps_in_reverse_and_an_undo_outlives_a_crash() {
    let mut rig = Rig::launch(&[undoable("one"), undoable("two"), step("three", "a", json!({}))]);
    rig.wake();
    assert_eq!(rig.end(Outcome::Ok), "run exec.run:two");
    assert_eq!(rig.end(Outcome::Ok), "run exec.run:three");
    assert_eq!(rig.end(Outcome::Failed), "run exec.run:undo-two");
    rig.mark("exec.run:undo-two");
    assert_eq!(rig.crash(), "run exec.run:undo-two");
    assert_eq!(rig.end(Outcome::Ok), "run exec.run:undo-one");
    assert_eq!(rig.end(Outcome::Ok), "release");
    assert!(rig.story().starts_with("rolled-back: one ok, two ok, three failed"), "{}", rig.story());
}

#[test]
fn a_retry_waits_its_time_even_across_a_crash() {
    let retry = json!({"jacket": {"retry": {"attempts": 2, "backoff": "10s"}}});
    let mut rig = Rig::launch(&[step("one", "a", retry)]);
    rig.wake();
    assert_eq!(rig.end(Outcome::Failed), "wait 10s");
    assert_eq!(rig.wake_after("4s"), "wait 6s");
    assert_eq!(rig.crash(), "wait 6s");
    assert_eq!(rig.wake_after("6s"), "run exec.run:one");
    assert_eq!(rig.end(Outcome::Failed), "release");
}

#[test]
fn a_cancellation_ends_a_wait_and_does_not_stop_the_undo() {
    let mut rig = Rig::launch(&[undoable("one"), step("two", "a", json!({"jacket": {"delay": "1h"}}))]);
    rig.wake();
    assert_eq!(rig.end(Outcome::Ok), "wait 1h");
    rig.cancel();
    assert_eq!(rig.wake(), "run exec.run:undo-one");
    assert_eq!(rig.end(Outcome::Ok), "release");
    assert!(rig.story().starts_with("cancelled"), "{}", rig.story());
}

#[test]
fn a_run_that_expires_while_it_waits_starts_no_step() {
    let mut rig = Rig::launch(&[step("one", "a", json!({"jacket": {"wake": "never"}}))]);
    assert_eq!(rig.wake(), "wait 1d");
    assert_eq!(rig.wake_after("1d"), "release");
    assert!(rig.story().starts_with("expired"), "{}", rig.story());
}
