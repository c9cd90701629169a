//! Puts rules' decisions into their incidents. A decision that is made again for each event is noted once.

use std::{collections::BTreeMap, num::NonZero};

use lru::LruCache;
use wvm_gauges::{Act, Case, Decision, Hold, Host as _, Occasion, Progress};
use wvm_incidents::{
    Block, Change, EntryKind, Heading, IncidentId, Mark, Note, Reason, RunNote, RunState, Subject, Trouble,
};
use wvm_types::{Span, Time, limits, text::join};

use super::pending::Pending;
use crate::runs::notices_blocked;

const REMEMBERED: NonZero<usize> = NonZero::new(20_000).expect("it is not zero");
/// How often a decision that stays the same is held against its incident, which another host may have closed.
const CHECK_EVERY: Span = Span::seconds(20);
/// For how long single events keep their incident open, and for how long at most while they are being held.
const QUIET: Span = Span::minutes(1);
const LONGEST_QUIET: Span = Span::minutes(60);
/// Lasting trouble lapses after this long with no word of it, and its word is renewed once a day.
const LAPSES: Span = Span::days(7);
const RENEW: Span = Span::days(1);

/// What this host has last noted of each subject. It only saves notes, and the journal has all that it stands for.
pub(super) struct Recorded {
    subjects: LruCache<Subject, Noted>,
    /// For each rule, when its window began and how many incidents it has opened in it.
    openings: BTreeMap<String, (Time, usize)>,
}

impl Default for Recorded {
    fn default() -> Self {
        Self { subjects: LruCache::sparse(REMEMBERED), openings: BTreeMap::new() }
    }
}

#[derive(Clone, Default)]
struct Noted {
    incident: Option<IncidentId>,
    has_recovered: bool,
    /// Whether the incident of a whole rule says that some keys have none of their own.
    has_overflowed: bool,
    decision: Option<Decision>,
    check_at: Time,
    /// Until when the incident has been told that the trouble goes on.
    until: Time,
}

fn whole_rule(Case { gauge, rule, host, .. }: Case<'_>) -> Subject {
    Subject::Rule { gauge: gauge.clone(), rule: rule.id.clone(), host: host.cloned(), key: None }
}

fn rule_name(case: Case<'_>) -> String {
    format!("{}/{}", case.gauge, case.rule.id)
}

impl Pending {
    /// The incident that further signs of a subject's trouble belong to, if it has one.
    fn current_incident(&self, subject: &Subject) -> Option<IncidentId> {
        let noted = self.recorded.subjects.peek(subject);
        let known = noted.and_then(|noted| noted.incident);
        let has_recovered = noted.is_some_and(|noted| noted.has_recovered);
        // An incident that the journal lacks has yet to be recorded, or else has long been forgotten.
        let is_recent = noted.is_some_and(|noted| self.now() < noted.check_at + LONGEST_QUIET);
        if let Some(id) = known.filter(|_| !has_recovered)
            && self.read(|journal| journal.incident(id)).map_or(is_recent, |record| record.is_current(self.now()))
        {
            return Some(id);
        }
        let open = self.read(|journal| journal.open_incidents_of(subject)).into_iter();
        open.filter(|record| record.is_current(self.now())).map(|record| record.id()).find(|id| Some(*id) != known)
    }

    fn noted(&mut self, subject: &Subject) -> &mut Noted {
        self.recorded.subjects.get_or_insert_mut_ref(subject, Noted::default)
    }

    fn open_incident(&mut self, heading: Heading, first: Change) -> IncidentId {
        let id = IncidentId::of(&self.parts.env.new_id());
        *self.noted(&heading.subject) = Noted { incident: Some(id), check_at: self.now(), ..Noted::default() };
        self.notes.push(Note::opening(id, heading, [first, Change::Trouble(Trouble::Passing { until: self.now() })]));
        id
    }

    /// The incident of the rule as a whole, for its breaker and for the keys that there are too many of.
    fn incident_of_rule(&mut self, case: Case<'_>) -> IncidentId {
        let subject = whole_rule(case);
        if let Some(id) = self.current_incident(&subject) {
            self.noted(&subject).incident = Some(id);
            return id;
        }
        let summary = format!("Rule {} has met more trouble than it may deal with", rule_name(case));
        let of_key = case.heading(self);
        let first = Change::tripped(&of_key.summary, case.data());
        self.open_incident(Heading::new(subject, summary, of_key.hosts, self.now()), first)
    }

