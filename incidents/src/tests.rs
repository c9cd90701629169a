use serde_json::json;
use wvm_types::{Digest, Name, RunId, Span, Time, limits, to_json};

use crate::*;

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn run(number: u8) -> RunId {
    Digest::of(&[number]).into()
}

/// An incident of a rule on the host `a`, and a clock that goes on by a second with each note.
struct Story {
    record: Record,
    now: Time,
}

impl Story {
    fn new(trouble: Trouble) -> Self {
        let now = Time::from_millis(1_000_000);
        let subject = Subject::Rule { gauge: name("g"), rule: name("r"), host: None, key: Some("k".into()) };
        let heading = Heading::new(subject, "it broke".into(), vec![name("a")], now);
        let note = Note::opening(IncidentId::of(&1), heading, []);
        let mut story = Self { record: Record::begun_by(&note, "a").unwrap(), now };
        story.say("a", [Change::Trouble(trouble), Change::tripped("it broke", &json!({"ok": false}))]);
        story
    }

    fn lasting() -> Self {
        Self::new(Trouble::Lasting { lapses: None })
    }

    fn say(&mut self, host: &str, changes: impl IntoIterator<Item = Change>) {
        self.now = self.now + Span::seconds(1);
        self.record.apply(Note::new(self.record.id(), self.now, changes), host, &name(host));
    }

    fn note_run(&mut self, host: &str, number: u8, rank: i64, state: RunState, will_retry: bool) {
        let launched = Time::from_millis(1_000_000 + i64::from(number));
        let note = RunNote { rank, launched, worklet: name("w"), state, text: "why".into(), hosts: vec![], will_retry };
        self.say(host, [Change::Run(run(number), note)]);
    }

    /// `a` dispatches a run, which ends on `b`.
    fn repair(&mut self, number: u8, will_retry: bool, state: RunState) {
        self.note_run("a", number, -1, RunState::Running, will_retry);
        self.note_run("b", number, 100, state, false);
    }

    fn incident(&self) -> Incident {
        self.record.incident(self.now)
    }

    fn reasons(&self) -> Vec<Reason> {
        self.incident().needs.iter().map(|need| need.reason).collect()
    }

    fn acknowledge(&mut self) {
        self.say("c", [Change::Acknowledged(self.incident().needs.into_iter().map(|need| need.id).collect())]);
    }
}

#[test]
fn a_repair_that_will_be_tried_again_needs_nobody_until_it_has_failed_three_times() {
    let mut story = Story::lasting();
    for number in 1..=2 {
        story.repair(number, true, RunState::Failed(Remains::WithoutUndo));
        assert_eq!(story.reasons(), []);
    }
    story.repair(3, true, RunState::Failed(Remains::WithoutUndo));
    assert_eq!(story.reasons(), [Reason::Failed]);
    story.acknowledge();
    story.repair(4, true, RunState::Failed(Remains::WithoutUndo));
    assert_eq!((story.reasons(), story.incident().closed), (vec![], None));
}

#[test]
fn a_failure_needs_a_person_until_a_later_repair_has_succeeded() {
    let mut story = Story::new(Trouble::Passing { until: Time::default() });
    story.repair(1, false, RunState::Failed(Remains::Nothing));
    story.note_run("a", 2, -1, RunState::Running, false);
    assert_eq!(story.reasons(), [Reason::Failed]);
    story.note_run("b", 2, 100, RunState::Succeeded(Remains::Nothing), false);
    assert!(story.incident().closed.is_some() && !story.incident().repaired_alone);
}

#[test]
fn a_recovery_ends_the_need_of_a_failure_but_not_that_of_changes_which_remain() {
    for (remains, after) in [(Remains::WithoutUndo, vec![]), (Remains::Unintended, vec![Reason::Remains])] {
        let mut story = Story::lasting();
        story.repair(1, false, RunState::Failed(remains));
        assert_eq!(story.reasons().len(), 1);
        story.say("a", [Change::Trouble(Trouble::Over)]);
        assert_eq!((story.incident().closed.is_some(), story.reasons()), (after.is_empty(), after));
        assert!(!story.record.is_current(story.now) && !story.incident().repaired_alone);
    }
}

#[test]
fn changes_that_remain_outlast_any_number_of_later_runs_until_they_are_acknowledged() {
    let mut story = Story::new(Trouble::Passing { until: Time::default() });
    story.repair(0, false, RunState::Failed(Remains::WithoutUndo));
    for number in 1..200 {
        story.repair(number, false, RunState::Succeeded(Remains::Nothing));
    }
    assert_eq!(story.incident().needs[0].command, format!("wvm status {}", run(0)));
    story.acknowledge();
    assert!(story.incident().closed.is_some());
}

#[test]
fn trouble_that_outlasts_its_only_repair_needs_a_person_after_a_while() {
    let mut story = Story::lasting();
    story.repair(1, false, RunState::Succeeded(Remains::Nothing));
    assert_eq!(story.reasons(), []);
    story.now = story.record.due(story.now).unwrap();
    assert_eq!(story.reasons(), [Reason::Unrepaired]);
    story.say("a", [Change::Trouble(Trouble::Over)]);
    let incident = story.incident();
    assert_eq!((incident.closed, incident.ms_to_repair), (Some(story.now), Some(904_000)));
}

#[test]
fn late_word_of_a_run_does_not_undo_later_word_and_a_slow_clock_can_still_close() {
    let mut story = Story::lasting();
    story.repair(1, true, RunState::Succeeded(Remains::Nothing));
    story.note_run("c", 1, 7, RunState::InDoubt, false);
    story.now = story.now - Span::minutes(4);
    story.say("c", [Change::Trouble(Trouble::Over)]);
    assert!(story.incident().repaired_alone);
}

#[test]
fn a_block_that_is_renewed_stays_acknowledged_and_ends_by_itself() {
    let mut story = Story::new(Trouble::Passing { until: Time::default() });
    let block =
        |until| Change::Block(Some(Block { reason: Reason::Budget, text: "spent".into(), command: None, until }));
    story.say("a", [block(Some(story.now + Span::minutes(1)))]);
    story.say("b", [block(Some(story.now + Span::minutes(2)))]);
    story.now = story.now + Span::seconds(90);
    assert_eq!(story.reasons(), [Reason::Budget]);
    assert!(story.record.incident(story.record.due(story.now).unwrap()).closed.is_some());
    story.acknowledge();
    story.say("a", [block(Some(story.now + Span::minutes(9)))]);
    assert_eq!(story.reasons(), []);
}

#[test]
fn a_timeline_is_bounded_keeps_its_ends_and_says_what_it_left_out() {
    let mut story = Story::lasting();
    for number in 0..=255 {
        let text = format!("{number} {}", "\"\u{1b}".repeat(2000));
        story.say("a", [Change::entry(EntryKind::Held, &text), Change::entry_of_run(EntryKind::Failed, &text, run(1))]);
        story.note_run("a", number, 1, RunState::Failed(Remains::Unintended), false);
    }
    let Incident { timeline, left_out, .. } = story.incident();
    assert_eq!(timeline.len() - 1 + left_out, 513);
    assert!(timeline[0].sample.is_some() && timeline.last().unwrap().text.starts_with("255 "));
    assert!(timeline.iter().any(|it| it.kind == EntryKind::Omitted && it.text.starts_with(&left_out.to_string())));
    assert!(timeline.iter().all(|it| !it.text.contains('\u{1b}')));
    assert!(to_json(story.record.part("a").unwrap()).len() < limits::HOST_RECORD_BYTES * 3 / 4);
}
