//! The runs, clones and residents in this host's custody.

use std::time::Duration;

use anyhow::Result;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};
use wvm_types::{Attributes, Blob, ClockStep, Name, Path, Query, RunId, Span, Time};
use wvm_worklet::{Rank, Run, custody::Phase, wire::Envelope};

use super::{from_json, parse, parse_or_null};
use crate::{Reader, RunSummary, RunUpdate, batch::Transaction};

/// One custody, as it is to be stored.
pub struct CustodyRow {
    /// A run that comes back before its last hand-over was acknowledged has two rows, so this is more than its id.
    pub key: String,
    /// The length of its trail when it arrived.
    pub leg: u32,
    /// The host that a clone is for.
    pub branch: Option<Name>,
    pub resident: Option<RunId>,
    pub profile: Option<ResidentProfile>,
    pub step: Option<String>,
    pub phase: Phase,
    /// The sum of the clock's steps that the times in `phase` allow for.
    pub clock_steps: ClockStep,
    pub set_back: Span,
    pub update: RunUpdate,
}

impl CustodyRow {
    /// The update of the run as a whole. A clone or a resident is not the run, and so has none.
    pub fn run_update(&self) -> Option<&RunUpdate> {
        Some(&self.update).filter(|_| self.branch.is_none() && self.resident.is_none())
    }
}

/// What is asked of a resident without opening its envelope.
#[derive(Clone, Serialize, Deserialize)]
pub struct ResidentProfile {
    /// Its name and attributes, with the certificate of the operator who answers for it.
    pub export: Option<(Path, Attributes, Blob)>,
    pub takes_messages: bool,
    pub may_move: bool,
    pub follow: Option<Query>,
}

impl ResidentProfile {
    pub fn of(run: &Run) -> Option<Self> {
        let step = run.resident_step()?;
        Some(Self {
            export: run.export().cloned().map(|(name, attributes)| (name, attributes, run.signer.certificate.clone())),
            takes_messages: step.jacket.wake.takes_messages(),
            may_move: step.range().is_some(),
            follow: step.jacket.follow.clone(),
        })
    }
}

/// One custody, as it was stored.
pub struct StoredCustody {
    pub leg: u32,
    pub branch: Option<Name>,
    pub resident: Option<RunId>,
    pub waiting_for: Option<String>,
    pub phase: Phase,
    pub clock_steps: ClockStep,
    pub set_back: Span,
    pub envelope: Envelope,
    /// Whether it is from a journal that has gone backwards, so that the run may have gone on since.
    pub is_restored: bool,
}

/// One custody, without its envelope.
pub struct CustodySummary {
    pub epoch: i64,
    pub branch: Option<Name>,
    pub resident: Option<RunId>,
    pub phase: Phase,
}

pub struct ResidentSummary {
    pub custody_key: String,
    pub profile: ResidentProfile,
    pub last_moment: Time,
}

pub struct ResidentRow {
    pub id: RunId,
    pub run: RunId,
    pub worklet: Name,
    pub step: String,
    pub waiting_for: Option<String>,
    pub phase: Phase,
    pub last_moment: Time,
    pub custody_key: String,
    pub profile: ResidentProfile,
}

