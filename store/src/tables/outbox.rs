//! The events that other hosts have yet to acknowledge, and how far this host has taken those of each other host.

use std::collections::BTreeMap;

use anyhow::Result;
use rusqlite::{OptionalExtension as _, Row, params};
use wvm_types::{Name, limits};

use super::parse;
use crate::{Reader, batch::Transaction};

/// Some events have entered or left the outbox for one host.
#[derive(Clone, Debug)]
pub struct OutboxChange {
    pub host: Name,
    pub movement: Movement,
    pub events: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Movement {
    Added,
    Sent,
    Dropped,
    /// They were taken back for another host, since this one is down.
    Readdressed,
}

impl OutboxChange {
    /// Reads the columns host, count of events, and bytes.
    fn read(row: &Row<'_>, movement: Movement) -> Result<Self> {
        let number = |column| row.get(column).map(i64::unsigned_abs);
        Ok(Self { host: parse(row, 0)?, movement, events: number(1)?, bytes: number(2)? })
    }

    /// What a total becomes when `amount`, which is this change's events or its bytes, has moved.
    pub fn apply(&self, total: u64, amount: u64) -> u64 {
        if self.movement == Movement::Added { total + amount } else { total.saturating_sub(amount) }
    }
}

impl Reader<'_> {
    /// The oldest rows for a host, with their positions: at least one, and as many as fit in `bytes`.
    pub fn oldest_in_outbox(self, host: &Name, bytes: usize) -> Result<Vec<(i64, String)>> {
        let mut select =
            self.db.prepare_cached("SELECT position, json FROM intact_outbox WHERE host = ? ORDER BY position")?;
        let mut rows = select.query([host.as_str()])?;
        let mut found = Vec::new();
        let mut total = 0;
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

    /// All that waits for each host, as if it had just been added.
    pub fn outbox_backlogs(self) -> Result<Vec<OutboxChange>> {
        let sql = "SELECT host, sum(count), sum(octet_length(json)) FROM outbox GROUP BY host";
        self.db.prepare(sql)?.query_and_then([], |row| OutboxChange::read(row, Movement::Added))?.collect()
    }

    /// The last position of a host's outbox that this host has taken.
    pub fn inbox_position(self, host: &Name) -> Result<i64> {
        let mut select = self.db.prepare_cached("SELECT position FROM inbox WHERE host = ?")?;
        Ok(select.query_row([host.as_str()], |row| row.get(0)).optional()?.unwrap_or_default())
    }
}

impl Transaction<'_> {
    pub fn add_to_outbox(&mut self, host: Name, events: u64, json: &str) -> Result<()> {
        self.execute(
            "INSERT INTO outbox VALUES (
                 max(?1, coalesce((SELECT seq + 1 FROM sqlite_sequence WHERE name = 'outbox'), 0)),
                 ?2, ?3, ?4, checksum(?2, ?3, ?4))",
            params![self.now.as_millis() * 1000, host.as_str(), events as i64, json],
        )?;
        self.changes.outbox.push(OutboxChange { host, movement: Movement::Added, events, bytes: json.len() as u64 });
        Ok(())
    }

    /// Runs a `DELETE FROM outbox` with this condition, and gives one change for each row that went.
    fn delete(&self, condition: &str, parameters: impl rusqlite::Params, why: Movement) -> Result<Vec<OutboxChange>> {
        let sql = format!("DELETE FROM outbox WHERE {condition} RETURNING host, count, octet_length(json)");
        self.db.prepare_cached(&sql)?.query_and_then(parameters, |row| OutboxChange::read(row, why))?.collect()
    }

    pub fn remove_sent(&mut self, host: Name, position: i64) -> Result<()> {
        let sent = self.delete("host = ? AND position <= ?", params![host.as_str(), position], Movement::Sent)?;
        self.changes.outbox.extend(sent);
        Ok(())
    }

    /// The events that stay keep their position, by which their receiver tells a repeat.
    pub fn reduce_outbox(&mut self, position: i64, events: u64, json: &str) -> Result<()> {
        let Some(mut change) = self.delete("position = ?", [position], Movement::Readdressed)?.pop() else {
            return Ok(());
        };
        if events > 0 {
            let sql = "INSERT INTO outbox VALUES (?1, ?2, ?3, ?4, checksum(?2, ?3, ?4))";
            self.execute(sql, params![position, change.host.as_str(), events as i64, json])?;
            change.events = change.events.saturating_sub(events);
            change.bytes = change.bytes.saturating_sub(json.len() as u64);
        }
        self.changes.outbox.push(change);
        Ok(())
    }

    /// Past the limit, the host with the most waiting loses its oldest events.
    pub fn trim_outbox(&mut self, mut sizes: BTreeMap<Name, u64>) -> Result<()> {
        for change in &self.changes.outbox {
            let size = sizes.entry(change.host.clone()).or_default();
            *size = change.apply(*size, change.bytes);
        }
        while sizes.values().sum::<u64>() > limits::OUTBOX_BYTES as u64
            && let Some((host, size)) = sizes.iter_mut().max_by_key(|(_, size)| **size)
        {
            let is_oldest = "position = (SELECT min(position) FROM outbox WHERE host = ?)";
            let dropped = self.delete(is_oldest, [host.as_str()], Movement::Dropped)?.pop();
            *size = dropped.as_ref().map_or(0, |dropped| size.saturating_sub(dropped.bytes));
            self.changes.outbox.extend(dropped);
        }
        Ok(())
    }

    /// Counts the rows that meet an SQL condition as dropped, since they are about to be set aside.
    pub(super) fn count_as_dropped(&mut self, condition: &str) -> Result<()> {
        let sql = format!("SELECT host, count, octet_length(json) FROM outbox WHERE {condition}");
        let mut select = self.db.prepare(&sql)?;
        // A row whose host is the damaged part cannot be counted against any link.
        let rows = select.query_map([], |row| Ok(OutboxChange::read(row, Movement::Dropped).ok()))?;
        for row in rows {
            self.changes.outbox.extend(row?);
        }
        Ok(())
    }

    pub fn set_inbox_position(&self, host: &Name, position: i64) -> Result<()> {
        self.execute("REPLACE INTO inbox VALUES (?, ?)", params![host.as_str(), position]).map(drop)
    }
}
