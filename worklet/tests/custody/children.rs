//! A parent's decisions about its children.

use serde_json::json;
use wvm_types::{Outcome, Span};
use wvm_worklet::{custody::Custody, topics::TopicRecord};

use crate::rig::*;

/// Runs the child that has just been forked to its success, and gives the report that its parent waits for.
fn finish_child(rig: &mut Rig) -> TopicRecord {
    let child = Custody::take(rig.forked.remove(0), &rig.hosts);
    let parent = std::mem::replace(&mut rig.custody, child);
    assert_eq!(rig.wake(), "run exec.run:inner");
    rig.end(Outcome::Ok);
    let child = std::mem::replace(&mut rig.custody, parent);
    child.run().result_for_parent().unwrap().1
}

#[test]
fn a_child_is_sent_to_undo_once_although_its_report_comes_again_after_its_last_moment() {
    let inner = step("inner", "a", json!({"undo": {"call": "exec.run:undo-inner"}}));
    let mut rig = Rig::launch_manifest(json!({
        "name": "w",
        "step": [{"id": "one", "on": "a", "worklet": "child"}, step("two", "a", json!({}))],
        "bundled": {"child": {"name": "child", "step": [inner]}},
    }));
    assert_eq!(rig.wake(), "fork");
    let report = finish_child(&mut rig);
    rig.hosts.records.push(report.clone());
    assert_eq!(rig.wake(), "run exec.run:two");
    assert_eq!(rig.end(Outcome::Failed), "fork");

    let now = report.keep_until + Span::minutes(1);
    rig.hosts.now = now;
    rig.hosts.records.retain(|record| record.keep_until > now);
    rig.hosts.records.push(report);
    let next = rig.wake();
    assert!(next.starts_with("wait"), "{next}");
}
