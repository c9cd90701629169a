//! Checksums of rows. SQLite checks the structure of its file, and not the values in it.
//!
//! A write fills the column `checksum` by the SQL function of that name. A read goes through the view `intact_TABLE`,
//! which leaves out a row that fails and makes its table a suspect. The next commit sets that table's damaged rows aside.
//! A row from a journal of version 2 has no checksum until it is next written.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;
use rusqlite::{
    Connection,
    functions::{Context, FunctionFlags},
    types::ValueRef,
};
use tokio::sync::Notify;

pub struct Table {
    pub name: &'static str,
    /// The columns that the checksum covers, in the order in which every write must give them.
    pub columns: &'static str,
    /// An expression for the id of the run that a row belongs to.
    pub run: &'static str,
    /// What one row is, for people.
    pub what: &'static str,
}

pub const CUSTODY: Table = Table {
    name: "custody",
    columns: "stay, run, leg, branch, resident, step, waiting_for, phase, envelope, profile, clock_steps, set_back",
    run: "run",
    what: "a run in custody",
};

/// The table `once` is not among them: to drop one of its keys would let something happen twice.
pub static TABLES: [Table; 16] = [
    CUSTODY,
    Table { name: "news", columns: "run, situation, envelope", run: "run", what: "the report of a run" },
    Table { name: "pages", columns: "run, head, page", run: "run", what: "a page of a trail" },
    Table { name: "leases", columns: "run, name, slots, lapses", run: "run", what: "the lease of a lock" },
    Table { name: "mail", columns: "topic, key, keep_until, body", run: "NULL", what: "an order, message or result" },
    Table { name: "members", columns: "name, card, alive", run: "NULL", what: "a member" },
    Table { name: "gauges", columns: "name, deployment", run: "NULL", what: "a gauge" },
    Table { name: "gauge_state", columns: "gauge, part, row, json", run: "NULL", what: "a key of a gauge's state" },
    Table { name: "events", columns: "identity, type, json", run: "NULL", what: "an event" },
    Table { name: "outbox", columns: "host, count, json", run: "NULL", what: "events for another host" },
    Table { name: "bindings", columns: "key, signed", run: "NULL", what: "the binding of a name" },
    Table { name: "tuples", columns: "store, key, stamp, writer, json", run: "NULL", what: "a tuple" },
    Table { name: "dead_letters", columns: "identity, json", run: "NULL", what: "a dead letter" },
    Table { name: "audit", columns: "at, json", run: "NULL", what: "an entry of the audit log" },
    Table { name: "audit_copies", columns: "at, json", run: "NULL", what: "an entry of another host's audit log" },
    Table { name: "incidents", columns: "id, json", run: "NULL", what: "an incident" },
];

/// The tables in which a read has met a damaged row, by their places in [`TABLES`].
#[derive(Default)]
pub struct Suspects {
    tables: Mutex<BTreeSet<usize>>,
    added: Notify,
}

impl Suspects {
    fn add(&self, table: usize) {
        self.tables.lock().insert(table);
        self.added.notify_one();
    }

    pub async fn added(&self) {
        self.added.notified().await;
    }

    /// The suspects, by their places in [`TABLES`]. They stay suspects until [`Suspects::clear`].
    pub fn list(&self) -> BTreeSet<usize> {
        self.tables.lock().clone()
    }

    /// For when the setting aside of these tables' rows has been committed.
    pub fn clear(&self, cleared: &BTreeSet<usize>) {
        self.tables.lock().retain(|table| !cleared.contains(table));
    }
}

/// The CRC-32 of a function's arguments, each with its type and its length.
fn checksum(arguments: &Context<'_>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    let mut add = |tag: u8, number: i64, bytes: &[u8]| {
        hasher.update(&[tag]);
        hasher.update(&number.to_le_bytes());
        hasher.update(bytes);
    };
    for index in 0..arguments.len() {
        match arguments.get_raw(index) {
            ValueRef::Null => add(0, 0, &[]),
            ValueRef::Integer(number) => add(1, number, &[]),
            ValueRef::Real(number) => add(2, 0, &number.to_le_bytes()),
            ValueRef::Text(bytes) => add(3, bytes.len() as i64, bytes),
            ValueRef::Blob(bytes) => add(4, bytes.len() as i64, bytes),
        }
    }
    hasher.finalize()
}

/// Gives a connection the functions and the views. Neither is stored in the file, which any SQLite can still open.
pub fn install(db: &Connection, suspects: Arc<Suspects>) -> Result<()> {
    db.create_scalar_function("checksum", -1, FunctionFlags::SQLITE_DETERMINISTIC, |row| Ok(checksum(row)))?;
    db.create_scalar_function("is_intact", 3, FunctionFlags::SQLITE_UTF8, move |arguments| {
        let stored = arguments.get_raw(1);
        let is_intact = stored == ValueRef::Null || stored == arguments.get_raw(2);
        if !is_intact {
            suspects.add(arguments.get::<u8>(0)?.into());
        }
        Ok(is_intact)
    })?;
    for (index, Table { name, columns, .. }) in TABLES.iter().enumerate() {
        db.execute_batch(&format!(
            "CREATE TEMP VIEW intact_{name} AS SELECT * FROM {name} WHERE is_intact({index}, checksum, checksum({columns}))"
        ))?;
    }
    Ok(())
}
