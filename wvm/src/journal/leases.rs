//! The slots of fleet-wide locks that this host has given out.

use anyhow::Result;
use rusqlite::{Connection, params};
use wvm_jacket::Lock;
use wvm_types::{RunId, Time};

use super::parse;

#[derive(Clone)]
pub struct Lease {
    pub run: RunId,
    pub lock: Lock,
    pub lapses: Time,
}

pub fn save(db: &Connection, Lease { run, lock, lapses }: &Lease) -> Result<()> {
    db.execute(
        "REPLACE INTO leases VALUES (?, ?, ?, ?)",
        params![run.to_string(), lock.name.as_str(), lock.slots, lapses.as_millis()],
    )?;
    Ok(())
}

/// Removes a run's lease, and any that have lapsed.
pub fn remove(db: &Connection, run: RunId, now: Time) -> Result<()> {
    db.execute("DELETE FROM leases WHERE run = ? OR lapses < ?", params![run.to_string(), now.as_millis()])?;
    Ok(())
}

pub fn load(db: &Connection, now: Time) -> Result<Vec<Lease>> {
    let mut standing = db.prepare("SELECT run, name, slots, lapses FROM leases WHERE lapses >= ?")?;
    let rows = standing.query_and_then([now.as_millis()], |row| {
        let lock = Lock { name: parse(row.get_ref(1)?.as_str()?)?, slots: row.get(2)? };
        Ok(Lease { run: parse(row.get_ref(0)?.as_str()?)?, lock, lapses: Time::from_millis(row.get(3)?) })
    })?;
    rows.collect()
}
