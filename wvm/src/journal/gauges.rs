//! The fleet's gauges, and what their parts remember on this host.

use anyhow::Result;
use rusqlite::{Connection, params};
use wvm_gauges::Row;
use wvm_types::{Name, Signed};

/// Stores a deployment, and forgets the state of all parts of its gauge but those in `parts`.
pub fn save(db: &Connection, name: &Name, deployment: &Signed, parts: &[String]) -> Result<()> {
    db.execute("REPLACE INTO gauges VALUES (?, ?)", params![name.as_str(), serde_json::to_string(deployment)?])?;
    let forget = "DELETE FROM gauge_state WHERE gauge = ? AND part NOT IN (SELECT value FROM json_each(?))";
    db.execute(forget, params![name.as_str(), serde_json::to_string(parts)?])?;
    Ok(())
}

pub fn remove(db: &Connection, name: &Name) -> Result<()> {
    Ok(db.execute("DELETE FROM gauges WHERE name = ?", [name.as_str()]).map(drop)?)
}

pub fn load(db: &Connection) -> Result<Vec<Signed>> {
    let mut all = db.prepare("SELECT deployment FROM gauges")?;
    all.query_and_then([], |row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?))?.collect()
}

pub fn save_state(db: &Connection, rows: &[Row]) -> Result<()> {
    let mut put = db.prepare_cached("REPLACE INTO gauge_state VALUES (?, ?, ?, ?)")?;
    let mut remove = db.prepare_cached("DELETE FROM gauge_state WHERE gauge = ? AND part = ? AND row = ?")?;
    for Row { gauge, part, row, json } in rows {
        match json {
            Some(json) => put.execute(params![gauge.as_str(), part, row, json])?,
            None => remove.execute(params![gauge.as_str(), part, row])?,
        };
    }
    Ok(())
}

pub fn load_state(db: &Connection, gauge: &Name, part: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let mut rows = db.prepare_cached("SELECT row, json FROM gauge_state WHERE gauge = ? AND part = ?")?;
    rows.query_and_then([gauge.as_str(), part], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
}
