//! Records under topics, such as a run's cancellation. A record and the waking of those who wait for it share a commit.

use anyhow::Result;
use rusqlite::{OptionalExtension as _, params};
use wvm_types::{Blob, RunId, Span, Time, limits};
use wvm_worklet::topics::{self, TopicRecord};

use crate::{Conflict, Reader, batch::Transaction};

/// How long the empty record of a touch is kept. It matters only to a run that is being parked at that moment.
const TOUCH_KEPT: Span = Span::minutes(60);

/// The SQL for the records of the topic `?1` whose keys start with `?2`.
macro_rules! with_prefix {
    ($before:literal, $after:literal) => {
        concat!($before, " WHERE topic = ?1 AND key >= ?2 AND key < ?2 || char(127) ", $after)
    };
}

impl Reader<'_> {
    /// The keys and bodies of a topic's records whose keys start with `prefix`, in the order of the keys.
    pub fn records(self, topic: &str, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let mut select = self.db.prepare_cached(with_prefix!("SELECT key, body FROM intact_mail", "ORDER BY key"))?;
        select.query_and_then([topic, prefix], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }

    /// The same for the records that were put after `position`, each with its own position and in that order.
    pub fn records_after(self, topic: &str, prefix: &str, position: i64) -> Result<Vec<(i64, String, Vec<u8>)>> {
        let mut select = self.db.prepare_cached(with_prefix!(
            "SELECT position, key, body FROM intact_mail WHERE position IN (SELECT position FROM mail",
            "AND +position > ?3) ORDER BY position"
        ))?;
        select
            .query_and_then(params![topic, prefix, position], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?
            .collect()
    }

    pub fn has_records(self, topic: &str) -> Result<bool> {
        Ok(self.db.prepare_cached("SELECT 1 FROM mail WHERE topic = ?")?.exists([topic])?)
    }

    pub fn first_record(self, topic: &str, prefix: &str) -> Result<Option<(String, Vec<u8>)>> {
        let sql = with_prefix!("SELECT key, body FROM intact_mail", "ORDER BY key LIMIT 1");
        let mut select = self.db.prepare_cached(sql)?;
        Ok(select.query_row([topic, prefix], |row| Ok((row.get(0)?, row.get(1)?))).optional()?)
    }

    /// The records whose time has not passed, each with its `keep_until`, as a resident's snapshot has them.
    pub fn live_records(self, topic: &str, prefix: &str, now: Time) -> Result<Vec<(String, i64, Blob)>> {
        let sql = with_prefix!("SELECT key, keep_until, body FROM intact_mail", "AND keep_until >= ?3 ORDER BY key");
        let mut select = self.db.prepare_cached(sql)?;
        let rows = select.query_and_then(params![topic, prefix, now.as_millis()], |row| {
            Ok((row.get(0)?, row.get(1)?, row.get_ref(2)?.as_blob()?.into()))
        })?;
        rows.collect()
    }

    /// The keys of up to `count` of a topic's records whose time has not passed, each with that time, the latest first.
    pub fn record_times(self, topic: &str, now: Time, count: u32) -> Result<Vec<(String, Time)>> {
        let mut select = self.db.prepare_cached(
            "SELECT key, keep_until FROM mail WHERE topic = ? AND keep_until > ? ORDER BY keep_until DESC, key LIMIT ?",
        )?;
        let rows = select.query_and_then(params![topic, now.as_millis(), count], |row| {
            Ok((row.get(0)?, Time::from_millis(row.get(1)?)))
        })?;
        rows.collect()
    }

    /// The keys and bodies of the first `count` records that were put under a topic.
    pub fn oldest_records(self, topic: &str, count: usize) -> Result<Vec<(String, Vec<u8>)>> {
        let mut select = self.db.prepare_cached(
            "SELECT key, body FROM intact_mail
             WHERE position IN (SELECT position FROM mail WHERE topic = ? ORDER BY position LIMIT ?) ORDER BY position",
        )?;
        select.query_and_then(params![topic, count as i64], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }

    pub fn count_messages(self, resident: RunId) -> Result<usize> {
        Ok(self.mailbox(resident)?.messages)
    }

    fn mailbox(self, resident: RunId) -> Result<Mailbox> {
        let sql = with_prefix!("SELECT count(*), total(length(body)), max(key) FROM mail", "");
        let mut select = self.db.prepare_cached(sql)?;
        Ok(select.query_row([&topics::resident(resident), topics::MESSAGES], |row| {
            let last_key: Option<String> = row.get(2)?;
            let last_number = last_key.and_then(|key| key.split('/').nth(1)?.parse::<u64>().ok());
            Ok(Mailbox {
                messages: row.get::<_, u32>(0)? as usize,
                bytes: row.get::<_, f64>(1)? as usize,
                next_number: last_number.map_or(0, |last| last.saturating_add(1)),
            })
        })?)
    }

    /// Every later record has a greater position than this.
    pub fn record_position(self) -> Result<i64> {
        let mut select = self.db.prepare_cached("SELECT coalesce(max(position), 0) FROM mail")?;
        Ok(select.query_row([], |row| row.get(0))?)
    }

    pub(super) fn has_record_after(self, topic: &str, position: i64) -> Result<bool> {
        let mut select = self.db.prepare_cached("SELECT 1 FROM mail WHERE topic = ? AND position > ?")?;
        Ok(select.exists(params![topic, position])?)
    }
}

/// The messages that wait for one resident.
struct Mailbox {
    messages: usize,
    bytes: usize,
    next_number: u64,
}

impl Transaction<'_> {
    pub fn add_record(&mut self, record: &TopicRecord) -> Result<()> {
        // A key sorts before all the longer keys that start with it.
        match self.reader().first_record(&record.topic, &record.key)? {
            Some((key, body)) if key == record.key => Err(Conflict::Record { key, body }.into()),
            _ => self.put_record(record),
        }
    }

    pub fn put_record(&mut self, TopicRecord { topic, key, body, keep_until }: &TopicRecord) -> Result<()> {
        self.execute(
            "REPLACE INTO mail (topic, key, keep_until, body, checksum) VALUES (?1, ?2, ?3, ?4, checksum(?1, ?2, ?3, ?4))",
            params![topic, key, keep_until.as_millis(), body],
        )?;
        self.note_topic(topic);
        self.wake(topic)
    }

    pub fn remove_records(&mut self, topic: String, prefix: &str) -> Result<()> {
        self.execute(with_prefix!("DELETE FROM mail", ""), [&topic, prefix])?;
        self.note_topic(&topic);
        Ok(())
    }

    pub fn keep_latest_records(&self, topic: &str, count: u32) -> Result<()> {
        let sql = "DELETE FROM mail WHERE position IN
                   (SELECT position FROM mail WHERE topic = ? ORDER BY keep_until DESC, key LIMIT -1 OFFSET ?)";
        self.execute(sql, params![topic, count]).map(drop)
    }

    pub(super) fn note_topic(&mut self, topic: &str) {
        if self.changes.topics.last().is_none_or(|last| last != topic) {
            self.changes.topics.push(topic.to_owned());
        }
    }

    pub fn touch(&mut self, topic: String) -> Result<()> {
        self.put_record(&TopicRecord { topic, key: String::new(), body: Vec::new(), keep_until: self.now + TOUCH_KEPT })
    }

    pub fn queue_message(&mut self, resident: RunId, receipt: String, body: Vec<u8>, keep_until: Time) -> Result<()> {
        let mailbox = self.reader().mailbox(resident)?;
        if mailbox.messages >= limits::MAILBOX || mailbox.bytes + body.len() > limits::MAILBOX_BYTES {
            return Err(Conflict::MailboxFull.into());
        }
        let topic = topics::resident(resident);
        let key = format!("{}{:020}/{receipt}", topics::MESSAGES, mailbox.next_number);
        self.put_record(&TopicRecord { topic: topic.clone(), key, body, keep_until })?;
        self.put_record(&TopicRecord { topic, key: receipt, body: Vec::new(), keep_until })
    }

    pub fn forget_records(&self, count: u32) -> Result<usize> {
        let sql = "DELETE FROM mail WHERE position IN (SELECT position FROM mail WHERE keep_until < ? LIMIT ?)";
        self.execute(sql, params![self.now.as_millis(), count])
    }
}
