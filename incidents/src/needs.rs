//! When an incident needs a person: when the fleet will do no more about it by itself.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{RunId, Span, Time};

use crate::{IncidentId, Kind, Remains, RunNote, RunState, Trouble, incident::Merged, part::Dated};

/// A rule that goes on trying needs a person all the same once this many of its repairs in a row have failed.
pub(crate) const FAILURES: usize = 3;
/// How long trouble may outlast a repair that succeeded and will not be made again. An alert takes minutes to resolve.
const TIME_TO_RECOVER: Span = Span::minutes(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "NeedReason")]
pub enum Reason {
    Budget,
    Breaker,
    Refused,
    Failed,
    Unrepaired,
    Remains,
    Approval,
    InDoubt,
    Stopped,
    Undelivered,
    Storm,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Need {
    /// It is the same on every host.
    pub id: String,
    pub reason: Reason,
    pub since: Time,
    pub text: String,
    /// What the person should run.
    pub command: String,
    pub run: Option<RunId>,
}

fn of_run(id: RunId, Dated { at, value: note }: &Dated<RunNote>, reason: Reason, what: &str) -> Need {
    let command = match reason {
        Reason::Approval => format!("wvm approve {id}"),
        // No host could resolve it.
        _ if note.state == RunState::OutOfSight => "wvm hosts".into(),
        Reason::InDoubt => format!("wvm resolve {id} --fail"),
        Reason::Failed => format!("wvm rerun {id}"),
        _ => format!("wvm status {id}"),
    };
    let detail = if note.text.is_empty() { String::new() } else { format!(": {}", note.text) };
    Need {
        id: format!("{reason}/{id}/{}", note.rank),
        reason,
        since: *at,
        text: format!("run {id} of {} {what}{detail}", note.worklet),
        command,
        run: Some(id),
    }
}

impl Merged<'_> {
    /// All that needs a person or will, the earliest first. It includes what has been acknowledged.
    pub(crate) fn needs(&self, incident: IncidentId, now: Time) -> Vec<Need> {
        let mut needs = Vec::from_iter(self.blocked(incident, now));
        needs.extend(self.runs.iter().filter_map(|(id, note)| self.need_of_run(*id, note)));
        if let Some(need) = self.need_of_last_run()
            && needs.iter().all(|other| other.run != need.run)
        {
            needs.push(need);
        }
        needs.sort_by(|a, b| (a.since, &a.id).cmp(&(b.since, &b.id)));
        needs
    }

    fn blocked(&self, incident: IncidentId, now: Time) -> Option<Need> {
        let Dated { at, value } = self.block?;
        let block = value.as_ref().filter(|block| block.until.is_none_or(|until| now < until))?;
        Some(Need {
            id: format!("{}/{}", block.reason, at.as_millis()),
            reason: block.reason,
            since: *at,
            text: block.text.clone(),
            command: block.command.clone().unwrap_or_else(|| format!("wvm incidents show {incident}")),
            run: None,
        })
    }

    /// What a run needs, whatever runs follow it.
    fn need_of_run(&self, id: RunId, note: &Dated<RunNote>) -> Option<Need> {
        // A recovery shows that a change which has no undo did no harm. Trouble that only passes has none.
        let can_recover = self.trouble.is_some_and(|it| !matches!(it.value, Trouble::Passing { .. }));
        let (reason, what) = match note.value.state {
            RunState::AwaitsApproval => (Reason::Approval, "is waiting"),
            RunState::InDoubt => (Reason::InDoubt, "is in doubt"),
            RunState::OutOfSight => (Reason::InDoubt, "is out of sight"),
            state => match state.remains()? {
                Remains::Nothing => return None,
                Remains::WithoutUndo if can_recover => return None,
                Remains::WithoutUndo | Remains::Unintended => (Reason::Remains, "has left changes behind"),
            },
        };
        Some(of_run(id, note, reason, what))
    }

    /// What the latest repair to have ended needs, unless the trouble has ended since its launch.
    fn need_of_last_run(&self) -> Option<Need> {
        let ended = || self.runs.iter().rev().filter(|(_, note)| note.value.state.remains().is_some());
        // A run that is under way has mended nothing yet.
        let (last_id, last) = ended().next()?;
        if self.trouble.is_some_and(|it| it.value == Trouble::Over && it.at > last.value.launched) {
            return None;
        }
        let failures = Vec::from_iter(ended().take_while(|(_, note)| matches!(note.value.state, RunState::Failed(_))));
        let is_lasting = self.trouble.is_some_and(|it| matches!(it.value, Trouble::Lasting { .. }));
        match last.value.state {
            // The need stays the same one while further repairs fail.
            _ if let Some((id, note)) = failures.iter().rev().nth(FAILURES - 1) => {
                let need = of_run(*id, note, Reason::Failed, &format!("failed, as had the {} before it", FAILURES - 1));
                Some(Need { id: "failed/repeatedly".into(), ..need })
            }
            _ if last.value.will_retry => None,
            RunState::Failed(_) => Some(of_run(*last_id, last, Reason::Failed, "failed, and will not be tried again")),
            RunState::Succeeded(_)
                if is_lasting && self.runs.last()?.0 == *last_id && self.heading.subject.kind() == Kind::Rule =>
            {
                let what = "succeeded, but the trouble goes on and the rule will not fire again";
                Some(Need { since: last.at + TIME_TO_RECOVER, ..of_run(*last_id, last, Reason::Unrepaired, what) })
            }
            _ => None,
        }
    }
}
