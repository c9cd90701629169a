//! The events that other hosts have yet to acknowledge, and how far this host has taken those of each other.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension as _, params};
use wvm_types::{Name, Time};

use super::parse;

/// A number of events, and their bytes.
pub type Amount = (u64, u64);

pub fn add(db: &Connection, (host, count, json): (&Name, u64, &str), now: Time) -> Result<()> {
    let mut insert = db.prepare_cached(
        "INSERT INTO outbox VALUES (max(?, coalesce((SELECT seq + 1 FROM sqlite_sequence WHERE name = 'outbox'), 0)), ?, ?, ?)",
    )?;
    Ok(insert.execute(params![now.as_millis() * 1000, host.as_str(), count as i64, json]).map(drop)?)
}

/// The oldest rows for a host, with their positions: at least one, and as many as fit in `bytes`.
pub fn oldest(db: &Connection, host: &Name, bytes: usize) -> Result<Vec<(i64, String)>> {
    let mut select = db.prepare_cached("SELECT position, json FROM outbox WHERE host = ? ORDER BY position")?;
    let (mut rows, mut found, mut total) = (select.query([host.as_str()])?, Vec::new(), 0);
    while let Some(row) = rows.next()? {
        let json: String = row.get(1)?;
        total += json.len();
        if total > bytes && !found.is_empty() {
            break;
        }
        found.push((row.get(0)?, json));
    }
    Ok(found)
}

/// Removes a host's rows up to this position, and says how much that was.
pub fn remove(db: &Connection, host: &Name, position: i64) -> Result<Amount> {
    let mut delete =
        db.prepare_cached("DELETE FROM outbox WHERE host = ? AND position <= ? RETURNING count, octet_length(json)")?;
    let mut rows =
        delete.query_map(params![host.as_str(), position], |row| Ok((row.get::<_, u32>(0)?, row.get::<_, u32>(1)?)))?;
    rows.try_fold((0, 0), |total, row| {
        Ok(row.map(|(count, bytes)| (total.0 + u64::from(count), total.1 + u64::from(bytes)))?)
    })
}

/// Leaves only these events in a row, if it is still there, and says how much less that is.
pub fn reduce(db: &Connection, position: i64, (count, json): (u64, &str)) -> Result<Amount> {
    let mut delete =
        db.prepare_cached("DELETE FROM outbox WHERE position = ? RETURNING host, count, octet_length(json)")?;
    let row = delete
        .query_row([position], |row| Ok((row.get::<_, String>(0)?, row.get::<_, u32>(1)?, row.get::<_, u32>(2)?)));
    let Some((host, had, bytes)) = row.optional()? else { return Ok((0, 0)) };
    if count == 0 {
        return Ok((had.into(), bytes.into()));
    }
    db.prepare_cached("INSERT INTO outbox VALUES (?, ?, ?, ?)")?.execute(params![
        position,
        host,
        count as i64,
        json
    ])?;
    Ok((u64::from(had) - count, u64::from(bytes).saturating_sub(json.len() as u64)))
}

pub fn backlogs(db: &Connection) -> Result<Vec<(Name, Amount)>> {
    let mut select = db.prepare("SELECT host, sum(count), sum(octet_length(json)) FROM outbox GROUP BY host")?;
    let amount = |row: &rusqlite::Row<'_>, column: usize| row.get::<_, i64>(column).map(i64::unsigned_abs);
    select
        .query_and_then([], |row| Ok((parse(row.get_ref(0)?.as_str()?)?, (amount(row, 1)?, amount(row, 2)?))))?
        .collect()
}

/// The last position of a host's outbox that this one has taken.
pub fn mark(db: &Connection, host: &Name) -> Result<i64> {
    let mut select = db.prepare_cached("SELECT position FROM inbox WHERE host = ?")?;
    Ok(select.query_row([host.as_str()], |row| row.get(0)).optional()?.unwrap_or_default())
}

pub fn set_mark(db: &Connection, host: &Name, position: i64) -> Result<()> {
    Ok(db.prepare_cached("REPLACE INTO inbox VALUES (?, ?)")?.execute(params![host.as_str(), position]).map(drop)?)
}
