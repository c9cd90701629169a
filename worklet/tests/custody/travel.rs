//! Handing a run over, and sending its report home (promises 1, 3 and 4).

use serde_json::json;
use wvm_types::Outcome;
use wvm_worklet::{Reason, custody::Input};

use crate::rig::*;

/// A run on `a` that is about to leave for `b`, which it tries for a minute.
fn leaving() -> Rig {
    let mut rig = Rig::launch(&[step("one", "b", json!({"reach": "1m"}))]);
    assert_eq!(rig.wake(), "connect b");
    rig
}

fn not_sent() -> Input {
    Input::NotSent("no route".into())
}

#[test]
fn the_sender_keeps_a_run_until_it_is_acknowledged() {
    let mut rig = leaving();
    assert_eq!(rig.give(Input::Connected), "send b");
    assert_eq!(rig.give(not_sent()), "sleep 50ms");
    assert_eq!(rig.wake_after("50ms"), "connect b");
    rig.give(Input::Connected);
    assert_eq!(rig.give(Input::Acknowledged), "release");
    assert_eq!(rig.custody.situation().custodian.as_str(), "b");
}

#[test]
fn a_host_that_surely_never_got_the_run_is_given_up_on() {
    let mut rig = leaving();
    rig.wake_after("1m");
    assert_eq!(rig.give(not_sent()), "release");
    assert_eq!(rig.story(), "failed: one unreachable");
}

#[test]
fn a_delivery_with_no_answer_stays_in_doubt_past_a_cancellation_and_the_expiry() {
    let mut rig = leaving();
    rig.give(Input::Connected);
    rig.give(Input::Unanswered("it hung up".into()));
    rig.cancel();
    assert_eq!(rig.wake_after("2d"), "connect b");
    assert_eq!(rig.give(not_sent()), "sleep 15s");
    assert_eq!(rig.story(), "in-doubt: ");
}

#[test]
fn a_crash_while_sending_leaves_doubt_and_a_crash_before_that_leaves_none() {
    let mut sending = leaving();
    sending.give(Input::Connected);
    let mut connecting = leaving();
    for rig in [&mut sending, &mut connecting] {
        rig.crash();
        rig.wake_after("1m");
        rig.give(not_sent());
    }
    assert_eq!(sending.story(), "in-doubt: ");
    assert_eq!(connecting.story(), "failed: one unreachable");
}

#[test]
fn a_refusal_ends_the_doubt() {
    let mut rig = leaving();
    rig.give(Input::Connected);
    rig.give(Input::Unanswered("it hung up".into()));
    rig.wake_after("1s");
    rig.give(Input::Connected);
    assert_eq!(rig.give(Input::Refused(Reason::Unauthorized.because("it is not granted"))), "release");
    assert_eq!(rig.story(), "failed: one denied");
}

#[test]
fn the_last_host_keeps_the_report_until_the_origin_has_it() {
    let mut rig = leaving();
    assert_eq!(rig.deliver_to("b"), "run exec.run:one");
    assert_eq!(rig.end(Outcome::Ok), "report a");
    assert_eq!(rig.give(not_sent()), "sleep 50ms");
    assert_eq!(rig.crash(), "report a");
    assert_eq!(rig.give(Input::Acknowledged), "release");
    assert_eq!(rig.story(), "succeeded: one ok");
}
