//! One host's part of an incident. Only that host writes it, and its size is bounded.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wvm_types::{
    Name, RunId, Time, limits,
    text::{clip, printable},
};

use crate::{Block, Change, Entry, Heading, Mark, Remains, RunNote, Trouble};

/// A value, and when it was set. Of two hosts' values the later stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Dated<T> {
    pub at: Time,
    pub value: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub(crate) heading: Heading,
    pub(crate) written: Time,
    pub(crate) trouble: Option<Dated<Trouble>>,
    pub(crate) block: Option<Dated<Option<Block>>>,
    pub(crate) runs: BTreeMap<RunId, Dated<RunNote>>,
    /// The latest launch among the runs that have been dropped from `runs`.
    pub(crate) runs_dropped_through: Time,
    pub(crate) marks: Vec<Dated<Mark>>,
    pub(crate) acknowledged: Vec<String>,
    pub(crate) timeline: Vec<Entry>,
    /// How many entries have been dropped from the middle of the timeline.
    pub(crate) left_out: usize,
}

/// Text from events and errors goes to terminals and to other systems, so it is made one harmless line.
fn tidy(text: &str) -> String {
    clip(&printable(text), limits::INCIDENT_TEXT_BYTES)
}

impl Part {
    pub(crate) fn new(mut heading: Heading) -> Self {
        heading.summary = tidy(&heading.summary);
        heading.hosts.truncate(limits::INCIDENT_HOSTS);
        Self {
            written: heading.opened,
            heading,
            trouble: None,
            block: None,
            runs: BTreeMap::new(),
            runs_dropped_through: Time::default(),
            marks: Vec::new(),
            acknowledged: Vec::new(),
            timeline: Vec::new(),
            left_out: 0,
        }
    }

    pub fn written(&self) -> Time {
        self.written
    }

    pub(crate) fn apply(&mut self, change: Change, author: &Name, at: Time) {
        match change {
            Change::Entry { kind, text, run, sample } => {
                self.add_entry(Entry { at, host: author.clone(), kind, text: tidy(&text), run, sample });
            }
            Change::Trouble(value) => self.trouble = Some(Dated { at, value }),
            Change::Block(block) => {
                let value = block.map(|block| Block { text: tidy(&block.text), ..block });
                self.block = Some(Dated { at, value });
            }
            Change::Run(id, note) => self.note_run(id, note, at),
            Change::Mark(value) => {
                self.marks.retain(|known| !known.value.is_about_the_same(&value));
                self.marks.push(Dated { at, value });
                keep_latest(&mut self.marks, limits::INCIDENT_RUNS);
            }
            Change::Acknowledged(needs) => {
                self.acknowledged.extend(needs);
                keep_latest(&mut self.acknowledged, 4 * limits::INCIDENT_RUNS);
            }
        }
    }

    fn add_entry(&mut self, entry: Entry) {
        // A daemon that starts again says once more how things stand.
        if self.timeline.last().is_some_and(|last| last.says_the_same(&entry)) {
            return;
        }
        self.timeline.push(entry);
        if self.timeline.len() > limits::INCIDENT_ENTRIES {
            self.timeline.remove(limits::INCIDENT_ENTRIES / 4);
            self.left_out += 1;
        }
    }

    fn note_run(&mut self, id: RunId, mut note: RunNote, at: Time) {
        if let Some(known) = self.runs.get(&id) {
            if known.value.rank > note.rank {
                return;
            }
            note.will_retry |= known.value.will_retry;
        }
        note.text = tidy(&note.text);
        note.hosts.truncate(limits::INCIDENT_HOSTS / 8);
        self.runs.insert(id, Dated { at, value: note });

        // The oldest run that left nothing behind goes first, so that later runs cannot hide one that needs a person.
        let order = |note: &RunNote| (note.state.remains().is_some_and(|it| it != Remains::Nothing), note.launched);
        if self.runs.len() > limits::INCIDENT_RUNS
            && let Some(id) = self.runs.iter().min_by_key(|(_, it)| order(&it.value)).map(|(id, _)| *id)
            && let Some(dropped) = self.runs.remove(&id)
        {
            self.runs_dropped_through = self.runs_dropped_through.max(dropped.value.launched);
        }
    }
}

impl Entry {
    pub(crate) fn says_the_same(&self, other: &Self) -> bool {
        (self.kind, &self.text, self.run) == (other.kind, &other.text, other.run)
    }
}

impl Mark {
    pub(crate) fn is_about_the_same(&self, other: &Self) -> bool {
        (&self.rule, &self.event, self.is_recovery) == (&other.rule, &other.event, other.is_recovery)
    }
}

fn keep_latest<T>(items: &mut Vec<T>, count: usize) {
    items.drain(..items.len().saturating_sub(count));
}
