//! The signed bindings of the name tree.

use anyhow::Result;
use wvm_types::Signed;

use super::from_json;
use crate::{Reader, batch::Transaction};

impl Reader<'_> {
    pub fn bindings(self) -> Result<Vec<Signed>> {
        self.db.prepare("SELECT signed FROM intact_bindings")?.query_and_then([], |row| from_json(row, 0))?.collect()
    }
}

impl Transaction<'_> {
    pub fn save_binding(&self, key: &str, signed: &Signed) -> Result<()> {
        let sql = "REPLACE INTO bindings VALUES (?1, ?2, checksum(?1, ?2))";
        self.execute(sql, [key, &serde_json::to_string(signed)?]).map(drop)
    }

    pub fn remove_binding(&self, key: &str) -> Result<()> {
        self.execute("DELETE FROM bindings WHERE key = ?", [key]).map(drop)
    }
}
