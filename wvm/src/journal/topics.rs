//! Topic records for runs. A topic record and the waking of the parked runs that wait for it share a commit.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension as _, params};
use wvm_types::{Blob, Time};
use wvm_worklet::topics::{RecordChange, TopicRecord};

use super::parked;

/// The keys and bodies of a topic's topic records whose keys start with `prefix`.
pub fn read(db: &Connection, topic: &str, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let mut select = db.prepare_cached(
        "SELECT key, body FROM mail WHERE topic = ?1 AND key >= ?2 AND key < ?2 || char(127) ORDER BY key",
    )?;
    select.query_and_then([topic, prefix], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
}

pub fn first(db: &Connection, topic: &str, prefix: &str) -> Result<Option<(String, Vec<u8>)>> {
    let mut select = db.prepare_cached(
        "SELECT key, body FROM mail WHERE topic = ?1 AND key >= ?2 AND key < ?2 || char(127) ORDER BY key LIMIT 1",
    )?;
    Ok(select.query_row([topic, prefix], |row| Ok((row.get(0)?, row.get(1)?))).optional()?)
}

/// The same topic records as [`read`] gives, with their last moments, but for those whose time has passed.
pub fn pack(db: &Connection, (topic, prefix): (&str, &str), now: Time) -> Result<Vec<(String, i64, Blob)>> {
    let mut select = db.prepare_cached(
        "SELECT key, keep_until, body FROM mail WHERE topic = ?1 AND key >= ?2 AND key < ?2 || char(127) AND keep_until >= ?3 ORDER BY key",
    )?;
    select
        .query_and_then(params![topic, prefix, now.as_millis()], |row| {
            Ok((row.get(0)?, row.get(1)?, row.get_ref(2)?.as_blob()?.into()))
        })?
        .collect()
}

/// How many such topic records there are, their bytes, and the last of their keys.
pub fn measure(db: &Connection, topic: &str, prefix: &str) -> Result<(usize, usize, Option<String>)> {
    let mut select = db.prepare_cached("SELECT count(*), total(length(body)), max(key) FROM mail WHERE topic = ?1 AND key >= ?2 AND key < ?2 || char(127)")?;
    Ok(select.query_row([topic, prefix], |row| {
        Ok((row.get::<_, u32>(0)? as usize, row.get::<_, f64>(1)? as usize, row.get(2)?))
    })?)
}

pub fn perform(db: &Connection, change: &RecordChange) -> Result<()> {
    match change {
        RecordChange::Put(topic_record) => replace(db, topic_record),
        RecordChange::Remove(topic, prefix) => {
            let mut delete =
                db.prepare_cached("DELETE FROM mail WHERE topic = ?1 AND key >= ?2 AND key < ?2 || char(127)")?;
            Ok(delete.execute([topic, prefix]).map(drop)?)
        }
    }
}

/// Keeps a topic record. If there is one of that topic and key already, that stands and its body is returned.
pub fn post(db: &Connection, topic_record: &TopicRecord) -> Result<Option<Vec<u8>>> {
    let earlier =
        read(db, &topic_record.topic, &topic_record.key)?.into_iter().find(|(key, _)| *key == topic_record.key);
    if earlier.is_none() {
        replace(db, topic_record)?;
    }
    Ok(earlier.map(|(_, body)| body))
}

pub fn replace(db: &Connection, TopicRecord { topic, key, body, keep_until }: &TopicRecord) -> Result<()> {
    let mut insert = db.prepare_cached("REPLACE INTO mail (topic, key, keep_until, body) VALUES (?, ?, ?, ?)")?;
    insert.execute(params![topic, key, keep_until.as_millis(), body])?;
    parked::wake(db, topic)
}

/// Wakes whoever waits on a topic, or is about to. The empty topic record is for a run that is being parked just now.
pub fn touch(db: &Connection, topic: &str, now: Time) -> Result<()> {
    let keep_until = now + wvm_types::Span::minutes(60);
    replace(db, &TopicRecord { topic: topic.into(), key: String::new(), body: Vec::new(), keep_until })
}

/// Every later topic record has a greater position than this.
pub fn position(db: &Connection) -> Result<i64> {
    Ok(db.prepare_cached("SELECT coalesce(max(position), 0) FROM mail")?.query_row([], |row| row.get(0))?)
}

pub fn has_after(db: &Connection, topic: &str, position: i64) -> Result<bool> {
    Ok(db.prepare_cached("SELECT 1 FROM mail WHERE topic = ? AND position > ?")?.exists(params![topic, position])?)
}

/// Forgets up to `count` whose time has passed, and says how many.
pub fn forget(db: &Connection, now: Time, count: u32) -> Result<usize> {
    let sql = "DELETE FROM mail WHERE position IN (SELECT position FROM mail WHERE keep_until < ? LIMIT ?)";
    Ok(db.execute(sql, params![now.as_millis(), count])?)
}
