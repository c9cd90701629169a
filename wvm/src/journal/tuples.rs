//! This host's stores of tuples, and the changes that it swaps with their owners or mirrors.

use anyhow::{Result, ensure};
use rusqlite::{Connection, OptionalExtension as _, Row, params};
use serde::{Deserialize, Serialize};
use wvm_adapters::daemon::tuples::{Tuple, TupleStorage};
use wvm_types::{Name, Span, Time, limits};
use wvm_worklet::Which;

use super::parse;

/// How long a mirrored store remembers that a key was deleted.
pub const REMEMBER: Span = Span::days(30);
const COLUMNS: &str = "key, position, stamp, writer, json";

#[derive(Serialize, Deserialize)]
pub struct Change {
    pub key: String,
    pub position: i64,
    pub stamp: i64,
    pub writer: Name,
    /// Nothing if it was deleted.
    pub tuple: Option<Tuple>,
}

pub struct Store<'a> {
    pub db: &'a Connection,
    pub name: &'a Name,
    pub me: &'a Name,
    pub now: Time,
    pub is_mirrored: bool,
}

fn read(row: &Row<'_>) -> Result<Change> {
    let tuple = row.get_ref(4)?.as_str_or_null()?.map(serde_json::from_str).transpose()?;
    Ok(Change {
        key: row.get(0)?,
        position: row.get(1)?,
        stamp: row.get(2)?,
        writer: parse(row.get_ref(3)?.as_str()?)?,
        tuple,
    })
}

impl Store<'_> {
    fn row(&self, key: &str) -> Result<Option<Change>> {
        let mut select =
            self.db.prepare_cached(&format!("SELECT {COLUMNS} FROM tuples WHERE store = ? AND key = ?"))?;
        select.query_and_then([self.name.as_str(), key], read)?.next().transpose()
    }

    fn write(&self, Change { key, stamp, writer, tuple, .. }: Change, most_bytes: usize) -> Result<()> {
        let (db, name) = (self.db, self.name.as_str());
        db.prepare_cached("DELETE FROM tuples WHERE store = ? AND key = ?")?.execute([name, &key])?;
        if tuple.is_none() && !self.is_mirrored {
            return Ok(());
        }
        let mut advance = db.prepare_cached(
            "INSERT INTO stores (name, position, is_mirrored) VALUES (?1, ?2, ?3)
             ON CONFLICT DO UPDATE SET position = max(position + 1, ?2), is_mirrored = ?3 RETURNING position, bytes",
        )?;
        let (position, bytes): (i64, i64) = advance
            .query_row(params![name, self.now.as_millis() * 1000, self.is_mirrored], |row| {
                Ok((row.get(0)?, row.get(1)?))
            })?;
        ensure!(
            tuple.is_none() || bytes < most_bytes as i64,
            "store {name} has its limit of {}: delete tuples, or give them a `ttl`",
            limits::size(limits::STORE_BYTES)
        );
        let (expires, json) = (
            tuple.as_ref().and_then(|it| it.expires).map(Time::as_millis),
            tuple.as_ref().map(serde_json::to_string).transpose()?,
        );
        db.prepare_cached("INSERT INTO tuples VALUES (?, ?, ?, ?, ?, ?, ?)")?.execute(params![
            name,
            key,
            position,
            stamp,
            writer.as_str(),
            expires,
            json
        ])?;
        Ok(())
    }

    /// Takes the other side's changes where they are the later. Each side may have filled up alone.
    pub fn merge(&self, changes: Vec<Change>) -> Result<()> {
        for change in changes {
            if self.row(&change.key)?.is_none_or(|known| (known.stamp, &known.writer) < (change.stamp, &change.writer))
            {
                self.write(change, 2 * limits::STORE_BYTES)?;
            }
        }
        Ok(())
    }

    /// About a mebibyte of the changes after a position, the earliest first.
    pub fn changes(&self, after: i64) -> Result<Vec<Change>> {
        let mut select = self.db.prepare_cached(&format!(
            "SELECT {COLUMNS} FROM tuples WHERE store = ? AND position > ? ORDER BY position"
        ))?;
        let (mut rows, mut changes, mut bytes) = (select.query(params![self.name.as_str(), after])?, Vec::new(), 0);
        while bytes < limits::MIB
            && let Some(row) = rows.next()?
        {
            let change = read(row)?;
            bytes += wvm_types::to_json(&change).len();
            changes.push(change);
        }
        Ok(changes)
    }

    /// How far a mirror has taken its owner's changes and given its own, and when it last did.
    pub fn progress(&self, owner: &Name) -> Result<(i64, i64, Option<Time>)> {
        let mut select =
            self.db.prepare_cached("SELECT taken, given, reconciled FROM stores WHERE name = ? AND owner = ?")?;
        let row = select.query_row([self.name.as_str(), owner.as_str()], |row| {
            Ok((row.get(0)?, row.get(1)?, row.get::<_, Option<i64>>(2)?.map(Time::from_millis)))
        });
        Ok(row.optional()?.unwrap_or_default())
    }

    pub fn set_progress(&self, owner: &Name, (taken, given): (i64, i64)) -> Result<()> {
        let mut upsert = self.db.prepare_cached(
            "INSERT INTO stores (name, taken, given, reconciled, owner) VALUES (?1, ?2, ?3, ?4, ?5)
             ON CONFLICT DO UPDATE SET taken = ?2, given = ?3, reconciled = ?4, owner = ?5",
        )?;
        Ok(upsert.execute(params![self.name.as_str(), taken, given, self.now.as_millis(), owner.as_str()]).map(drop)?)
    }

    /// Keeps only what the owner has yet to be given, since that may have forgotten its deletions.
    pub fn start_afresh(&self, owner: &Name, given: i64) -> Result<()> {
        let sql = "DELETE FROM tuples WHERE store = ? AND (writer != ? OR position <= ?)";
        self.db.execute(sql, params![self.name.as_str(), self.me.as_str(), given])?;
        self.set_progress(owner, (0, given))
    }
}

