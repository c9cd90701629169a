//! All hosts' parts of an incident, and the incident that follows from them.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Name, RunId, Span, Time, limits};

use crate::{
    Block, Change, Entry, EntryKind, Heading, IncidentId, Kind, Mark, Need, Note, Part, Reason, Remains, RunNote,
    RunState, Subject, Trouble, needs::FAILURES, part::Dated,
};

/// An incident as people and programs see it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    pub id: IncidentId,
    pub kind: Kind,
    pub summary: String,
    /// The hosts that it concerns.
    pub hosts: Vec<Name>,
    pub opened: Time,
    pub closed: Option<Time>,
    pub needs_person: bool,
    /// Why it needs a person, the earliest reason first.
    pub needs: Vec<Need>,
    pub gauge: Option<Name>,
    pub rule: Option<Name>,
    /// The rule's key, as `wvm silence --key` takes it.
    pub key: Option<String>,
    /// The latest runs, in the order of their launch.
    pub runs: Vec<RunId>,
    /// From the start of the trouble, if its first sign says when that was, until it was opened.
    pub ms_to_notice: Option<i64>,
    /// From its opening until the trouble was over, if a repair succeeded.
    pub ms_to_repair: Option<i64>,
    /// Whether it was repaired and closed, and no person had a hand in that.
    pub repaired_alone: bool,
    pub timeline: Vec<Entry>,
    /// How many entries the timeline lacks.
    pub left_out: usize,
}

impl Incident {
    /// How it stands, in words that fit after "it is".
    pub fn state(&self) -> &'static str {
        match self.closed {
            _ if self.needs_person => "in need of a person",
            None if self.timeline.iter().any(|entry| entry.kind == EntryKind::Acknowledged) => "open, and acknowledged",
            None => "open",
            Some(_) if self.repaired_alone => "repaired",
            Some(_) => "closed",
        }
    }
}

/// The parts of one incident, by their authors. An author is one incarnation of a host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    id: IncidentId,
    /// There is at least one.
    parts: BTreeMap<String, Part>,
}

/// The latest word of any host on each thing.
pub(crate) struct Merged<'a> {
    pub heading: &'a Heading,
    pub trouble: Option<&'a Dated<Trouble>>,
    pub block: Option<&'a Dated<Option<Block>>>,
    /// In the order of their launch.
    pub runs: Vec<(RunId, Dated<RunNote>)>,
}

impl Record {
    pub fn new(id: IncidentId, author: &str, part: Part) -> Self {
        Self { id, parts: [(author.to_owned(), part)].into() }
    }

    /// The record that a note begins, before the note is applied. There is none if the note has no heading.
    pub fn begun_by(note: &Note, author: &str) -> Option<Self> {
        Some(Self::new(note.incident, author, Part::new(note.heading.clone()?)))
    }

    pub fn id(&self) -> IncidentId {
        self.id
    }

    pub fn part(&self, author: &str) -> Option<&Part> {
        self.parts.get(author)
    }

    pub fn heading(&self) -> &Heading {
        // Only the part that saw the trouble itself is sure of its subject.
        let first = self.parts.values().min_by_key(|part| (part.trouble.is_none(), part.heading.opened));
        &first.expect("a record has a part").heading
    }

    pub fn subject(&self) -> &Subject {
        &self.heading().subject
    }

    /// Keeps another host's part. Past the limit, the part that has been still for longest goes, but never the first.
    pub fn take_part(&mut self, author: &str, part: Part) {
        self.parts.insert(author.to_owned(), part);
        if self.parts.len() > limits::INCIDENT_HOSTS {
            let stillest = self.parts.iter().min_by_key(|(_, part)| (part.trouble.is_some(), part.written));
            let author = stillest.map(|(author, _)| author.clone());
            self.parts.remove(&author.unwrap_or_default());
        }
    }

    /// Applies a note to the part of `author`, which is an incarnation of `host`.
    pub fn apply(&mut self, note: Note, author: &str, host: &Name) {
        let merged = self.merged();
        // What a host says after it has heard another must count as later, whatever their clocks say.
        let latest = self.parts.values().map(|part| part.written).max().unwrap_or_default();
        let at = note.at.max(latest + Span::millis(1));
        let trouble = merged.trouble.map(|it| it.value);
        let block = merged.block.and_then(|it| it.value.clone().map(|block| (it.at, block)));
        let heading = merged.heading.clone();

        let part = self.parts.entry(author.to_owned()).or_insert_with(|| Part::new(heading));
        part.written = at;
        for change in note.changes {
            let at = match (&change, &block) {
                (Change::Trouble(new), _) if Some(*new) == trouble => continue,
                (Change::Block(None), None) => continue,
                // A block that goes on is the same need, and stays acknowledged.
                (Change::Block(Some(new)), Some((since, known)))
                    if new.reason == known.reason && known.until.is_none_or(|until| note.at < until) =>
                {
                    *since
                }
                _ => at,
            };
            part.apply(change, host, at);
        }
    }

