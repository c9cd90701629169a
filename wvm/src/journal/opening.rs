//! Opening the journal's file: one that is damaged, another program's or a later release's is left as it is.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags, config::DbConfig};
use wvm_types::limits;

use super::reserve;

/// One script for each version, which brings the version before up to it.
const MIGRATIONS: [&str; 2] = [include_str!("schema-1.sql"), include_str!("schema-2.sql")];
/// "WVM1", which tells a journal from another program's database.
const APPLICATION_ID: i32 = 0x5756_4d31;
/// A larger one would make the start slow. Damage in it is found when it is met.
const CHECKED_BYTES: u64 = 256 * limits::MIB as u64;
pub const DAMAGED: &str =
    "it is damaged, and is left as it is: move the state folder away, and run `wvm backup restore`";

pub fn is_damage(why: &anyhow::Error) -> bool {
    let code = why.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let db = Connection::open_with_flags(path, flags)?;
    // Closing would otherwise write to the file, and give the log's room away.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.set_prepared_statement_cache_capacity(96);
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY")?;
    Ok(db)
}

pub fn reader(path: &Path) -> Result<Connection> {
    connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)
}

pub fn writer(path: &Path) -> Result<Connection> {
    let bytes = std::fs::metadata(path).map_or(0, |it| it.len());
    ensure!(bytes > 0 || reserve::log_bytes(path) == 0, "{DAMAGED}: it is empty or missing, and its log is not");
    let open = || {
        let mut db = connect(path, OpenFlags::default())?;
        if bytes <= CHECKED_BYTES {
            let found: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            ensure!(found == "ok", "{DAMAGED}: {}", found.lines().last().unwrap_or_default());
        }
        migrate(&mut db).map(|()| db)
    };
    open().or_else(|why| if is_damage(&why) { Err(why).context(DAMAGED) } else { Err(why) })
}

fn migrate(db: &mut Connection) -> Result<()> {
    let number = |pragma: &str| db.pragma_query_value(None, pragma, |row| row.get::<_, i32>(0));
    let (version, known) = (usize::try_from(number("user_version")?)?, MIGRATIONS.len());
    ensure!(
        number("schema_version")? == 0 || number("application_id")? == APPLICATION_ID,
        "it belongs to another program"
    );
    ensure!(version <= known, "it is of version {version} and this wvm reads up to {known}: upgrade wvm");
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216")?;
    if version < known {
        let transaction = db.transaction()?;
        MIGRATIONS[version..].iter().try_for_each(|script| transaction.execute_batch(script))?;
        transaction
            .execute_batch(&format!("PRAGMA user_version = {known}; PRAGMA application_id = {APPLICATION_ID}"))?;
        transaction.commit()?;
    }
    Ok(())
}
