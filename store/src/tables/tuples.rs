//! This host's stores of tuples, and the changes that it swaps with their owners or mirrors.

use anyhow::{Result, ensure};
use rusqlite::{Connection, OptionalExtension as _, Row, params};
use wvm_adapters::daemon::{
    Transaction as TupleTransaction,
    tuples::{Tuple, TupleStorage},
};
use wvm_jacket::TUPLE;
use wvm_types::{Name, Span, Time, limits};
use wvm_worklet::{Which, topics};

use super::{from_json, parse};
use crate::{Reader, batch::Transaction};

/// How long a mirrored store remembers that a key was deleted.
pub const DELETIONS_KEPT: Span = Span::days(30);
const SELECT: &str = "SELECT key, position, stamp, writer, json FROM intact_tuples";

/// One of this host's stores.
#[derive(Clone)]
pub struct TupleStore {
    pub name: Name,
    /// This host, which is the writer of its own changes.
    pub host: Name,
    pub is_mirrored: bool,
}

/// The latest write to one key. Of two on different hosts, the one with the greater `stamp` and `writer` stands.
pub struct TupleChange {
    pub key: String,
    /// It orders the changes to a store on one host.
    pub position: i64,
    pub stamp: i64,
    pub writer: Name,
    /// There is none if the key was deleted.
    pub tuple: Option<Tuple>,
}

/// The positions up to which a mirror has taken its owner's changes and given its own.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct MirrorProgress {
    pub taken: i64,
    pub given: i64,
}

pub enum TupleWrite {
    /// A junction's request, which reads and writes tuples.
    Request(TupleTransaction),
    /// Takes the other side's changes where they are the later.
    Merge(Vec<TupleChange>),
    SetProgress {
        owner: Name,
        progress: MirrorProgress,
    },
    /// Keeps only what the owner has yet to be given, since the owner may have forgotten its deletions.
    StartAfresh {
        owner: Name,
        given: i64,
    },
}

fn read_change(row: &Row<'_>) -> Result<TupleChange> {
    Ok(TupleChange {
        key: row.get(0)?,
        position: row.get(1)?,
        stamp: row.get(2)?,
        writer: parse(row, 3)?,
        tuple: from_json(row, 4)?,
    })
}

/// A store on one connection at one moment.
struct OpenStore<'a> {
    db: &'a Connection,
    store: &'a TupleStore,
    now: Time,
}

impl OpenStore<'_> {
    fn latest_change(&self, key: &str) -> Result<Option<TupleChange>> {
        let mut select = self.db.prepare_cached(&format!("{SELECT} WHERE store = ? AND key = ?"))?;
        select.query_and_then([self.store.name.as_str(), key], read_change)?.next().transpose()
    }

    fn write(&self, TupleChange { key, stamp, writer, tuple, .. }: TupleChange, most_bytes: usize) -> Result<()> {
        let name = self.store.name.as_str();
        self.db.prepare_cached("DELETE FROM tuples WHERE store = ? AND key = ?")?.execute([name, &key])?;
        if tuple.is_none() && !self.store.is_mirrored {
            return Ok(());
        }
        let mut advance = self.db.prepare_cached(
            "INSERT INTO stores (name, position, is_mirrored) VALUES (?1, ?2, ?3)
             ON CONFLICT DO UPDATE SET position = max(position + 1, ?2), is_mirrored = ?3 RETURNING position, bytes",
        )?;
        let least_position = self.now.as_millis() * 1000;
        let (position, bytes): (i64, i64) = advance
            .query_row(params![name, least_position, self.store.is_mirrored], |row| Ok((row.get(0)?, row.get(1)?)))?;
        ensure!(
            tuple.is_none() || bytes < most_bytes as i64,
            "store {name} has its limit of {}: delete tuples, or give them a `ttl`",
            limits::size(limits::STORE_BYTES)
        );
        let expires = tuple.as_ref().and_then(|tuple| tuple.expires).map(Time::as_millis);
        let json = tuple.as_ref().map(serde_json::to_string).transpose()?;
        let sql = "INSERT INTO tuples VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, checksum(?1, ?2, ?4, ?5, ?7))";
        self.db.prepare_cached(sql)?.execute(params![name, key, position, stamp, writer.as_str(), expires, json])?;
        Ok(())
    }

    /// Each side may have filled up alone, so a merge has twice the room.
    fn merge(&self, changes: Vec<TupleChange>) -> Result<()> {
        for change in changes {
            let known = self.latest_change(&change.key)?;
            if known.is_none_or(|known| (known.stamp, &known.writer) < (change.stamp, &change.writer)) {
                self.write(change, 2 * limits::STORE_BYTES)?;
            }
        }
        Ok(())
    }

    fn set_progress(&self, owner: &Name, MirrorProgress { taken, given }: MirrorProgress) -> Result<()> {
        let mut upsert = self.db.prepare_cached(
            "INSERT INTO stores (name, taken, given, reconciled, owner) VALUES (?1, ?2, ?3, ?4, ?5)
             ON CONFLICT DO UPDATE SET taken = ?2, given = ?3, reconciled = ?4, owner = ?5",
        )?;
        upsert.execute(params![self.store.name.as_str(), taken, given, self.now.as_millis(), owner.as_str()])?;
        Ok(())
    }
}

