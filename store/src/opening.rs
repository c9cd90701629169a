//! Opening and closing the journal's file. One that is corrupt, another program's or a later release's is left as it is.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags, config::DbConfig};
use wvm_types::limits;

use crate::{
    checksums::{self, Suspects},
    reserve,
};

/// One script for each version, which brings the version before up to it.
const MIGRATIONS: [&str; 3] =
    [include_str!("schema-1.sql"), include_str!("schema-2.sql"), include_str!("schema-3.sql")];
/// The rows of a new journal in memory.
const FIRST_ROWS: &str = "INSERT INTO journal VALUES (0, 0, 0)";
/// "WVM1", which tells a journal from another program's database.
const APPLICATION_ID: i32 = 0x5756_4d31;
/// Reading a larger journal through would make the start slow, so damage in one is found when it is met.
const CHECKED_BYTES: u64 = 256 * limits::MIB as u64;
pub const CORRUPT: &str =
    "it is damaged, and is left as it is: move the state folder away, and run `wvm backup restore`";

/// Whether an error says that the file's structure is damaged, and not only one row's content.
pub fn is_corruption(why: &anyhow::Error) -> bool {
    let code = why.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

pub fn file_bytes(path: &Path) -> u64 {
    std::fs::metadata(path).map_or(0, |file| file.len())
}

pub fn is_quick_to_check(path: &Path) -> bool {
    file_bytes(path) <= CHECKED_BYTES
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let db = Connection::open_with_flags(path, flags)?;
    // Dropping the connection would otherwise write to a file that may be damaged, and give the log's room away.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // A statement with `LIMIT ?` would otherwise be compiled again each time that it is given its parameters.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    db.set_prepared_statement_cache_capacity(128);
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY")?;
    Ok(db)
}

pub fn reader(path: &Path, suspects: Arc<Suspects>) -> Result<Connection> {
    let db = connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    checksums::install(&db, suspects)?;
    Ok(db)
}

pub fn writer(path: &Path, suspects: Arc<Suspects>) -> Result<Connection> {
    ensure!(
        file_bytes(path) > 0 || file_bytes(&reserve::log_path(path)) == 0,
        "{CORRUPT}: it is empty or missing, and its log is not"
    );
    let open = || {
        let mut db = connect(path, OpenFlags::default())?;
        if is_quick_to_check(path) {
            let found: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            ensure!(found == "ok", "{CORRUPT}: {}", found.lines().last().unwrap_or_default());
        }
        migrate(&mut db)?;
        checksums::install(&db, suspects)?;
        Ok(db)
    };
    open().or_else(|why| if is_corruption(&why) { Err(why).context(CORRUPT) } else { Err(why) })
}

/// Its pages are small, since a test may have thousands of hosts whose tables are nearly all empty.
pub fn in_memory(suspects: Arc<Suspects>) -> Result<Connection> {
    /// The statements that make the tables as the migrations leave them, which is much quicker than migrating.
    static TABLES: LazyLock<Result<String, String>> =
        LazyLock::new(|| latest_tables().map_err(|why| format!("{why:#}")));
    let db = connect(Path::new(":memory:"), OpenFlags::default())?;
    db.execute_batch("PRAGMA page_size = 1024")?;
    db.execute_batch(TABLES.as_ref().map_err(|why| anyhow!("{why}"))?)?;
    db.execute_batch(FIRST_ROWS)?;
    checksums::install(&db, suspects)?;
    Ok(db)
}

fn latest_tables() -> Result<String> {
    let mut db = Connection::open_in_memory()?;
    migrate(&mut db)?;
    let sql = "SELECT group_concat(sql, ';' ORDER BY rowid) FROM sqlite_schema WHERE name NOT LIKE 'sqlite%'";
    Ok(db.query_row(sql, [], |row| row.get(0))?)
}

/// Makes a journal in memory as it was when it was new.
pub fn erase(db: &Connection) -> Result<()> {
    let mut tables = db.prepare_cached("SELECT name FROM sqlite_schema WHERE type = 'table'")?;
    for table in tables.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()? {
        db.prepare_cached(&format!("DELETE FROM {table}"))?.execute([])?;
    }
    Ok(db.execute_batch(FIRST_ROWS)?)
}

/// Folds the write-ahead log into the file. SQLite then deletes the log, unless another program has the journal open.
pub fn close(db: Connection) -> Result<()> {
    let is_blocked: bool = db.query_row("PRAGMA wal_checkpoint(FULL)", [], |row| row.get(0))?;
    ensure!(!is_blocked, "another program is reading the journal, so its latest commits stay in its log");
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    Ok(db.close().map_err(|(_, why)| why)?)
}

fn migrate(db: &mut Connection) -> Result<()> {
    let number = |pragma: &str| db.pragma_query_value(None, pragma, |row| row.get::<_, i32>(0));
    let version = usize::try_from(number("user_version")?)?;
    let known = MIGRATIONS.len();
    ensure!(
        number("schema_version")? == 0 || number("application_id")? == APPLICATION_ID,
        "it belongs to another program"
    );
    ensure!(version <= known, "it is of version {version} and this wvm reads up to {known}: upgrade wvm");
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216")?;
    if version < known {
        let transaction = db.transaction()?;
        for script in &MIGRATIONS[version..] {
            transaction.execute_batch(script)?;
        }
        transaction
            .execute_batch(&format!("PRAGMA user_version = {known}; PRAGMA application_id = {APPLICATION_ID}"))?;
        transaction.commit()?;
    }
    Ok(())
}
