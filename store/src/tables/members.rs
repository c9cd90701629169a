//! The members last known, so that a host finds its fleet again when its seeds have gone.

use anyhow::Result;
use rusqlite::params;
use wvm_types::{Name, Signed};

use super::{from_json, parse};
use crate::{Reader, batch::Transaction};

pub struct MemberRow {
    pub name: Name,
    /// The member record that the host itself signed.
    pub record: Signed,
    pub alive: bool,
}

impl Reader<'_> {
    pub fn members(self) -> Result<Vec<MemberRow>> {
        let mut select = self.db.prepare("SELECT name, card, alive FROM intact_members")?;
        let rows = select.query_and_then([], |row| {
            Ok(MemberRow { name: parse(row, 0)?, record: from_json(row, 1)?, alive: row.get(2)? })
        })?;
        rows.collect()
    }
}

impl Transaction<'_> {
    pub fn forget_member(&self, name: &Name) -> Result<()> {
        self.execute("DELETE FROM members WHERE name = ?", [name.as_str()]).map(drop)
    }

    pub fn save_members(&self, members: &[MemberRow]) -> Result<()> {
        for MemberRow { name, record, alive } in members {
            let sql = "REPLACE INTO members VALUES (?1, ?2, ?3, checksum(?1, ?2, ?3))";
            self.execute(sql, params![name.as_str(), serde_json::to_string(record)?, alive])?;
        }
        Ok(())
    }
}
