//! The latest that this host knows of each run that it has seen.

use std::sync::Arc;

use anyhow::Result;
use rusqlite::{Row, params};
use wvm_types::{Name, RunId, Time};
use wvm_worklet::{Rank, Run, Situation, wire::Envelope};

use super::{from_json, pages::PagedEnvelope, parse};
use crate::{Reader, batch::Transaction};

/// A run at one moment.
#[derive(Clone)]
pub struct RunUpdate {
    pub summary: RunSummary,
    pub situation: Situation,
    pub envelope: Arc<PagedEnvelope>,
}

/// What a list of runs needs to know of each.
#[derive(Clone, Debug)]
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
        let summary = RunSummary {
            id: run.id,
            name: run.plan.name.clone(),
            launched: run.launched,
            rank: run.rank(situation),
            over: run.ended().unwrap_or(run.last_moment()),
        };
        Self { summary, situation: situation.clone(), envelope: PagedEnvelope::of(run) }
    }
}

impl Reader<'_> {
    pub fn run_update(self, id: RunId) -> Result<Option<(Situation, Envelope)>> {
        let id = id.to_string();
        let decode = |row: &Row<'_>| Ok((from_json(row, 0)?, self.envelope(&id, row.get_ref(1)?.as_blob()?)?));
        let mut select = self.db.prepare_cached("SELECT situation, envelope FROM intact_news WHERE run = ?")?;
        select.query_and_then([&id], decode)?.next().transpose()
    }

    pub fn is_in_flight(self, id: RunId, now: Time) -> Result<bool> {
        let mut select =
            self.db.prepare_cached("SELECT 1 FROM runs WHERE id = ?1 AND rank & ?2 != ?2 AND over > ?3")?;
        Ok(select.exists(params![id.to_string(), Rank::ENDED, now.as_millis()])?)
    }

    /// A page of runs, the latest launched first, from just before the run at `before`. With `only_held` it has only
    /// those that are in this host's custody, or were when that was set aside.
    pub fn runs(
        self,
        name: Option<&Name>,
        only_held: bool,
        before: Option<(Time, RunId)>,
        count: usize,
    ) -> Result<Vec<RunSummary>> {
        let held = "id IN (SELECT run FROM custody WHERE branch IS NULL AND resident IS NULL
                           UNION SELECT run FROM losses WHERE source = 'custody') AND";
        let held = if only_held { held } else { "" };
        let mut select = self.db.prepare_cached(&format!(
            "SELECT id, name, launched, rank, over FROM runs
             WHERE {held} (launched, id) < (?1, ?2) AND (?3 IS NULL OR name = ?3) ORDER BY launched DESC, id DESC LIMIT ?4",
        ))?;
        let (time, id) = before.map_or((i64::MAX, String::new()), |(time, id)| (time.as_millis(), id.to_string()));
        let rows = select.query_and_then(params![time, id, name.map(Name::as_str), count as i64], |row| {
            Ok(RunSummary {
                id: parse(row, 0)?,
                name: parse(row, 1)?,
                launched: Time::from_millis(row.get(2)?),
                rank: Rank(row.get(3)?),
                over: Time::from_millis(row.get(4)?),
            })
        })?;
        rows.collect()
    }
}

impl Transaction<'_> {
    /// Lists a run, and says whether this summary is as late as any that is known of it.
    pub(super) fn list_run(&self, summary: &RunSummary) -> Result<bool> {
        let changed = self.execute(
            "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5)
             ON CONFLICT DO UPDATE SET rank = excluded.rank, over = excluded.over
             WHERE excluded.rank > rank OR excluded.rank = rank AND NOT ?6",
            params![
                summary.id.to_string(),
                summary.name.as_str(),
                summary.launched.as_millis(),
                summary.rank.0,
                summary.over.as_millis(),
                summary.is_final()
            ],
        )?;
        Ok(changed == 1)
    }

    pub fn save_update(&mut self, RunUpdate { summary, situation, envelope }: &RunUpdate) -> Result<()> {
        if self.list_run(summary)? {
            self.execute(
                "REPLACE INTO news VALUES (?1, ?2, ?3, checksum(?1, ?2, ?3))",
                params![
                    summary.id.to_string(),
                    serde_json::to_string(situation)?,
                    self.save_pages(summary.id, envelope)?
                ],
            )?;
            self.changes.has_kept_update = true;
        }
        Ok(())
    }

    /// Forgets up to `count` runs that were over before `before`, and says how many went.
    pub fn forget_runs(&self, before: Time, count: u32) -> Result<usize> {
        let old = "SELECT id FROM runs WHERE launched < ?1 AND over < ?1
                   AND NOT EXISTS (SELECT 1 FROM custody WHERE stay > id AND stay < id || '0')
                   ORDER BY launched, id LIMIT ?2";
        for table in ["news", "pages"] {
            self.execute(&format!("DELETE FROM {table} WHERE run IN ({old})"), params![before.as_millis(), count])?;
        }
        self.execute(&format!("DELETE FROM runs WHERE id IN ({old})"), params![before.as_millis(), count])
    }
}