    fn merged(&self) -> Merged<'_> {
        let parts = || self.parts.values();
        let mut runs = BTreeMap::<RunId, Dated<RunNote>>::new();
        for (id, note) in parts().flat_map(|part| &part.runs) {
            let known = runs.entry(*id).or_insert_with(|| note.clone());
            let will_retry = known.value.will_retry || note.value.will_retry;
            if (note.value.rank, note.at) > (known.value.rank, known.at) {
                *known = note.clone();
            }
            known.value.will_retry = will_retry;
        }
        // The host that knew the end of an old run may have dropped it, while another still has its start.
        let dropped_through = parts().map(|part| part.runs_dropped_through).max().unwrap_or_default();
        runs.retain(|_, note| note.value.state != RunState::Running || note.value.launched > dropped_through);
        let mut runs = Vec::from_iter(runs);
        runs.sort_by_key(|(_, note)| note.value.launched);
        let blocks = parts().filter_map(|part| part.block.as_ref());
        Merged {
            heading: self.heading(),
            trouble: parts().filter_map(|part| part.trouble.as_ref()).max_by_key(|it| it.at),
            block: blocks.max_by_key(|it| (it.at, it.value.as_ref().map(|block| block.until))),
            runs,
        }
    }

    /// The runs that no host has said the end of.
    pub fn unended_runs(&self) -> Vec<(RunId, RunNote)> {
        let runs = self.merged().runs.into_iter().map(|(id, note)| (id, note.value));
        runs.filter(|(_, note)| note.state.remains().is_none()).collect()
    }

    /// The host that wrote the timeline's last entry about a run.
    pub fn last_seen_on(&self, run: RunId) -> Option<&Name> {
        let entries = self.parts.values().flat_map(|part| &part.timeline).filter(|entry| entry.run == Some(run));
        entries.max_by_key(|entry| entry.at).map(|entry| &entry.host)
    }

    /// Whether this author's own word on a run is that it is in doubt.
    pub fn is_doubted_by(&self, run: RunId, author: &str) -> bool {
        self.part(author).and_then(|part| part.runs.get(&run)).is_some_and(|note| note.value.state == RunState::InDoubt)
    }

    /// Every host's marks, the earliest first.
    pub fn marks(&self) -> Vec<&Mark> {
        let mut marks = Vec::from_iter(self.parts.values().flat_map(|part| &part.marks));
        marks.sort_by_key(|mark| mark.at);
        marks.into_iter().map(|mark| &mark.value).collect()
    }

    /// Whether a host has said that the trouble is over. Trouble that has only lapsed may still be there.
    pub fn has_recovered(&self) -> bool {
        self.merged().trouble.is_some_and(|it| it.value == Trouble::Over)
    }

    /// Whether further signs of the subject's trouble belong to this incident, and not to a new one.
    pub fn is_current(&self, now: Time) -> bool {
        !self.has_recovered() && self.incident(now).closed.is_none()
    }

    /// The next time at which the incident may change although no host says anything.
    pub fn due(&self, now: Time) -> Option<Time> {
        let merged = self.merged();
        let block = merged.block.and_then(|it| it.value.as_ref()?.until);
        let needs = merged.needs(self.id, now).into_iter().map(|need| need.since);
        merged.trouble_ends().into_iter().chain(block).chain(needs).filter(|time| *time > now).min()
    }

    pub fn incident(&self, now: Time) -> Incident {
        let merged = self.merged();
        let Heading { subject, summary, opened, began, .. } = merged.heading;
        let is_acknowledged = |need: &Need| self.parts.values().any(|part| part.acknowledged.contains(&need.id));
        let mut needs = merged.needs(self.id, now);
        needs.retain(|need| !is_acknowledged(need) && (need.reason != Reason::Unrepaired || need.since <= now));
        let (mut timeline, left_out) = self.timeline();
        let closed = needs.is_empty().then(|| merged.closed(&timeline, now)).flatten();
        if let Some(Trouble::Lasting { lapses: Some(at) }) = merged.trouble.map(|it| it.value)
            && let Some(last) = timeline.last().filter(|_| at <= now)
        {
            let text = "there has been no word of the trouble for days, so it may or may not be over".into();
            timeline.push(Entry {
                at,
                host: last.host.clone(),
                kind: EntryKind::Closed,
                text,
                run: None,
                sample: None,
            });
        }

        let has = |kind: EntryKind| timeline.iter().any(|entry| entry.kind == kind);
        let repaired = merged.repaired().filter(|_| closed.is_some() && !has(EntryKind::Closed));
        let of_people = [EntryKind::Approval, EntryKind::Acknowledged, EntryKind::Blocked, EntryKind::Rerun];
        let has_needed_a_person = of_people.into_iter().any(has) || merged.has_given_up();
        Incident {
            id: self.id,
            kind: subject.kind(),
            summary: summary.clone(),
            hosts: merged.hosts(),
            opened: *opened,
            closed,
            needs_person: !needs.is_empty(),
            needs,
            gauge: subject.gauge().cloned(),
            rule: subject.rule().cloned(),
            key: if let Subject::Rule { key, .. } = subject { key.clone() } else { None },
            runs: merged.runs.iter().map(|(id, _)| *id).collect(),
            ms_to_notice: began.map(|began| opened.since(began).as_millis()),
            ms_to_repair: repaired.map(|time| time.since(*opened).as_millis()),
            repaired_alone: repaired.is_some() && !has_needed_a_person,
            timeline,
            left_out,
        }
    }

    /// The entries of all parts in the order of their times, and how many are left out.
    fn timeline(&self) -> (Vec<Entry>, usize) {
        let mut entries = Vec::from_iter(self.parts.values().flat_map(|part| &part.timeline).cloned());
        entries.sort_by_key(|entry| entry.at);
        entries.dedup_by(|later, earlier| later.says_the_same(earlier));
        let kept = limits::INCIDENT_ENTRIES / 4;
        let excess = entries.len().saturating_sub(2 * limits::INCIDENT_ENTRIES);
        let left_out = excess + self.parts.values().map(|part| part.left_out).sum::<usize>();
        if let Some(next) = entries.get(kept).filter(|_| left_out > 0) {
            let text = format!("{left_out} entries from about here on are left out");
            let gap = Entry { kind: EntryKind::Omitted, text, run: None, sample: None, ..next.clone() };
            entries.splice(kept..kept + excess, [gap]);
        }
        (entries, left_out)
    }
}

