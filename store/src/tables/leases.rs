//! The slots of fleet-wide locks that this host has given out.

use anyhow::Result;
use rusqlite::params;
use wvm_jacket::Lock;
use wvm_types::{RunId, Time};

use super::parse;
use crate::{Reader, batch::Transaction};

#[derive(Clone)]
pub struct Lease {
    pub run: RunId,
    pub lock: Lock,
    pub lapses: Time,
}

impl Reader<'_> {
    /// The leases that have not lapsed.
    pub fn leases(self, now: Time) -> Result<Vec<Lease>> {
        let mut select = self.db.prepare("SELECT run, name, slots, lapses FROM intact_leases WHERE lapses >= ?")?;
        let rows = select.query_and_then([now.as_millis()], |row| {
            let lock = Lock { name: parse(row, 1)?, slots: row.get(2)? };
            Ok(Lease { run: parse(row, 0)?, lock, lapses: Time::from_millis(row.get(3)?) })
        })?;
        rows.collect()
    }
}

impl Transaction<'_> {
    pub fn save_lease(&self, Lease { run, lock, lapses }: &Lease) -> Result<()> {
        let sql = "REPLACE INTO leases VALUES (?1, ?2, ?3, ?4, checksum(?1, ?2, ?3, ?4))";
        self.execute(sql, params![run.to_string(), lock.name.as_str(), lock.slots, lapses.as_millis()]).map(drop)
    }

    pub fn remove_lease(&self, run: RunId) -> Result<()> {
        let sql = "DELETE FROM leases WHERE run = ? OR lapses < ?";
        self.execute(sql, params![run.to_string(), self.now.as_millis()]).map(drop)
    }
}