impl TupleStorage for Store<'_> {
    fn get(&mut self, key: &str) -> Result<Option<Tuple>, String> {
        self.row(key).map(|row| row?.tuple).map_err(|why| why.to_string())
    }

    fn set(&mut self, key: &str, tuple: Option<Tuple>) -> Result<(), String> {
        let write = |known: Option<Change>| {
            let stamp = known.map_or(0, |known| known.stamp + 1).max(self.now.as_millis());
            self.write(
                Change { key: key.into(), position: 0, stamp, writer: self.me.clone(), tuple },
                limits::STORE_BYTES,
            )
        };
        self.row(key).and_then(write).map_err(|why| why.to_string())
    }

    fn scan(&mut self, from: &str, visit: &mut dyn FnMut(&str, &Tuple) -> bool) -> Result<(), String> {
        let mut scan = || {
            let mut select = self
                .db
                .prepare_cached(&format!("SELECT {COLUMNS} FROM tuples WHERE store = ? AND key >= ? ORDER BY key"))?;
            for row in select.query_and_then([self.name.as_str(), from], read)? {
                let Change { key, tuple, .. } = row?;
                if tuple.is_some_and(|tuple| !visit(&key, &tuple)) {
                    break;
                }
            }
            anyhow::Ok(())
        };
        scan().map_err(|why| why.to_string())
    }
}

/// One of the tuples that a store has now, by when it was put.
pub fn one(db: &Connection, store: &str, which: Which, now: Time) -> Result<Option<Change>> {
    let (after, order) = if let Which::FirstAfter(position) = which { (position, "ASC") } else { (0, "DESC") };
    let mut select = db.prepare_cached(&format!(
        "SELECT {COLUMNS} FROM tuples WHERE store = ? AND position > ? AND json IS NOT NULL AND coalesce(expires > ?, 1) ORDER BY position {order} LIMIT 1"
    ))?;
    select.query_and_then(params![store, after, now.as_millis()], read)?.next().transpose()
}

/// Forgets up to `count` that have expired and as many that were deleted long ago, and says how many.
pub fn forget(db: &Connection, now: Time, count: u32) -> Result<usize> {
    let forget = |which: &str, time: Time| {
        db.execute(
            &format!("DELETE FROM tuples WHERE rowid IN (SELECT rowid FROM tuples WHERE {which} < ? LIMIT ?)"),
            params![time.as_millis(), count],
        )
    };
    // The other side may have an earlier tuple of that key, which this one must still put an end to.
    let emptied = db.execute(
        "UPDATE tuples SET json = NULL, expires = NULL WHERE expires < ? AND store IN (SELECT name FROM stores WHERE is_mirrored)",
        [now.as_millis()],
    )?;
    Ok(emptied + forget("expires", now)? + forget("json IS NULL AND stamp", now - REMEMBER)?)
}
