//! The latest that this host knows of each run it has seen.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension as _, params};
use serde::{Deserialize, Serialize};
use wvm_types::{Name, Rate, RunId, Time};
use wvm_worklet::{Rank, Run, Situation, wire::Envelope};

use super::{
    pages::{self, Paged},
    parse,
};

/// A run at one moment.
#[derive(Clone)]
pub struct RunUpdate {
    pub summary: RunSummary,
    pub situation: Situation,
    pub envelope: Paged,
}

/// What a list of runs needs to know of each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunSummary {
    pub id: RunId,
    pub name: Name,
    pub launched: Time,
    pub rank: Rank,
    /// When it ended, or else the last moment at which it can be at work.
    pub over: Time,
}

impl RunSummary {
    pub fn is_final(&self) -> bool {
        self.rank.is_final()
    }
}

impl RunUpdate {
    pub fn of(run: &Run, situation: &Situation) -> Self {
        let over = run.ended().unwrap_or(run.last_moment());
        let summary = RunSummary {
            id: run.id,
            name: run.plan.name.clone(),
            launched: run.launched,
            rank: run.rank(situation),
            over,
        };
        Self { summary, situation: situation.clone(), envelope: Paged::of(run) }
    }
}

/// Whether this is as late as anything known of the run.
pub(super) fn list(db: &Connection, it: &RunSummary) -> Result<bool> {
    let mut upsert = db.prepare_cached(
        "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET rank = excluded.rank, over = excluded.over
         WHERE excluded.rank > rank OR excluded.rank = rank AND NOT ?6",
    )?;
    Ok(upsert.execute(params![
        it.id.to_string(),
        it.name.as_str(),
        it.launched.as_millis(),
        it.rank.0,
        it.over.as_millis(),
        it.is_final()
    ])? == 1)
}

/// Keeps news of a run, unless later news or its final report is here. Says whether it did.
pub fn record(db: &Connection, update: &RunUpdate) -> Result<bool> {
    let is_latest = list(db, &update.summary)?;
    if is_latest {
        let (id, situation) = (update.summary.id.to_string(), serde_json::to_string(&update.situation)?);
        db.prepare_cached("REPLACE INTO news VALUES (?, ?, ?)")?.execute(params![
            id,
            situation,
            update.envelope.store(db, update.summary.id)?
        ])?;
    }
    Ok(is_latest)
}

pub fn update(db: &Connection, id: RunId) -> Result<Option<(Situation, Envelope)>> {
    let mut select = db.prepare_cached("SELECT situation, envelope FROM news WHERE run = ?")?;
    let row = select
        .query_row([id.to_string()], |row| Ok((row.get::<_, String>(0)?, row.get::<_, Vec<u8>>(1)?)))
        .optional()?;
    row.map(|(situation, envelope)| {
        Ok((serde_json::from_str(&situation)?, pages::load(db, &id.to_string(), &envelope)?))
    })
    .transpose()
}

pub fn is_in_flight(db: &Connection, id: RunId, now: Time) -> Result<bool> {
    let mut select = db.prepare_cached("SELECT 1 FROM runs WHERE id = ?1 AND rank & ?2 != ?2 AND over > ?3")?;
    Ok(select.exists(params![id.to_string(), Rank::ENDED, now.as_millis()])?)
}

/// The latest launched first, from just before the run at `before`.
pub fn page(
    db: &Connection,
    (name, only_held): (Option<&Name>, bool),
    before: Option<(Time, RunId)>,
    count: usize,
) -> Result<Vec<RunSummary>> {
    let held =
        if only_held { "id IN (SELECT run FROM custody WHERE branch IS NULL AND resident IS NULL) AND" } else { "" };
    let mut select = db.prepare_cached(&format!(
        "SELECT id, name, launched, rank, over FROM runs WHERE {held} (launched, id) < (?1, ?2) AND (?3 IS NULL OR name = ?3)
         ORDER BY launched DESC, id DESC LIMIT ?4",
    ))?;
    let (time, id) = before.map_or((i64::MAX, String::new()), |(time, id)| (time.as_millis(), id.to_string()));
    let rows = select.query_and_then(params![time, id, name.map(Name::as_str), count as i64], |row| {
        Ok(RunSummary {
            id: parse(row.get_ref(0)?.as_str()?)?,
            name: parse(row.get_ref(1)?.as_str()?)?,
            launched: Time::from_millis(row.get(2)?),
            rank: Rank(row.get(3)?),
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
/// The budget goes by the launcher's clock, so that a delay does not count against it. Runs arrive in
/// any order, hence the stretches on both sides. The breaker goes by arrival, which nobody can backdate.
pub fn count_launch(db: &Connection, it: &Launch, now: Time) -> Result<Option<(&'static str, Rate)>> {
    let (run, at) = (it.run.to_string(), it.at.as_millis());
    if db.prepare_cached("SELECT 1 FROM launches WHERE run = ?")?.exists([&run])? {
        return Ok(None);
    }
    let mut of_key = db.prepare_cached(
        "SELECT max(total(at <= ?3), total(at >= ?3)) FROM launches
         WHERE rule = ?1 AND launcher_and_key = ?2 AND at > ?4 AND at < ?5",
    )?;
    let (from, until) = ((it.at - it.budget.per).as_millis(), (it.at + it.budget.per).as_millis());
    if of_key.query_row(params![it.rule, it.launcher_and_key, at, from, until], |row| row.get::<_, f64>(0))?
        >= it.budget.count.into()
    {
        return Ok(Some(("budget", it.budget)));
    }
    let mut of_rule = db.prepare_cached("SELECT count(*) FROM launches WHERE rule = ? AND arrived > ?")?;
    if of_rule.query_row(params![it.rule, (now - it.breaker.per).as_millis()], |row| row.get::<_, u32>(0))?
        >= it.breaker.count
    {
        return Ok(Some(("breaker", it.breaker)));
    }
    let mut insert = db.prepare_cached("INSERT INTO launches VALUES (?, ?, ?, ?, ?, ?)")?;
    insert.execute(params![run, it.rule, it.launcher_and_key, at, now.as_millis(), it.keep_until.as_millis()])?;
    Ok(None)
}

/// Forgets up to `count` runs that were over before `before`, and says how many.
pub fn forget(db: &Connection, before: Time, now: Time, count: u32) -> Result<usize> {
    db.execute("DELETE FROM launches WHERE keep_until < ?", [now.as_millis()])?;
    let old = "SELECT id FROM runs WHERE launched < ?1 AND over < ?1
               AND NOT EXISTS (SELECT 1 FROM custody WHERE stay > id AND stay < id || '0')
               ORDER BY launched, id LIMIT ?2";
    for table in ["news", "pages"] {
        db.execute(&format!("DELETE FROM {table} WHERE run IN ({old})"), params![before.as_millis(), count])?;
    }
    Ok(db.execute(&format!("DELETE FROM runs WHERE id IN ({old})"), params![before.as_millis(), count])?)
}
