//! The runs, clones and residents in this host's custody.

use anyhow::Result;
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};
use wvm_types::{Attributes, Blob, Name, Path, Query, RunId, Time};
use wvm_worklet::{Rank, Run, custody::Phase, wire::Envelope};

use super::{
    pages, parse,
    runs::{self, RunSummary, RunUpdate},
};

/// One stay of a run on this host.
pub struct Stay {
    pub key: String,
    pub leg: u32,
    pub branch: Option<Name>,
    pub resident: Option<RunId>,
    pub profile: Option<Profile>,
    pub step: Option<String>,
    pub phase: Phase,
    pub update: RunUpdate,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    /// With the certificate of the operator who answers for it.
    pub export: Option<(Path, Attributes, Blob)>,
    pub takes_messages: bool,
    pub may_move: bool,
    pub follow: Option<Query>,
}

impl Profile {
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

impl Stay {
    /// A clone or a resident is not the run, so it makes no news of it.
    pub fn whole(&self) -> Option<&RunUpdate> {
        Some(&self.update).filter(|_| self.branch.is_none() && self.resident.is_none())
    }
}

pub fn hold(db: &Connection, stay: &Stay) -> Result<()> {
    let RunUpdate { summary, situation, envelope } = &stay.update;
    db.prepare_cached("REPLACE INTO custody VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
        stay.key,
        summary.id.to_string(),
        stay.leg,
        stay.branch.as_ref().map(Name::as_str),
        stay.resident.map(|id| id.to_string()),
        stay.step,
        situation.waiting_for,
        serde_json::to_string(&stay.phase)?,
        envelope.store(db, summary.id)?,
        stay.profile.as_ref().map(serde_json::to_string).transpose()?,
    ])?;
    if stay.whole().is_some() {
        // Only a report that is stored ranks as final, since nothing replaces that.
        runs::list(db, &RunSummary { rank: Rank(summary.rank.0 - i64::from(summary.is_final())), ..summary.clone() })?;
    }
    Ok(())
}

pub fn release(db: &Connection, stay: &Stay) -> Result<()> {
    db.prepare_cached("DELETE FROM custody WHERE stay = ?")?.execute([&stay.key])?;
    stay.whole().into_iter().try_for_each(|update| runs::record(db, update).map(drop))
}

/// A stay as it was stored.
pub struct Stored {
    pub leg: u32,
    pub branch: Option<Name>,
    pub resident: Option<RunId>,
    pub waiting_for: Option<String>,
    pub phase: Phase,
    pub envelope: Envelope,
}

/// The stays that are not parked.
pub fn active(db: &Connection) -> Result<Vec<String>> {
    let mut select = db.prepare("SELECT stay FROM custody WHERE stay NOT IN (SELECT stay FROM parked)")?;
    select.query_and_then([], |row| Ok(row.get(0)?))?.collect()
}

pub fn load(db: &Connection, stay: &str) -> Result<Stored> {
    let mut select = db.prepare_cached(
        "SELECT leg, branch, resident, waiting_for, phase, run, envelope FROM custody WHERE stay = ?",
    )?;
    select.query_row([stay], |row| {
        let read = || {
            Ok(Stored {
                leg: row.get(0)?,
                branch: row.get_ref(1)?.as_str_or_null()?.map(parse).transpose()?,
                resident: row.get_ref(2)?.as_str_or_null()?.map(parse).transpose()?,
                waiting_for: row.get(3)?,
                phase: serde_json::from_str(row.get_ref(4)?.as_str()?)?,
                envelope: pages::load(db, row.get_ref(5)?.as_str()?, row.get_ref(6)?.as_blob()?)?,
            })
        };
        Ok(read())
    })?
}

pub struct Resident {
    pub id: RunId,
    pub run: RunId,
    pub worklet: Name,
    pub step: String,
    pub waiting_for: Option<String>,
    pub phase: Phase,
    pub last_moment: Time,
    pub stay: String,
    pub profile: Profile,
}

/// Up to `count` residents by their ids, starting at `from`.
pub fn residents(db: &Connection, run: Option<RunId>, from: Option<RunId>, count: usize) -> Result<Vec<Resident>> {
    let mut select = db.prepare_cached(
        "SELECT resident, run, name, step, waiting_for, phase, over, stay, profile FROM custody JOIN runs ON id = run
         WHERE resident >= ?1 AND (?2 IS NULL OR run = ?2) ORDER BY resident LIMIT ?3",
    )?;
    let (run, from) = (run.map(|id| id.to_string()), from.map(|id| id.to_string()).unwrap_or_default());
    let rows = select.query_and_then(params![from, run, count as i64], |row| {
        Ok(Resident {
            id: parse(row.get_ref(0)?.as_str()?)?,
            run: parse(row.get_ref(1)?.as_str()?)?,
            worklet: parse(row.get_ref(2)?.as_str()?)?,
            step: row.get(3)?,
            waiting_for: row.get(4)?,
            phase: serde_json::from_str(row.get_ref(5)?.as_str()?)?,
            last_moment: Time::from_millis(row.get(6)?),
            stay: row.get(7)?,
            profile: serde_json::from_str(row.get_ref(8)?.as_str()?)?,
        })
    })?;
    rows.collect()
}

/// The stay and the profile of a resident, if it is here.
pub fn resident(db: &Connection, id: RunId) -> Result<Option<(String, Profile, Time)>> {
    let mut select =
        db.prepare_cached("SELECT stay, profile, over FROM custody JOIN runs ON id = run WHERE resident = ?")?;
    let read = |row: &rusqlite::Row<'_>| {
        Ok((row.get(0)?, serde_json::from_str(row.get_ref(1)?.as_str()?)?, Time::from_millis(row.get(2)?)))
    };
    select.query_and_then([id.to_string()], read)?.next().transpose()
}

/// The residents that export a name, each with the number of its latest move.
pub fn exporters(db: &Connection) -> Result<Vec<(RunId, u32, Profile)>> {
    let mut select = db.prepare_cached(
        "SELECT resident, coalesce(phase ->> '$.working.abode.moves', 0), profile FROM custody WHERE profile ->> 'export' IS NOT NULL",
    )?;
    select
        .query_and_then([], |row| {
            Ok((parse(row.get_ref(0)?.as_str()?)?, row.get(1)?, serde_json::from_str(row.get_ref(2)?.as_str()?)?))
        })?
        .collect()
}
