//! The stays that wait in the journal, and what each waits for.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension as _, params};
use wvm_types::Time;

use super::topics;

/// `seen` is the position of the topic records from before the stay last looked. A topic record since then wakes it at once.
pub fn park(db: &Connection, stay: &str, (mut until, topics): (Time, &[String]), seen: i64) -> Result<()> {
    for topic in topics {
        db.prepare_cached("INSERT OR IGNORE INTO waits VALUES (?, ?)")?.execute([topic, stay])?;
        if topics::has_after(db, topic, seen)? {
            until = Time::default();
        }
    }
    db.prepare_cached("REPLACE INTO parked VALUES (?, ?)")?.execute(params![stay, until.as_millis()])?;
    Ok(())
}

/// Makes those that wait on a topic due.
pub fn wake(db: &Connection, topic: &str) -> Result<()> {
    let mut update =
        db.prepare_cached("UPDATE parked SET wake = 0 WHERE stay IN (SELECT stay FROM waits WHERE topic = ?)")?;
    if update.execute([topic])? > 0 {
        db.prepare_cached("DELETE FROM waits WHERE topic = ?")?.execute([topic])?;
    }
    Ok(())
}

pub fn wake_all(db: &Connection) -> Result<()> {
    Ok(db.execute("UPDATE parked SET wake = 0", []).map(drop)?)
}

pub fn next_wake(db: &Connection) -> Result<Option<Time>> {
    let mut select = db.prepare_cached("SELECT min(wake) FROM parked")?;
    Ok(select.query_row([], |row| row.get::<_, Option<i64>>(0))?.map(Time::from_millis))
}

/// Takes out up to `count` that are due. From then on, a restart resumes them.
pub fn take_due(db: &Connection, now: Time, count: u32) -> Result<Vec<String>> {
    let mut delete = db.prepare_cached(
        "DELETE FROM parked WHERE stay IN (SELECT stay FROM parked WHERE wake <= ? ORDER BY wake LIMIT ?) RETURNING stay",
    )?;
    let stays: Vec<String> =
        delete.query_map(params![now.as_millis(), count], |row| row.get(0))?.collect::<Result<_, _>>()?;
    for stay in &stays {
        db.prepare_cached("DELETE FROM waits WHERE stay = ?")?.execute([stay])?;
    }
    Ok(stays)
}

pub fn count(db: &Connection) -> Result<usize> {
    Ok(db.query_row("SELECT count(*) FROM parked", [], |row| row.get::<_, u32>(0))? as usize)
}

/// Up to `count` different topics that are waited on, of those that start with `prefix` and come after `after`.
pub fn topics(db: &Connection, prefix: &str, after: &str, count: usize) -> Result<Vec<String>> {
    let mut next = db.prepare_cached("SELECT topic FROM waits WHERE topic > ? ORDER BY topic LIMIT 1")?;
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