    /// The incident of a key, which is opened if need be. There is none if the rule has opened too many lately.
    fn incident_of_key(&mut self, case: Case<'_>, subject: &Subject) -> Option<IncidentId> {
        if let Some(id) = self.current_incident(subject) {
            let noted = self.noted(subject);
            if noted.incident != Some(id) {
                *noted = Noted { incident: Some(id), ..Noted::default() };
            }
            return Some(id);
        }
        let now = self.now();
        self.recorded.openings.retain(|_, (began, _)| now < *began + limits::STORM_WINDOW);
        let (_, count) = self.recorded.openings.entry(rule_name(case)).or_insert((now, 0));
        if *count >= limits::RULE_INCIDENTS {
            return None;
        }
        *count += 1;
        Some(self.open_incident(case.heading(self), Change::tripped(&case.condition(), case.data())))
    }

    pub(super) fn incident_of(&mut self, case: Case<'_>, occasion: Occasion) -> Option<IncidentId> {
        let subject = case.subject();
        match occasion {
            _ if case.signal.is_lifecycle() => case.signal.incident(),
            Occasion::Recovered => self.recorded.subjects.peek(&subject)?.incident,
            _ => Some(self.incident_of_key(case, &subject).unwrap_or_else(|| self.incident_of_rule(case))),
        }
    }

    pub(super) fn record_decision(&mut self, case: Case<'_>, decision: Decision) {
        let (subject, now) = (case.subject(), self.now());
        let noted = self.noted(&subject);
        let is_repeat = decision == Decision::Ongoing || noted.decision.as_ref() == Some(&decision);
        let is_checked = now < noted.check_at && noted.check_at <= now + CHECK_EVERY;
        match &decision {
            _ if case.signal.is_lifecycle() => self.record_for_lifecycle(case, &decision, is_repeat),
            _ if is_repeat && is_checked => return,
            Decision::Recovered => self.record_recovery(&subject),
            Decision::Acted(act) if act.occasion == Occasion::Recovered => {
                let note =
                    self.incident_of(case, act.occasion).map(|id| Note::new(id, now, self.changes_of(case, act)));
                self.notes.extend(note);
            }
            _ => self.record_trouble(case, &subject, &decision),
        }
        let noted = self.noted(&subject);
        noted.check_at = now + CHECK_EVERY;
        if decision != Decision::Ongoing {
            noted.decision = Some(decision);
        }
    }

    fn record_recovery(&mut self, subject: &Subject) {
        // Two hosts that could not reach each other may each have opened one.
        let open = self.read(|journal| journal.open_incidents_of(subject)).into_iter().filter(|it| !it.has_recovered());
        let mut incidents = Vec::from_iter(open.map(|record| record.id()));
        incidents.extend(self.current_incident(subject).filter(|id| !incidents.contains(id)));
        for id in &incidents {
            self.notes.push(Note::ending(*id, self.now(), EntryKind::Recovered, "the rule is no longer tripped"));
        }
        *self.noted(subject) = Noted { incident: incidents.pop(), has_recovered: true, ..Noted::default() };
    }

    fn record_trouble(&mut self, case: Case<'_>, subject: &Subject, decision: &Decision) {
        let now = self.now();
        let own = self.incident_of_key(case, subject);
        let changes = match decision {
            _ if self.noted(subject).decision.as_ref() == Some(decision) => Vec::new(),
            Decision::Acted(act) => self.changes_of(case, act),
            // The rule as a whole needs a person for its breaker, or each key would page someone.
            Decision::Held(hold @ Hold::Breaker(_)) => vec![Change::entry(EntryKind::Held, &self.explain(case, hold))],
            Decision::Held(hold) => self.changes_of_hold(case, hold, case.is_lasting()),
            Decision::Ongoing | Decision::Recovered => Vec::new(),
        };
        let held_until = match decision {
            Decision::Held(hold) => self.end_of(case, hold),
            _ => None,
        };
        let (trouble, until, slack) = match decision {
            _ if case.is_lasting() && own.is_some() => {
                (Trouble::Lasting { lapses: Some(now + LAPSES) }, now + LAPSES, RENEW)
            }
            // A run keeps its incident open for as long as it takes.
            Decision::Acted(Act { run: Some(_), .. }) | Decision::Held(Hold::Run(_)) => {
                (Trouble::Passing { until: now }, now, Span::ZERO)
            }
            _ => {
                let until = held_until.unwrap_or(now + QUIET).min(now + LONGEST_QUIET);
                (Trouble::Passing { until }, until, Span::of(until.since(now).duration() / 2))
            }
        };

        if let Some(id) = own {
            let noted = self.noted(subject);
            if noted.until + slack < until || !changes.is_empty() {
                noted.until = until;
                self.notes.push(Note::new(id, now, [Change::Trouble(trouble)].into_iter().chain(changes)));
            }
        } else {
            self.record_overflow(case, decision, changes);
        }
        if let Decision::Held(hold @ Hold::Breaker(_)) = decision {
            self.record_for_whole_rule(case, decision, self.changes_of_hold(case, hold, false));
        }
    }

