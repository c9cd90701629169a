//! The events of the source `lifecycle`. All but the end of a run follow from an incident, with the same id on every host.

use serde_json::{Value, json};
use wvm_types::{Event, Name, Time};

use crate::{EntryKind, Incident, IncidentId, Kind, Need, Reason};

pub const HOST_DOWN: &str = "wvm.host.down";
pub const HOST_UP: &str = "wvm.host.up";
pub const RUN_ENDED: &str = "wvm.run.ended";
pub const RUN_STALLED: &str = "wvm.run.stalled";
pub const APPROVAL_WANTED: &str = "wvm.approval.wanted";
pub const OPENED: &str = "wvm.incident.opened";
pub const NEEDS_PERSON: &str = "wvm.incident.needs-person";
/// The incident needs a person no more.
pub const SETTLED: &str = "wvm.incident.settled";
pub const CLOSED: &str = "wvm.incident.closed";

pub const TYPES: [&str; 9] =
    [HOST_DOWN, HOST_UP, RUN_ENDED, RUN_STALLED, APPROVAL_WANTED, OPENED, NEEDS_PERSON, SETTLED, CLOSED];

/// The attribute with the id of the incident that an event, or the run that it caused, belongs to.
pub const INCIDENT: &str = "wvmincident";
/// The attributes with the name of the state that an event begins, and of the one that it ends.
pub const BEGINS: &str = "wvmbegins";
pub const ENDS: &str = "wvmends";
/// Every lifecycle event has this `source`.
pub const SOURCE: &str = "/lifecycle";

/// Nobody but the daemon can raise an event whose type starts with `wvm.`.
pub fn is_lifecycle(kind: &str, source: &str) -> bool {
    source == SOURCE && kind.starts_with("wvm.")
}

pub fn attribute<'a>(event: &'a Event, name: &str) -> Option<&'a str> {
    event.attributes.get(name)?.as_str()
}

pub fn incident_of(event: &Event) -> Option<IncidentId> {
    attribute(event, INCIDENT)?.parse().ok()
}

/// Makes the events of one incident, on the host `me`.
pub struct Events<'a> {
    pub incident: &'a Incident,
    pub me: &'a Name,
}

impl Events<'_> {
    fn event(&self, kind: &str, name: &str, time: Time, need: Option<&Need>) -> Event {
        let Incident { id, summary, hosts, gauge, rule, key, .. } = self.incident;
        let command = need.map_or_else(|| format!("wvm incidents show {id}"), |need| need.command.clone());
        let text = match (kind, need) {
            (HOST_UP, _) => format!("{} is up again", hosts.first().unwrap_or(self.me)),
            (SETTLED, _) => match self.incident.timeline.iter().rfind(|entry| entry.kind != EntryKind::Notified) {
                Some(last) if last.kind == EntryKind::Acknowledged => {
                    format!("In hand, since {}. {summary}", last.text)
                }
                _ => format!("Needs nobody now: {summary}"),
            },
            (CLOSED, _) => format!("Closed: {summary}"),
            // The summary of a run's own incident would only say the same again.
            (_, Some(need)) if self.incident.kind == Kind::Run => format!("Needs a person: {}", need.text),
            (_, Some(need)) => format!("Needs a person: {summary}; {}", need.text),
            (_, None) => summary.clone(),
        };
        let data = json!({
            "incident": id, "kind": self.incident.kind, "summary": summary, "hosts": hosts, "host": hosts.first(),
            "gauge": gauge, "rule": rule, "key": key, "text": text, "command": command,
            "reason": need.map(|need| need.reason), "run": need.and_then(|need| need.run),
        });
        let subject = match (kind, need.and_then(|need| need.run)) {
            (HOST_DOWN | HOST_UP, _) => data["host"].clone(),
            (APPROVAL_WANTED | RUN_STALLED, Some(run)) => json!(run),
            _ => json!(id),
        };
        let mut event = Event::new(kind, SOURCE.into(), format!("{id}/{name}"), time, self.me.clone(), data);
        event.attributes.extend([(INCIDENT.into(), json!(id)), ("subject".into(), subject)]);
        event
    }

    fn with_state(&self, mut event: Event, attribute: &str, state: &str) -> Event {
        event.attributes.insert(attribute.into(), Value::from(format!("{}/{state}", self.incident.id)));
        event
    }

    pub fn opened(&self) -> Event {
        self.with_state(self.event(OPENED, "opened", self.incident.opened, None), BEGINS, "open")
    }

    pub fn closed(&self) -> Option<Event> {
        Some(self.with_state(self.event(CLOSED, "closed", self.incident.closed?, None), ENDS, "open"))
    }

    pub fn host_down(&self) -> Event {
        self.with_state(self.event(HOST_DOWN, "down", self.incident.opened, None), BEGINS, "down")
    }

    pub fn host_up(&self, time: Time) -> Event {
        self.with_state(self.event(HOST_UP, "up", time, None), ENDS, "down")
    }

    /// The event of the earliest need. Further needs at the same time would page for the same incident again.
    pub fn needs_person(&self) -> Option<Event> {
        let need = self.incident.needs.first()?;
        let event = self.event(NEEDS_PERSON, &format!("needs/{}", need.id), need.since, Some(need));
        Some(self.with_state(event, BEGINS, "needs-person"))
    }

    /// The end of the need whose event had this id, or `None` if that is the id of another kind of event.
    pub fn settled(&self, event_id: &str, time: Time) -> Option<Event> {
        let need = event_id.strip_prefix(&format!("{}/needs/", self.incident.id))?;
        Some(self.with_state(self.event(SETTLED, &format!("settled/{need}"), time, None), ENDS, "needs-person"))
    }

    /// One event for each run that waits for approval or is in doubt.
    pub fn of_waiting_runs(&self) -> impl Iterator<Item = Event> {
        self.incident.needs.iter().filter_map(|need| {
            let kind = match need.reason {
                Reason::Approval => APPROVAL_WANTED,
                Reason::InDoubt => RUN_STALLED,
                _ => return None,
            };
            Some(self.event(kind, &need.id, need.since, Some(need)))
        })
    }
}
