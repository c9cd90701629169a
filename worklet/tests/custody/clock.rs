//! When the wall clock is set, lengths of time go on as they were, and dates follow the clock.

use serde_json::{Value, json};
use wvm_types::Outcome;
use wvm_worklet::custody::Input;

use crate::rig::*;

fn with_jacket(jacket: Value) -> Rig {
    Rig::launch(&[step("one", "a", json!({"jacket": jacket}))])
}

#[test]
fn a_length_is_the_same_after_a_step_in_either_direction() {
    let waits = [json!({"delay": "1m"}), json!({"wake": "x", "wait": "1m"}), json!({"wake": "x", "too_slow": "1m"})];
    let pauses =
        [(json!({"every": "1m"}), Outcome::Ok), (json!({"retry": {"attempts": 2, "backoff": "1m"}}), Outcome::Failed)];
    for seconds in [-120, 120] {
        for (jacket, first) in waits.iter().map(|it| (it, None)).chain(pauses.iter().map(|(it, end)| (it, Some(*end))))
        {
            let mut rig = with_jacket(jacket.clone());
            rig.wake();
            if let Some(outcome) = first {
                rig.end(outcome);
            }
            assert_eq!(rig.wake_after("20s"), "wait 40s", "{jacket}");
            assert_eq!(rig.set_clock_by(seconds), "wait 40s", "{jacket}");
            assert_eq!(rig.crash(), "wait 40s", "{jacket}");
        }
    }
}

#[test]
fn a_date_and_cron_follow_the_clock() {
    for jacket in [json!({"at": "2030-03-17T18:10:00Z"}), json!({"cron": "10 * * * *"})] {
        let mut rig = with_jacket(jacket);
        assert_eq!(rig.wake(), "wait 10m");
        assert_eq!(rig.set_clock_by(-120), "wait 12m");
        assert_eq!(rig.set_clock_by(720), "run exec.run:one");
    }
}

#[test]
fn a_step_forwards_does_not_use_up_the_time_for_reaching_a_host() {
    let mut rig = Rig::launch(&[step("one", "b", json!({"reach": "1m"}))]);
    assert_eq!(rig.set_clock_by(120), "connect b");
    assert_eq!(rig.give(Input::NotSent("no route".into())), "sleep 50ms");
}

#[test]
fn a_later_step_still_sees_an_event_from_before_the_clock_was_set_back() {
    let waiting = step("two", "a", json!({"jacket": {"wake": "deployed"}}));
    let mut rig = Rig::launch(&[step("one", "a", json!({"jacket": {"delay": "1m"}})), waiting]);
    rig.wake_after("10s");
    rig.hosts.event = Some(rig.hosts.now);
    rig.set_clock_by(-3600);
    assert_eq!(rig.wake_after("50s"), "run exec.run:one");
    assert_eq!(rig.end(Outcome::Ok), "run exec.run:two");
}