    /// Of the keys that have no incident of their own, only the runs and what needs a person are recorded.
    fn record_overflow(&mut self, case: Case<'_>, decision: &Decision, changes: Vec<Change>) {
        match decision {
            Decision::Acted(Act { run: Some(_), .. }) => {
                let changes = changes.into_iter().filter(|change| !matches!(change, Change::Block(_)));
                self.record_for_whole_rule(case, decision, changes.collect());
            }
            Decision::Held(hold @ (Hold::Budget(_) | Hold::Refused(_))) => {
                self.record_for_whole_rule(case, decision, self.changes_of_hold(case, hold, false));
            }
            Decision::Held(Hold::Breaker(_)) => {}
            _ => self.record_for_whole_rule(case, &Decision::Ongoing, Vec::new()),
        }
    }

    fn record_for_whole_rule(&mut self, case: Case<'_>, decision: &Decision, mut changes: Vec<Change>) {
        let (subject, now) = (whole_rule(case), self.now());
        let is_full = self.recorded.openings.get(&rule_name(case)).is_some_and(|(_, it)| *it >= limits::RULE_INCIDENTS);
        let noted = self.noted(&subject);
        let is_repeat = *decision == Decision::Ongoing || noted.decision.as_ref() == Some(decision);
        let says_overflow = is_full && !noted.has_overflowed;
        if is_repeat && now < noted.check_at && !says_overflow {
            return;
        }
        let id = self.incident_of_rule(case);
        let noted = self.noted(&subject);
        if is_full && !std::mem::replace(&mut noted.has_overflowed, true) {
            let (count, window) = (limits::RULE_INCIDENTS, limits::STORM_WINDOW);
            let text = format!(
                "over {count} keys have tripped within {window}, and further ones get no incident of their own"
            );
            changes.push(Change::entry(EntryKind::Omitted, &text));
        }
        noted.decision = Some(decision.clone());
        noted.check_at = now + CHECK_EVERY;
        changes.push(Change::Trouble(Trouble::Passing { until: now + QUIET }));
        self.notes.push(Note::new(id, now, changes));
    }

    /// A rule on `lifecycle` opens no incident that is announced, or it could go on answering itself.
    fn record_for_lifecycle(&mut self, case: Case<'_>, decision: &Decision, is_repeat: bool) {
        let now = self.now();
        let changes = match decision {
            Decision::Acted(act) => {
                let mut changes = self.changes_of(case, act);
                // The rule's own limits are no reason that the incident had for needing a person.
                changes.retain(|change| !matches!(change, Change::Block(_)));
                changes.extend((act.occasion != Occasion::Exhausted).then(|| {
                    Change::Mark(Mark {
                        rule: rule_name(case),
                        event: case.signal.id().into(),
                        begins: case.signal.begins().map(str::to_owned),
                        is_recovery: act.occasion == Occasion::Recovered,
                        notice: act.notice,
                    })
                }));
                changes
            }
            Decision::Held(hold) if !is_repeat => {
                let text = format!("rule {} did not act: {}", rule_name(case), self.explain(case, hold));
                if let Some(block) = self.block_of(case, hold, false) {
                    let subject = Subject::Notices { gauge: case.gauge.clone(), rule: case.rule.id.clone() };
                    self.notes.push(notices_blocked(subject, block, &self.parts.name, now));
                }
                vec![Change::entry(EntryKind::Acted, &text)]
            }
            _ => return,
        };
        self.notes.extend(case.signal.incident().map(|id| Note::new(id, now, changes)));
    }

    pub(super) fn progress_of(&self, case: Case<'_>, is_recovery: bool) -> Progress {
        let Some(record) = case.signal.incident().and_then(|id| self.read(|journal| journal.incident(id))) else {
            return Progress::Nothing;
        };
        let rule = rule_name(case);
        let mut marks = record.marks();
        marks.retain(|mark| mark.rule == rule);
        let is_of_event = |mark: &&Mark| mark.event == case.signal.id() && mark.is_recovery == is_recovery;
        let Some(last) = marks.iter().rposition(is_of_event) else { return Progress::Nothing };
        let ended = case.signal.ends().filter(|_| is_recovery);
        if ended.is_some_and(|state| marks[last..].iter().any(|mark| mark.has_begun(state))) {
            return Progress::Overtaken;
        }
        let is_sent = marks.iter().any(|mark| is_of_event(mark) && mark.notice.is_none());
        marks[last].notice.filter(|_| !is_sent).map_or(Progress::Done, Progress::Unsent)
    }

