//! The latest that this host knows of each run that it has seen.

use std::collections::BTreeSet;

use anyhow::Result;
use rusqlite::{Row, ToSql, params, types::Value as SqlValue};
use wvm_types::{Name, RunId, Time};
use wvm_worklet::{ChainedEnvelope, Rank, Run, Situation, Status, wire::Envelope};

use super::{between_commas, from_json, parse};
use crate::{Reader, batch::Transaction};

/// Which runs a list is to have. With `unfinished` or `ended` it has only those, and with neither it has all.
#[derive(Default)]
pub struct RunFilter {
    pub name: Option<Name>,
    pub name_part: Option<String>,
    pub since: Option<Time>,
    pub unfinished: Option<Unfinished>,
    pub ended: Option<Ended>,
}

/// The runs that ended with one of these statuses, and had a step on this host.
pub struct Ended {
    pub statuses: Vec<Status>,
    pub host: Option<Name>,
}

/// The runs in this host's custody, or that were when it was set aside, and these.
pub struct Unfinished {
    /// The runs that this origin has not seen end.
    pub origin: Name,
    pub others: Vec<RunId>,
}

/// A run at one moment.
#[derive(Clone)]
pub struct RunUpdate {
    pub summary: RunSummary,
    pub origin: Name,
    pub situation: Situation,
    pub envelope: ChainedEnvelope,
    ending: Option<Ending>,
}

/// The columns `status` and `hosts` of a run that has ended.
#[derive(Clone)]
pub(super) struct Ending {
    status: Status,
    hosts: String,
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
        let hosts = || BTreeSet::from_iter(run.visits().filter_map(|record| record.host.as_ref()));
        let ending = run.verdict().map(|status| Ending { status, hosts: between_commas(hosts()) });
        let envelope = run.chained_envelope();
        Self { summary, origin: run.origin.clone(), situation: situation.clone(), envelope, ending }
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

    /// How far a run has come, as far as this host knows.
    pub fn run_rank(self, id: RunId) -> Result<Option<Rank>> {
        let mut select = self.db.prepare_cached("SELECT rank FROM runs WHERE id = ?")?;
        select.query_and_then([id.to_string()], |row| Ok(Rank(row.get(0)?)))?.next().transpose()
    }

    /// A page of runs, the latest launched first, from just before the run at `before`.
    ///
    /// Only a run's report says whether it matches. A row that lacks a status or hosts is listed in case it does.
    pub fn runs(self, filter: &RunFilter, before: Option<(Time, RunId)>, count: usize) -> Result<Vec<RunSummary>> {
        let unfinished = "id IN (SELECT run FROM custody WHERE branch IS NULL AND resident IS NULL
                                 UNION SELECT run FROM losses WHERE source = 'custody'
                                 UNION SELECT id FROM runs WHERE unended_origin = :origin
                                 UNION SELECT value FROM json_each(:others))";
        let ended = format!(
            "rank & {0} = {0} AND coalesce(instr(:statuses, ',' || status || ','), 1) AND coalesce(instr(hosts, :host), 1)",
            Rank::ENDED
        );
        let among = match (&filter.unfinished, &filter.ended) {
            (None, None) => "true".into(),
            (Some(_), None) => unfinished.into(),
            (None, Some(_)) => ended,
            (Some(_), Some(_)) => format!("({ended} OR {unfinished})"),
        };
        let mut select = self.db.prepare_cached(&format!(
            "SELECT id, name, launched, rank, over FROM runs
             WHERE {among} AND (launched, id) < (:time, :id) AND launched >= :since
                 AND (:name IS NULL OR name = :name) AND instr(name, :part)
             ORDER BY launched DESC, id DESC LIMIT :count",
        ))?;
        let (time, id) = before.map_or((i64::MAX, String::new()), |(time, id)| (time.as_millis(), id.to_string()));
        let mut values: Vec<(&str, SqlValue)> = vec![
            (":time", time.into()),
            (":id", id.into()),
            (":since", filter.since.map_or(i64::MIN, Time::as_millis).into()),
            (":name", filter.name.as_ref().map(Name::to_string).into()),
            (":part", filter.name_part.clone().unwrap_or_default().into()),
            (":count", (count as i64).into()),
        ];
        if let Some(Unfinished { origin, others }) = &filter.unfinished {
            values.push((":origin", origin.to_string().into()));
            values.push((":others", serde_json::to_string(others)?.into()));
        }
        if let Some(Ended { statuses, host }) = &filter.ended {
            values.push((":statuses", between_commas(statuses).into()));
            values.push((":host", between_commas(host).into()));
        }
        let parameters = Vec::from_iter(values.iter().map(|(name, value)| (*name, value as &dyn ToSql)));
        let rows = select.query_and_then(&*parameters, |row| {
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

    /// The latest `count` runs that have left `me`, and for which it must answer. They are those that it launched and has not
    /// seen end, and those that may still be at work and whose origin and last known custodian are both `down`.
    pub fn runs_away(self, me: &Name, down: &[Name], now: Time, count: u32) -> Result<Vec<RunId>> {
        let mut select = self.db.prepare_cached(
            "WITH down AS (SELECT value FROM json_each(?2))
             SELECT id FROM (
                 SELECT id, launched FROM runs WHERE unended_origin = ?1
                 UNION ALL
                 SELECT id, launched FROM runs CROSS JOIN intact_news ON id = run
                 WHERE unended_origin IN down AND over > ?3 AND situation ->> 'custodian' IN down
             )
             WHERE NOT EXISTS (SELECT 1 FROM custody WHERE stay > id AND stay < id || '0' AND branch IS NULL AND resident IS NULL)
             ORDER BY launched DESC, id DESC LIMIT ?4",
        )?;
        let parameters = params![me.as_str(), serde_json::to_string(down)?, now.as_millis(), count];
        select.query_and_then(parameters, |row| parse(row, 0))?.collect()
    }
}

impl Transaction<'_> {
    /// Lists a run, and says whether this summary is as late as any that is known of it.
    pub(super) fn list_run(&self, summary: &RunSummary, origin: &Name, ending: Option<&Ending>) -> Result<bool> {
        let id = summary.id.to_string();
        let over = summary.over.as_millis();
        let unended_origin = (!summary.is_final()).then_some(origin.as_str());
        let (status, hosts) = ending.map(|ending| (ending.status.to_string(), &ending.hosts)).unzip();
        let changed = self.execute(
            "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, NULL, NULL)
             ON CONFLICT DO UPDATE SET rank = excluded.rank WHERE excluded.rank > rank OR excluded.rank = rank AND ?6 NOTNULL",
            params![id, summary.name.as_str(), summary.launched.as_millis(), summary.rank.0, over, unended_origin],
        )?;
        if changed == 1 {
            // These seldom change. Setting them in the statement above would write a page of their index at every commit.
            self.execute(
                "UPDATE runs SET (over, unended_origin, status, hosts) = (?2, ?3, ?4, ?5)
                 WHERE id = ?1 AND (over, unended_origin, status) IS NOT (?2, ?3, ?4)",
                params![id, over, unended_origin, status, hosts],
            )?;
        }
        Ok(changed == 1)
    }

    pub fn save_update(&mut self, update: &RunUpdate) -> Result<()> {
        let RunUpdate { summary, origin, situation, envelope, ending } = update;
        if self.list_run(summary, origin, ending.as_ref())? {
            self.execute(
                "INSERT INTO news VALUES (?1, ?2, ?3, checksum(?1, ?2, ?3))
                 ON CONFLICT DO UPDATE SET (situation, envelope, checksum) = (?2, ?3, excluded.checksum)",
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
