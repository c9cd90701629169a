//! The fleet's gauges, and what their parts remember on this host.

use anyhow::Result;
use rusqlite::params;
use wvm_types::{Name, Signed};

use super::from_json;
use crate::{Reader, batch::Transaction};

/// One row of the state of a gauge's part. Without `json`, the row is to be removed.
pub struct StateRow {
    pub gauge: Name,
    pub part: String,
    pub row: String,
    pub json: Option<Vec<u8>>,
}

impl Reader<'_> {
    pub fn gauges(self) -> Result<Vec<Signed>> {
        self.db.prepare("SELECT deployment FROM intact_gauges")?.query_and_then([], |row| from_json(row, 0))?.collect()
    }

    /// The name and the JSON of each row of a part's state.
    pub fn gauge_state(self, gauge: &Name, part: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let mut select =
            self.db.prepare_cached("SELECT row, json FROM intact_gauge_state WHERE gauge = ? AND part = ?")?;
        select.query_and_then([gauge.as_str(), part], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }
}

impl Transaction<'_> {
    pub fn save_gauge(&self, name: &Name, signed: &Signed, parts: &[String]) -> Result<()> {
        let save = "REPLACE INTO gauges VALUES (?1, ?2, checksum(?1, ?2))";
        self.execute(save, params![name.as_str(), serde_json::to_string(signed)?])?;
        let forget = "DELETE FROM gauge_state WHERE gauge = ? AND part NOT IN (SELECT value FROM json_each(?))";
        self.execute(forget, params![name.as_str(), serde_json::to_string(parts)?]).map(drop)
    }

    pub fn remove_gauge(&self, name: &Name) -> Result<()> {
        self.execute("DELETE FROM gauges WHERE name = ?", [name.as_str()]).map(drop)
    }

    pub fn save_gauge_state(&self, rows: &[StateRow]) -> Result<()> {
        let mut put =
            self.db.prepare_cached("REPLACE INTO gauge_state VALUES (?1, ?2, ?3, ?4, checksum(?1, ?2, ?3, ?4))")?;
        let mut remove = self.db.prepare_cached("DELETE FROM gauge_state WHERE gauge = ? AND part = ? AND row = ?")?;
        for StateRow { gauge, part, row, json } in rows {
            match json {
                Some(json) => put.execute(params![gauge.as_str(), part, row, json])?,
                None => remove.execute(params![gauge.as_str(), part, row])?,
            };
        }
        Ok(())
    }
}