impl Reader<'_> {
    /// The keys of the custodies that are not parked.
    pub fn active_custodies(self) -> Result<Vec<String>> {
        let mut select = self.db.prepare("SELECT stay FROM custody WHERE stay NOT IN (SELECT stay FROM parked)")?;
        select.query_and_then([], |row| Ok(row.get(0)?))?.collect()
    }

    /// Verifies the checksum of every custody, so that the next commit sets the damaged ones aside.
    pub fn check_custodies(self) -> Result<()> {
        Ok(self.db.query_row("SELECT count(*) FROM intact_custody", [], |_| Ok(()))?)
    }

    /// The outer error is the journal's. The inner one says why a row that is there cannot be decoded.
    pub fn custody(self, key: &str) -> Result<Option<Result<StoredCustody>>> {
        let mut select = self.db.prepare_cached(
            "SELECT leg, branch, resident, waiting_for, phase, clock_steps, run, envelope, stay IN restored, set_back
             FROM intact_custody WHERE stay = ?",
        )?;
        let decode = |row: &Row<'_>| {
            anyhow::Ok(StoredCustody {
                leg: row.get(0)?,
                branch: parse_or_null(row, 1)?,
                resident: parse_or_null(row, 2)?,
                waiting_for: row.get(3)?,
                phase: from_json(row, 4)?,
                clock_steps: ClockStep::from_millis(row.get(5)?),
                envelope: self.envelope(row.get_ref(6)?.as_str()?, row.get_ref(7)?.as_blob()?)?,
                is_restored: row.get(8)?,
                set_back: Span::of(Duration::from_millis(row.get::<_, i64>(9)?.unsigned_abs())),
            })
        };
        match select.query([key])?.next()?.map(decode) {
            Some(Err(why)) if matches!(why.downcast_ref(), Some(rusqlite::Error::SqliteFailure(..))) => Err(why),
            decoded => Ok(decoded),
        }
    }

    /// The copies of a run that are in custody here, but for those that a backup brought back.
    pub fn custodies_of(self, run: RunId) -> Result<Vec<CustodySummary>> {
        let mut select = self.db.prepare_cached(
            "SELECT stay, branch, resident, phase FROM intact_custody
             WHERE stay > ?1 AND stay < ?1 || '0' AND stay NOT IN restored",
        )?;
        let rows = select.query_and_then([run.to_string()], |row| {
            Ok(CustodySummary {
                epoch: Run::epoch_of_custody(row.get_ref(0)?.as_str()?),
                branch: parse_or_null(row, 1)?,
                resident: parse_or_null(row, 2)?,
                phase: from_json(row, 3)?,
            })
        })?;
        rows.collect()
    }

    /// Up to `count` residents in the order of their ids, starting at `from`.
    pub fn residents(self, run: Option<RunId>, from: Option<RunId>, count: usize) -> Result<Vec<ResidentRow>> {
        let mut select = self.db.prepare_cached(
            "SELECT resident, run, name, step, waiting_for, phase, over, stay, profile
             FROM intact_custody JOIN runs ON id = run
             WHERE resident >= ?1 AND (?2 IS NULL OR run = ?2) ORDER BY resident LIMIT ?3",
        )?;
        let from = from.map(|id| id.to_string()).unwrap_or_default();
        let rows = select.query_and_then(params![from, run.map(|id| id.to_string()), count as i64], |row| {
            Ok(ResidentRow {
                id: parse(row, 0)?,
                run: parse(row, 1)?,
                worklet: parse(row, 2)?,
                step: row.get(3)?,
                waiting_for: row.get(4)?,
                phase: from_json(row, 5)?,
                last_moment: Time::from_millis(row.get(6)?),
                custody_key: row.get(7)?,
                profile: from_json(row, 8)?,
            })
        })?;
        rows.collect()
    }

    pub fn resident(self, id: RunId) -> Result<Option<ResidentSummary>> {
        let sql = "SELECT stay, profile, over FROM intact_custody JOIN runs ON id = run WHERE resident = ?";
        let decode = |row: &Row<'_>| {
            Ok(ResidentSummary {
                custody_key: row.get(0)?,
                profile: from_json(row, 1)?,
                last_moment: Time::from_millis(row.get(2)?),
            })
        };
        self.db.prepare_cached(sql)?.query_and_then([id.to_string()], decode)?.next().transpose()
    }

    /// The residents that export a name, each with the number of its latest move.
    pub fn exporters(self) -> Result<Vec<(RunId, u32, ResidentProfile)>> {
        let mut select = self.db.prepare_cached(
            "SELECT resident, coalesce(phase ->> '$.working.abode.moves', 0), profile
             FROM intact_custody WHERE profile ->> 'export' IS NOT NULL",
        )?;
        select.query_and_then([], |row| Ok((parse(row, 0)?, row.get(1)?, from_json(row, 2)?)))?.collect()
    }
}

impl Transaction<'_> {
    pub fn save_custody(&self, row: &CustodyRow) -> Result<()> {
        let RunUpdate { summary, origin, situation, envelope, .. } = &row.update;
        // A row that is there is updated and not replaced, which spares a page of the key's index.
        self.execute(
            "INSERT INTO custody VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10,
                 checksum(?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12), ?11, ?12)
             ON CONFLICT DO UPDATE
             SET (run, leg, branch, resident, step, waiting_for, phase, envelope, profile, checksum, clock_steps, set_back)
                 = (?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, excluded.checksum, ?11, ?12)",
            params![
                row.key,
                summary.id.to_string(),
                row.leg,
                row.branch.as_ref().map(Name::as_str),
                row.resident.map(|id| id.to_string()),
                row.step,
                situation.waiting_for,
                serde_json::to_string(&row.phase)?,
                self.save_pages(summary.id, envelope)?,
                row.profile.as_ref().map(serde_json::to_string).transpose()?,
                row.clock_steps.as_millis(),
                row.set_back.as_millis(),
            ],
        )?;
        if row.run_update().is_some() {
            // Only a report that is stored ranks as final, since nothing replaces that.
            let rank = Rank(summary.rank.0 - i64::from(summary.is_final()));
            self.list_run(&RunSummary { rank, ..summary.clone() }, origin, None)?;
        }
        Ok(())
    }

    pub fn release_custody(&mut self, row: &CustodyRow) -> Result<()> {
        self.execute("DELETE FROM custody WHERE stay = ?", [&row.key])?;
        row.run_update().map_or(Ok(()), |update| self.save_update(update))
    }

    /// Puts every custody in doubt, since its run may have gone on after this journal's time. Gives how many there are.
    pub(super) fn doubt_all_custody(&self) -> Result<usize> {
        self.db.execute_batch("DELETE FROM parked; DELETE FROM waits; DELETE FROM restored")?;
        self.execute("INSERT INTO restored SELECT stay FROM custody", [])
    }

    pub fn clear_restored(&self, key: &str) -> Result<()> {
        self.execute("DELETE FROM restored WHERE stay = ?", [key]).map(drop)
    }
}
