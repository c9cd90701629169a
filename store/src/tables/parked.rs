//! The custodies that wait in the journal, and the time and the topics that each waits for.

use anyhow::Result;
use rusqlite::{OptionalExtension as _, params};
use wvm_types::Time;

use crate::{Reader, batch::Transaction};

impl Reader<'_> {
    /// When the first parked custody is due.
    pub fn next_wake(self) -> Result<Option<Time>> {
        let mut select = self.db.prepare_cached("SELECT min(wake) FROM parked")?;
        Ok(select.query_row([], |row| row.get::<_, Option<i64>>(0))?.map(Time::from_millis))
    }

    pub fn count_parked(self) -> Result<usize> {
        Ok(self.db.query_row("SELECT count(*) FROM parked", [], |row| row.get::<_, u32>(0))? as usize)
    }

    /// Up to `count` different topics that are waited on, of those that start with `prefix` and come after `after`.
    pub fn awaited_topics(self, prefix: &str, after: &str, count: usize) -> Result<Vec<String>> {
        let mut next = self.db.prepare_cached("SELECT topic FROM waits WHERE topic > ? ORDER BY topic LIMIT 1")?;
        let mut topics: Vec<String> = Vec::new();
        while topics.len() < count {
            let last = topics.last().map_or(after.max(prefix), String::as_str);
            match next.query_row([last], |row| row.get::<_, String>(0)).optional()? {
                Some(topic) if topic.starts_with(prefix) => topics.push(topic),
                _ => break,
            }
        }
        Ok(topics)
    }
}

impl Transaction<'_> {
    /// A record that has come since the position `seen` makes the custody due at once.
    pub fn park(&mut self, custody: &str, mut until: Time, topics: &[String], seen: i64) -> Result<()> {
        for topic in topics {
            self.execute("INSERT OR IGNORE INTO waits VALUES (?, ?)", [topic, custody])?;
            if self.reader().has_record_after(topic, seen)? {
                until = Time::default();
            }
        }
        let replaced = self.execute("DELETE FROM parked WHERE stay = ?", [custody])?;
        self.execute("INSERT INTO parked VALUES (?, ?)", params![custody, until.as_millis()])?;
        self.changes.parked += 1 - replaced as isize;
        self.changes.is_due_sooner = true;
        Ok(())
    }

    pub fn wake(&mut self, topic: &str) -> Result<()> {
        let sql = "UPDATE parked SET wake = 0 WHERE stay IN (SELECT stay FROM waits WHERE topic = ?)";
        if self.execute(sql, [topic])? > 0 {
            self.execute("DELETE FROM waits WHERE topic = ?", [topic])?;
            self.changes.is_due_sooner = true;
        }
        Ok(())
    }

    pub fn wake_all(&mut self) -> Result<()> {
        self.execute("UPDATE parked SET wake = 0", [])?;
        self.changes.is_due_sooner = true;
        self.changes.wakes_all = true;
        Ok(())
    }

    pub fn unpark(&mut self, count: u32) -> Result<()> {
        let mut delete = self.db.prepare_cached(
            "DELETE FROM parked WHERE stay IN (SELECT stay FROM parked WHERE wake <= ? ORDER BY wake LIMIT ?)
             RETURNING stay",
        )?;
        let keys: Vec<String> =
            delete.query_map(params![self.now.as_millis(), count], |row| row.get(0))?.collect::<Result<_, _>>()?;
        for key in &keys {
            self.execute("DELETE FROM waits WHERE stay = ?", [key])?;
        }
        self.changes.parked -= keys.len() as isize;
        self.changes.unparked.extend(keys);
        Ok(())
    }
}
