//! The latest events that arose on this host.

use anyhow::Result;
use rusqlite::{Connection, params};
use wvm_types::{Digest, Event, limits};

/// What tells a duplicate.
pub fn identity(event: &Event) -> String {
    Digest::of_parts(&[event.source.as_bytes(), event.id.as_bytes()]).to_string()
}

pub fn has(db: &Connection, identity: &str) -> Result<bool> {
    Ok(db.prepare_cached("SELECT 1 FROM events WHERE identity = ?")?.exists([identity])?)
}

pub fn add(db: &Connection, events: &[Event]) -> Result<()> {
    let mut insert = db.prepare_cached("INSERT OR IGNORE INTO events (identity, type, json) VALUES (?, ?, ?)")?;
    for event in events {
        insert.execute(params![identity(event), event.kind, serde_json::to_string(event)?])?;
    }
    let mut trim = db.prepare_cached("DELETE FROM events WHERE position <= (SELECT max(position) FROM events) - ?")?;
    trim.execute([limits::EVENTS_KEPT as i64])?;
    Ok(())
}

/// The latest first, up to `count` of them and the size of a page.
pub fn latest(db: &Connection, kind: Option<&str>, count: usize) -> Result<Vec<Event>> {
    let mut select =
        db.prepare_cached("SELECT json FROM events WHERE ?1 IS NULL OR type = ?1 ORDER BY position DESC LIMIT ?2")?;
    let (mut rows, mut events, mut bytes) = (select.query(params![kind, count as i64])?, Vec::new(), 0);
    while bytes < limits::PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let json = row.get_ref(0)?.as_str()?;
        bytes += json.len();
        events.push(serde_json::from_str(json)?);
    }
    Ok(events)
}
