//! The latest events that arose on this host.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension as _, params};
use serde_json::Value;
use wvm_types::{Digest, Event, Time, limits};
use wvm_worklet::Which;

/// What tells a duplicate.
pub fn identity(event: &Event) -> String {
    Digest::of_parts(&[event.source.as_bytes(), event.id.as_bytes()]).to_string()
}

pub fn has(db: &Connection, identity: &str) -> Result<bool> {
    Ok(db.prepare_cached("SELECT 1 FROM events WHERE identity = ?")?.exists([identity])?)
}

pub fn add(db: &Connection, events: &[Event], now: Time) -> Result<()> {
    let mut insert =
        db.prepare_cached("INSERT OR IGNORE INTO events (identity, type, arrived, json) VALUES (?, ?, ?, ?)")?;
    for event in events {
        insert.execute(params![identity(event), event.kind, now.as_millis(), serde_json::to_string(event)?])?;
    }
    let mut trim = db.prepare_cached("DELETE FROM events WHERE position <= (SELECT max(position) FROM events) - ?")?;
    trim.execute([limits::EVENTS_KEPT as i64])?;
    Ok(())
}

/// Forgets a few, but none of the latest, and says how many.
pub fn forget_oldest(db: &Connection) -> Result<usize> {
    let sql = "DELETE FROM events WHERE position < (SELECT min(position) FROM events) + 32
               AND position < (SELECT max(position) FROM events) - 32";
    Ok(db.prepare_cached(sql)?.execute([])?)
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

/// One of the events of a type that have arrived since a time, with its position.
pub fn one(db: &Connection, kind: &str, since: Time, which: Which) -> Result<Option<(i64, Value)>> {
    let (after, order) = if let Which::FirstAfter(position) = which { (position, "ASC") } else { (0, "DESC") };
    let mut select = db.prepare_cached(&format!(
        "SELECT position, json FROM events WHERE type = ?1
         AND position > max(?2, (SELECT position - 1 FROM events WHERE arrived >= ?3 ORDER BY arrived LIMIT 1))
         ORDER BY position {order} LIMIT 1"
    ))?;
    let row =
        select.query_row(params![kind, after, since.as_millis()], |row| Ok((row.get(0)?, row.get::<_, String>(1)?)));
    row.optional()?.map(|(position, json)| Ok((position, serde_json::from_str(&json)?))).transpose()
}
