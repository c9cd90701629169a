//! The keys of things that may happen only once, each with the answer that it got.

use anyhow::Result;
use rusqlite::{OptionalExtension as _, params};
use wvm_types::Time;

use crate::{Conflict, Reader, batch::Transaction};

impl Reader<'_> {
    /// The answer that was kept when the key was claimed, if it has been.
    pub fn claimed(self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut select = self.db.prepare_cached("SELECT answer FROM once WHERE key = ?")?;
        Ok(select.query_row([key], |row| row.get(0)).optional()?)
    }
}

impl Transaction<'_> {
    pub fn claim(&self, key: String, answer: &[u8], keep_until: Time) -> Result<()> {
        if let Some(answer) = self.reader().claimed(&key)? {
            return Err(Conflict::Claimed { key, answer }.into());
        }
        self.execute("INSERT INTO once VALUES (?, ?, ?)", params![key, answer, keep_until.as_millis()]).map(drop)
    }

    pub fn unclaim(&self, key: &str) -> Result<()> {
        self.execute("DELETE FROM once WHERE key = ?", [key]).map(drop)
    }

    pub fn forget_claims(&self, count: u32) -> Result<usize> {
        let sql = "DELETE FROM once WHERE key IN (SELECT key FROM once WHERE keep_until < ? LIMIT ?)";
        self.execute(sql, params![self.now.as_millis(), count])
    }
}
