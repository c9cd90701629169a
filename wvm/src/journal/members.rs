//! The members last known, so that a host finds its fleet again when its seeds have gone.

use anyhow::Result;
use rusqlite::{Connection, params};
use wvm_fleet::Member;
use wvm_types::Signed;

pub fn save(db: &Connection, members: &[Member]) -> Result<()> {
    let mut put = db.prepare_cached("REPLACE INTO members VALUES (?, ?, ?)")?;
    for member in members {
        put.execute(params![member.identity.name.as_str(), serde_json::to_string(&member.record)?, member.alive])?;
    }
    Ok(())
}

/// Each card, and whether its host was alive.
pub fn load(db: &Connection) -> Result<Vec<(Signed, bool)>> {
    let mut all = db.prepare("SELECT card, alive FROM members")?;
    all.query_and_then([], |row| Ok((serde_json::from_str(row.get_ref(0)?.as_str()?)?, row.get(1)?)))?.collect()
}
