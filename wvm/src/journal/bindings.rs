//! The bindings of the name tree.

use anyhow::Result;
use rusqlite::Connection;
use wvm_fleet::Bound;
use wvm_types::Signed;

pub fn load(db: &Connection) -> Result<Vec<Signed>> {
    db.prepare("SELECT signed FROM bindings")?
        .query_and_then([], |row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?))?
        .collect()
}

pub fn save(db: &Connection, bound: &Bound) -> Result<()> {
    Ok(db
        .prepare_cached("REPLACE INTO bindings VALUES (?, ?)")?
        .execute([bound.key(), serde_json::to_string(&bound.signed)?])
        .map(drop)?)
}

pub fn remove(db: &Connection, key: &str) -> Result<()> {
    Ok(db.prepare_cached("DELETE FROM bindings WHERE key = ?")?.execute([key]).map(drop)?)
}