impl TupleStorage for OpenStore<'_> {
    fn get(&mut self, key: &str) -> Result<Option<Tuple>, String> {
        self.latest_change(key).map(|change| change?.tuple).map_err(|why| why.to_string())
    }

    fn set(&mut self, key: &str, tuple: Option<Tuple>) -> Result<(), String> {
        let write = |known: Option<TupleChange>| {
            let stamp = known.map_or(0, |known| known.stamp + 1).max(self.now.as_millis());
            let writer = self.store.host.clone();
            self.write(TupleChange { key: key.into(), position: 0, stamp, writer, tuple }, limits::STORE_BYTES)
        };
        self.latest_change(key).and_then(write).map_err(|why| why.to_string())
    }

    fn scan(&mut self, from: &str, visit: &mut dyn FnMut(&str, &Tuple) -> bool) -> Result<(), String> {
        let mut scan = || {
            let mut select = self.db.prepare_cached(&format!("{SELECT} WHERE store = ? AND key >= ? ORDER BY key"))?;
            for row in select.query_and_then([self.store.name.as_str(), from], read_change)? {
                let TupleChange { key, tuple, .. } = row?;
                if tuple.is_some_and(|tuple| !visit(&key, &tuple)) {
                    break;
                }
            }
            anyhow::Ok(())
        };
        scan().map_err(|why| why.to_string())
    }
}

impl Reader<'_> {
    /// Performs a junction's request that only reads.
    pub fn read_tuples(self, store: &TupleStore, now: Time, request: TupleTransaction) -> Result<()> {
        request(&mut OpenStore { db: self.db, store, now }, now).map_err(anyhow::Error::msg)
    }

    /// One of the tuples that a store has now, by when it was put.
    pub fn tuple(self, store: &str, which: Which, now: Time) -> Result<Option<TupleChange>> {
        let (after, order) = if let Which::FirstAfter(position) = which { (position, "ASC") } else { (0, "DESC") };
        let mut select = self.db.prepare_cached(&format!(
            "{SELECT} WHERE store = ? AND position > ? AND json IS NOT NULL AND coalesce(expires > ?, 1)
             ORDER BY position {order} LIMIT 1"
        ))?;
        select.query_and_then(params![store, after, now.as_millis()], read_change)?.next().transpose()
    }

    /// About a mebibyte of the changes after a position, the earliest first.
    pub fn tuple_changes(self, store: &Name, after: i64) -> Result<Vec<TupleChange>> {
        /// More than the JSON of a change has besides its key, its writer and its tuple.
        const OVERHEAD: usize = 100;
        let sql = format!("{SELECT} WHERE store = ? AND position > ? ORDER BY position");
        let mut select = self.db.prepare_cached(&sql)?;
        let mut rows = select.query(params![store.as_str(), after])?;
        let mut changes = Vec::new();
        let mut bytes = 0;
        while bytes < limits::MIB
            && let Some(row) = rows.next()?
        {
            let change = read_change(row)?;
            bytes += OVERHEAD + wvm_types::to_json(&(&change.key, &change.writer, &change.tuple)).len();
            changes.push(change);
        }
        Ok(changes)
    }

    /// How far a mirror has come with its owner, and when the two last swapped changes.
    pub fn mirror_progress(self, store: &Name, owner: &Name) -> Result<(MirrorProgress, Option<Time>)> {
        let sql = "SELECT taken, given, reconciled FROM stores WHERE name = ? AND owner = ?";
        let row = self.db.prepare_cached(sql)?.query_row([store.as_str(), owner.as_str()], |row| {
            let progress = MirrorProgress { taken: row.get(0)?, given: row.get(1)? };
            Ok((progress, row.get::<_, Option<i64>>(2)?.map(Time::from_millis)))
        });
        Ok(row.optional()?.unwrap_or_default())
    }
}

impl Transaction<'_> {
    /// Changes a store, and wakes whoever waits for its tuples.
    pub fn write_tuples(&mut self, store: &TupleStore, write: TupleWrite) -> Result<()> {
        self.touch(topics::event(&format!("{TUPLE}{}", store.name)))?;
        let mut open = OpenStore { db: self.db, store, now: self.now };
        match write {
            TupleWrite::Request(request) => request(&mut open, self.now).map_err(anyhow::Error::msg),
            TupleWrite::Merge(changes) => open.merge(changes),
            TupleWrite::SetProgress { owner, progress } => open.set_progress(&owner, progress),
            TupleWrite::StartAfresh { owner, given } => {
                let sql = "DELETE FROM tuples WHERE store = ? AND (writer != ? OR position <= ?)";
                self.execute(sql, params![store.name.as_str(), store.host.as_str(), given])?;
                open.set_progress(&owner, MirrorProgress { taken: 0, given })
            }
        }
    }

    /// Forgets up to `count` tuples that have expired and as many that were deleted long ago, and says how many went.
    pub fn forget_tuples(&self, count: u32) -> Result<usize> {
        let forget = |column: &str, before: Time| {
            self.execute(
                &format!("DELETE FROM tuples WHERE rowid IN (SELECT rowid FROM tuples WHERE {column} < ? LIMIT ?)"),
                params![before.as_millis(), count],
            )
        };
        // In a mirrored store an expired tuple becomes a deletion, since the other side may have an earlier one of its key.
        let emptied = self.execute(
            "UPDATE tuples SET json = NULL, expires = NULL, checksum = checksum(store, key, stamp, writer, NULL)
             WHERE expires < ? AND store IN (SELECT name FROM stores WHERE is_mirrored)
             AND coalesce(checksum = checksum(store, key, stamp, writer, json), 1)",
            [self.now.as_millis()],
        )?;
        Ok(emptied + forget("expires", self.now)? + forget("json IS NULL AND stamp", self.now - DELETIONS_KEPT)?)
    }
}
