//! The latest events that arose on this host.

use std::collections::BTreeSet;

use anyhow::Result;
use rusqlite::{Connection, params};
use serde_json::Value;
use wvm_types::{Digest, Event, Time, limits};
use wvm_worklet::{Which, topics};

use super::from_json;
use crate::{Reader, batch::Transaction};

/// Two events with the same identity are duplicates.
pub fn event_identity(event: &Event) -> String {
    Digest::of_parts(&[event.source.as_bytes(), event.id.as_bytes()]).to_string()
}

/// Forgets a few of the oldest events, but none of the latest, and says how many went.
pub fn forget_oldest(db: &Connection) -> Result<usize> {
    let sql = "DELETE FROM events WHERE position < (SELECT min(position) FROM events) + 32
               AND position < (SELECT max(position) FROM events) - 32";
    Ok(db.prepare_cached(sql)?.execute([])?)
}

impl Reader<'_> {
    pub fn has_event(self, identity: &str) -> Result<bool> {
        Ok(self.db.prepare_cached("SELECT 1 FROM events WHERE identity = ?")?.exists([identity])?)
    }

    /// The latest events first, up to `count` of them and the size of a page.
    pub fn latest_events(self, kind: Option<&str>, count: usize) -> Result<Vec<Event>> {
        let sql = "SELECT json FROM intact_events WHERE ?1 IS NULL OR type = ?1 ORDER BY position DESC LIMIT ?2";
        let mut select = self.db.prepare_cached(sql)?;
        let mut rows = select.query(params![kind, count as i64])?;
        let mut events = Vec::new();
        let mut bytes = 0;
        while bytes < limits::PAGE_BYTES
            && let Some(row) = rows.next()?
        {
            bytes += row.get_ref(0)?.as_bytes()?.len();
            events.push(from_json(row, 0)?);
        }
        Ok(events)
    }

    /// One of the events of a type that have arrived since a time, with its position.
    pub fn event(self, kind: &str, since: Time, which: Which) -> Result<Option<(i64, Value)>> {
        let (after, order) = if let Which::FirstAfter(position) = which { (position, "ASC") } else { (0, "DESC") };
        let mut select = self.db.prepare_cached(&format!(
            "SELECT position, json FROM intact_events WHERE type = ?1
             AND position > max(?2, (SELECT position - 1 FROM events WHERE arrived >= ?3 ORDER BY arrived LIMIT 1))
             ORDER BY position {order} LIMIT 1"
        ))?;
        let decode = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, from_json(row, 1)?));
        select.query_and_then(params![kind, after, since.as_millis()], decode)?.next().transpose()
    }
}

impl Transaction<'_> {
    /// Adds the events, and wakes whoever waits for one of their types.
    pub fn add_events(&mut self, events: &[Event]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let mut insert = self.db.prepare_cached(
            "INSERT OR IGNORE INTO events (identity, type, arrived, json, checksum)
             VALUES (?1, ?2, ?3, ?4, checksum(?1, ?2, ?4))",
        )?;
        let arrived = self.arrival()?.as_millis();
        for event in events {
            let json = serde_json::to_string(event)?;
            insert.execute(params![event_identity(event), event.kind, arrived, json])?;
        }
        let trim = "DELETE FROM events WHERE position <= (SELECT max(position) FROM events) - ?";
        self.execute(trim, [limits::EVENTS_KEPT as i64])?;
        let kinds: BTreeSet<&str> = events.iter().map(|event| event.kind.as_str()).collect();
        kinds.into_iter().try_for_each(|kind| self.touch(topics::event(kind)))
    }
}
