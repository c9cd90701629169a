//! The runs in this host's custody, and the latest that it knows of each run it has seen.

use anyhow::Result;
use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension as _, params};
use serde::{Deserialize, Serialize};
use wvm_types::{Name, Rate, RunId, Time};
use wvm_worklet::{Run, Situation, custody::Phase};

use super::parse;

/// A run at one moment.
#[derive(Clone)]
pub struct News {
    pub heading: Heading,
    pub situation: Situation,
    pub envelope: Bytes,
}

/// What a list of runs needs to know of each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heading {
    pub id: RunId,
    pub name: Name,
    pub launched: Time,
    pub rank: i64,
    /// When it ended, or else the last moment at which it can be at work.
    pub over: Time,
}

impl Heading {
    pub fn is_final(&self) -> bool {
        self.rank == i64::MAX
    }
}

impl News {
    pub fn of(run: &Run, situation: &Situation) -> Self {
        let over = run.verdict().and(run.trail.last()).map_or(run.last_moment(), |last| last.ended);
        let heading = Heading {
            id: run.id,
            name: run.plan.name.clone(),
            launched: run.launched,
            rank: run.rank(situation),
            over,
        };
        Self { heading, situation: situation.clone(), envelope: run.envelope().encode().into() }
    }
}

/// One stay of a run on this host.
pub struct Stay {
    pub leg: u32,
    pub phase: Phase,
    pub news: News,
}

pub fn hold(db: &Connection, stay: &Stay) -> Result<()> {
    let (id, phase) = (stay.news.heading.id.to_string(), serde_json::to_string(&stay.phase)?);
    db.prepare_cached("REPLACE INTO custody VALUES (?, ?, ?, ?)")?.execute(params![
        id,
        stay.leg,
        phase,
        &stay.news.envelope[..]
    ])?;
    list(db, &stay.news.heading).map(drop)
}

pub fn release(db: &Connection, stay: &Stay) -> Result<()> {
    let id = stay.news.heading.id.to_string();
    db.prepare_cached("DELETE FROM custody WHERE run = ? AND leg = ?")?.execute(params![id, stay.leg])?;
    record(db, &stay.news)
}