    fn changes_of(&self, case: Case<'_>, act: &Act) -> Vec<Change> {
        let prefix = match act.occasion {
            _ if case.rule.is_shadow => "in shadow, it would have ".to_owned(),
            _ if case.signal.is_lifecycle() => format!("rule {} ", rule_name(case)),
            Occasion::Fired => String::new(),
            Occasion::Recovered => "for the recovery, ".to_owned(),
            Occasion::Exhausted => "being out of budget, ".to_owned(),
        };
        let mut changes = Vec::from_iter((act.occasion == Occasion::Fired).then_some(Change::Block(None)));
        if let Some((run, worklet)) = act.run.and_then(|run| Some((run, self.worklet_of(run)?))) {
            let text = format!("{prefix}dispatched {worklet} as run {run}");
            changes.push(Change::entry_of_run(EntryKind::Dispatched, &text, run));
            let note = RunNote {
                // Any word from the run's custodian is later.
                rank: -1,
                launched: self.now(),
                worklet: worklet.clone(),
                state: RunState::Running,
                text: String::new(),
                hosts: Vec::new(),
                will_retry: act.will_retry,
            };
            changes.push(Change::Run(run, note));
        }
        if !act.others.is_empty() {
            changes.push(Change::entry(EntryKind::Acted, &format!("{prefix}{}", join(&act.others, ", and "))));
        }
        changes
    }

    fn changes_of_hold(&self, case: Case<'_>, hold: &Hold, is_lasting: bool) -> Vec<Change> {
        let block = self.block_of(case, hold, is_lasting);
        let kind = if block.is_some() { EntryKind::Blocked } else { EntryKind::Held };
        [Change::entry(kind, &self.explain(case, hold))]
            .into_iter()
            .chain(block.map(|it| Change::Block(Some(it))))
            .collect()
    }

    /// The block of lasting trouble ends when the rule fires or recovers. Any other ends with the hold.
    fn block_of(&self, case: Case<'_>, hold: &Hold, is_lasting: bool) -> Option<Block> {
        let reason = match hold {
            _ if case.rule.is_shadow => return None,
            Hold::Budget(_) => Reason::Budget,
            Hold::Breaker(_) => Reason::Breaker,
            Hold::Refused(_) => Reason::Refused,
            _ => return None,
        };
        let until = (!is_lasting).then(|| self.end_of(case, hold).unwrap_or(self.now() + LAPSES));
        Some(Block { reason, text: self.explain(case, hold), command: None, until })
    }

    fn end_of(&self, case: Case<'_>, hold: &Hold) -> Option<Time> {
        match hold {
            Hold::For(time) | Hold::Cooldown(time) | Hold::Budget(time) | Hold::Breaker(time) => Some(*time),
            Hold::Silence => self.silence(case.gauge, &case.rule.id, case.key)?.until,
            Hold::Run(_) | Hold::Refused(_) | Hold::Fired => None,
        }
    }

    fn explain(&self, case: Case<'_>, hold: &Hold) -> String {
        let rule = case.rule;
        match hold {
            Hold::For(_) => format!("held by `for`, until the trouble has lasted {}", rule.hold),
            Hold::Cooldown(until) => format!("held by its cooldown of {} until {until}", join(rule.cooldown, "")),
            Hold::Run(run) => format!("held until run {run} has ended"),
            Hold::Budget(until) => format!("the budget of {} is spent until {until}", rule.budget),
            Hold::Breaker(until) => format!("the rule's breaker of {} is spent until {until}", rule.breaker),
            Hold::Refused(why) => format!("the rule could not act: {why}"),
            Hold::Fired => {
                "the trouble is still there, and with no `cooldown` the rule does not fire for it again".into()
            }
            Hold::Silence => {
                let silence = self.silence(case.gauge, &rule.id, case.key);
                let author = silence.as_ref().and_then(|it| self.parts.deployments.signer_of(&it.name().ok()?));
                let reason = silence.as_ref().and_then(|it| it.reason.as_deref()).unwrap_or("no reason was given");
                let until = join(silence.as_ref().and_then(|it| it.until), "");
                format!("held by a silence of {} until {until}: {reason}", join(author.as_ref().map(|it| &it.name), ""))
            }
        }
    }
}