impl Merged<'_> {
    /// When the trouble ended, or will if there is no further word of it.
    fn trouble_ends(&self) -> Option<Time> {
        let Dated { at, value } = self.trouble?;
        match value {
            Trouble::Lasting { lapses } => *lapses,
            Trouble::Passing { until } => Some(*until),
            Trouble::Over => Some(*at),
        }
    }

    /// When the incident closed, if it has, given that it needs nobody.
    fn closed(&self, timeline: &[Entry], now: Time) -> Option<Time> {
        let is_over = self.trouble.is_none_or(|it| it.value == Trouble::Over)
            || self.trouble_ends().is_some_and(|ends| ends <= now);
        // The incident of a run is there for what the run needs, and the run itself may go on for ever.
        let is_at_work = self.heading.subject.kind() != Kind::Run
            && self
                .runs
                .iter()
                .map(|(_, note)| note.value.state)
                .any(|it| it.remains().is_none() && it != RunState::OutOfSight);
        let entries = timeline
            .iter()
            .filter(|it| !matches!(it.kind, EntryKind::Acted | EntryKind::Notified | EntryKind::Undelivered));
        let block_ended = self.block.and_then(|it| it.value.as_ref()?.until).filter(|until| *until <= now);
        let runs = self.runs.iter().map(|(_, note)| note.at);
        let times = entries.map(|entry| entry.at).chain(runs).chain(self.trouble_ends()).chain(block_ended);
        (is_over && !is_at_work).then(|| times.fold(self.heading.opened, Time::max))
    }

    /// Whether its repairs have failed in a way that needed a person, even if a later one succeeded.
    fn has_given_up(&self) -> bool {
        let failures = self.runs.iter().filter(|(_, note)| matches!(note.value.state, RunState::Failed(_)));
        failures.clone().count() >= FAILURES || failures.clone().any(|(_, note)| !note.value.will_retry)
    }

    /// When the trouble was over, if a repair had a part in that.
    fn repaired(&self) -> Option<Time> {
        let (_, success) = self.runs.iter().rfind(|(_, note)| matches!(note.value.state, RunState::Succeeded(_)))?;
        match self.trouble? {
            Dated { value: Trouble::Over, at } => (success.value.launched <= *at).then_some(*at),
            Dated { value: Trouble::Passing { .. }, .. } => Some(success.at),
            Dated { value: Trouble::Lasting { .. }, .. } => None,
        }
    }

    /// Those that its first sign names, or else those of its runs. A host where a run needs a person is always among them.
    fn hosts(&self) -> Vec<Name> {
        let needs_a_look =
            |note: &RunNote| note.state == RunState::InDoubt || note.state.remains() == Some(Remains::Unintended);
        let runs = self.runs.iter().map(|(_, note)| &note.value);
        let of_runs = runs.filter(|note| self.heading.hosts.is_empty() || needs_a_look(note)).flat_map(|it| &it.hosts);
        BTreeSet::from_iter(self.heading.hosts.iter().chain(of_runs)).into_iter().cloned().collect()
    }
}