/// The leg, phase and envelope of each run in custody, as they were stored.
pub fn held(db: &Connection) -> Result<Vec<(u32, String, Vec<u8>)>> {
    let mut all = db.prepare("SELECT leg, phase, envelope FROM custody")?;
    all.query_and_then([], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?.collect()
}

/// Whether this is as late as anything known of the run.
fn list(db: &Connection, it: &Heading) -> Result<bool> {
    let mut upsert = db.prepare_cached(
        "INSERT INTO runs VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET rank = excluded.rank, over = excluded.over
         WHERE excluded.rank >= rank",
    )?;
    Ok(upsert.execute(params![
        it.id.to_string(),
        it.name.as_str(),
        it.launched.as_millis(),
        it.rank,
        it.over.as_millis()
    ])? == 1)
}

/// Keeps news of a run, unless later news is here.
pub fn record(db: &Connection, news: &News) -> Result<()> {
    if list(db, &news.heading)? {
        let (id, situation) = (news.heading.id.to_string(), serde_json::to_string(&news.situation)?);
        db.prepare_cached("REPLACE INTO news VALUES (?, ?, ?)")?.execute(params![id, situation, &news.envelope[..]])?;
    }
    Ok(())
}

pub fn news(db: &Connection, id: RunId) -> Result<Option<(Situation, Bytes)>> {
    let mut select = db.prepare_cached("SELECT situation, envelope FROM news WHERE run = ?")?;
    let row = select
        .query_row([id.to_string()], |row| Ok((row.get::<_, String>(0)?, row.get::<_, Vec<u8>>(1)?)))
        .optional()?;
    row.map(|(situation, envelope)| Ok((serde_json::from_str(&situation)?, envelope.into()))).transpose()
}

pub fn is_in_flight(db: &Connection, id: RunId, now: Time) -> Result<bool> {
    let mut select = db.prepare_cached("SELECT 1 FROM runs WHERE id = ? AND rank < ? AND over > ?")?;
    Ok(select.exists(params![id.to_string(), i64::MAX, now.as_millis()])?)
}

/// The latest launched first, from just before the run at `before`.
pub fn page(db: &Connection, name: Option<&Name>, before: Option<(Time, RunId)>, count: usize) -> Result<Vec<Heading>> {
    let mut select = db.prepare_cached(
        "SELECT id, name, launched, rank, over FROM runs WHERE (launched, id) < (?1, ?2) AND (?3 IS NULL OR name = ?3)
         ORDER BY launched DESC, id DESC LIMIT ?4",
    )?;
    let (time, id) = before.map_or((i64::MAX, String::new()), |(time, id)| (time.as_millis(), id.to_string()));
    let rows = select.query_and_then(params![time, id, name.map(Name::as_str), count as i64], |row| {
        Ok(Heading {
            id: parse(row.get_ref(0)?.as_str()?)?,
            name: parse(row.get_ref(1)?.as_str()?)?,
            launched: Time::from_millis(row.get(2)?),
            rank: row.get(3)?,
            over: Time::from_millis(row.get(4)?),
        })
    })?;
    rows.collect()
}

/// A run that another host launched from a rule's template.
pub struct Launch {
    pub rule: String,
    pub launcher_and_key: String,
    pub run: RunId,
    pub at: Time,
    pub budget: Rate,
    pub breaker: Rate,
    pub keep_until: Time,
}

/// Counts a launch, or else gives the bound that it would break.
///
/// Runs arrive in any order, so the stretch after it is looked at as well as the one before.
pub fn count_launch(db: &Connection, launch: &Launch) -> Result<Option<(&'static str, Rate)>> {
    let (run, at) = (launch.run.to_string(), launch.at.as_millis());
    if db.prepare_cached("SELECT 1 FROM launches WHERE rule = ? AND at = ? AND run = ?")?.exists(params![
        launch.rule,
        at,
        run
    ])? {
        return Ok(None);
    }
    let mut count = db.prepare_cached(
        "SELECT max(total(at <= ?2), total(at >= ?2)) FROM launches
         WHERE rule = ?1 AND at > ?2 - ?3 AND at < ?2 + ?3 AND (?4 IS NULL OR launcher_and_key = ?4)",
    )?;
    for (bound, rate, key) in
        [("budget", launch.budget, Some(&launch.launcher_and_key)), ("breaker", launch.breaker, None)]
    {
        let per = i64::try_from(rate.per.duration().as_millis())?;
        if count.query_row(params![launch.rule, at, per, key], |row| row.get::<_, f64>(0))? >= f64::from(rate.count) {
            return Ok(Some((bound, rate)));
        }
    }
    let mut insert = db.prepare_cached("INSERT INTO launches VALUES (?, ?, ?, ?, ?)")?;
    insert.execute(params![launch.rule, at, run, launch.launcher_and_key, launch.keep_until.as_millis()])?;
    Ok(None)
}

/// Forgets up to `count` runs that were over before `before`, and says how many.
pub fn forget(db: &Connection, before: Time, now: Time, count: u32) -> Result<usize> {
    db.execute("DELETE FROM launches WHERE keep_until < ?", [now.as_millis()])?;
    let old = "SELECT id FROM runs WHERE launched < ?1 AND over < ?1 AND id NOT IN (SELECT run FROM custody)
               ORDER BY launched, id LIMIT ?2";
    db.execute(&format!("DELETE FROM news WHERE run IN ({old})"), params![before.as_millis(), count])?;
    Ok(db.execute(&format!("DELETE FROM runs WHERE id IN ({old})"), params![before.as_millis(), count])?)
}
