//! The fleet's incidents. Every host has them all.

use std::collections::BTreeSet;

use anyhow::Result;
use rusqlite::params;
use wvm_incidents::{IncidentId, Record, Subject};
use wvm_types::{Name, Time};

use super::{between_commas, from_json};
use crate::{Reader, batch::Transaction};

/// Which incidents a list or a tally is of.
#[derive(Clone, Default)]
pub struct IncidentFilter {
    pub is_open: bool,
    pub needs_person: bool,
    /// Those that were open at any time since this.
    pub since: Option<Time>,
    pub host: Option<Name>,
}

#[derive(Default)]
pub struct IncidentTally {
    pub count: usize,
    pub open: usize,
    pub needing_person: usize,
    /// Those that the open ones concern.
    pub hosts: BTreeSet<Name>,
    /// How long each that was repaired with no person's help took, the quickest first.
    pub repairs_ms: Vec<i64>,
}

impl IncidentFilter {
    /// The end of a query, which takes `since` and `host` as its first two parameters.
    fn clauses(&self) -> String {
        let among = match self.is_open || self.needs_person {
            true => "INDEXED BY open_incidents WHERE closed IS NULL",
            false => "INDEXED BY incidents_by_time WHERE true",
        };
        let needs = if self.needs_person { "AND needs_person" } else { "" };
        format!("FROM incidents {among} {needs} AND coalesce(closed >= ?1, true) AND instr(hosts, ?2)")
    }

    fn parameters(&self) -> (i64, String) {
        (self.since.map_or(i64::MIN, Time::as_millis), between_commas(&self.host))
    }
}

impl Reader<'_> {
    fn incident_records(self, ids: &str, parameters: impl rusqlite::Params) -> Result<Vec<Record>> {
        let sql = format!("SELECT json FROM intact_incidents WHERE id IN ({ids}) ORDER BY opened DESC, id DESC");
        self.db.prepare_cached(&sql)?.query_and_then(parameters, |row| from_json(row, 0))?.collect()
    }

    pub fn incident(self, id: IncidentId) -> Result<Option<Record>> {
        Ok(self.incident_records("?", [id.to_string()])?.pop())
    }

    /// The latest first.
    pub fn open_incidents_of(self, subject: &Subject) -> Result<Vec<Record>> {
        let ids = "SELECT id FROM incidents WHERE subject = ? AND closed IS NULL";
        self.incident_records(ids, [serde_json::to_string(subject)?])
    }

    /// A page of incidents, the latest opened first, from just before the one at `before`.
    pub fn incidents(
        self,
        filter: &IncidentFilter,
        before: Option<(Time, IncidentId)>,
        count: usize,
    ) -> Result<Vec<Record>> {
        let ids = format!(
            "SELECT id {} AND (opened, id) < (?3, ?4) ORDER BY opened DESC, id DESC LIMIT ?5",
            filter.clauses()
        );
        let (since, host) = filter.parameters();
        let (time, id) = before.map_or((i64::MAX, String::new()), |(time, id)| (time.as_millis(), id.to_string()));
        self.incident_records(&ids, params![since, host, time, id, count as i64])
    }

    pub fn tally_incidents(self, filter: &IncidentFilter) -> Result<IncidentTally> {
        let sql = format!("SELECT closed IS NULL, needs_person, repair_ms, hosts {}", filter.clauses());
        let mut select = self.db.prepare_cached(&sql)?;
        let mut rows = select.query(filter.parameters())?;
        let mut tally = IncidentTally::default();
        while let Some(row) = rows.next()? {
            tally.count += 1;
            if row.get(0)? {
                tally.open += 1;
                for host in row.get_ref(3)?.as_str()?.split(',').filter(|host| !host.is_empty()) {
                    tally.hosts.insert(host.parse().map_err(anyhow::Error::msg)?);
                }
            }
            tally.needing_person += usize::from(row.get::<_, bool>(1)?);
            tally.repairs_ms.extend(row.get::<_, Option<i64>>(2)?);
        }
        tally.repairs_ms.sort();
        Ok(tally)
    }

    /// Up to `count` of the incidents that time alone may have changed by now.
    pub fn due_incidents(self, now: Time, count: usize) -> Result<Vec<Record>> {
        self.incident_records("SELECT id FROM incidents WHERE due <= ? LIMIT ?", [now.as_millis(), count as i64])
    }

    pub fn next_incident_due(self) -> Result<Option<Time>> {
        let mut select = self.db.prepare_cached("SELECT min(due) FROM incidents WHERE due IS NOT NULL")?;
        Ok(select.query_row([], |row| row.get::<_, Option<i64>>(0))?.map(Time::from_millis))
    }
}

impl Transaction<'_> {
    pub fn save_incident(&self, record: &Record) -> Result<()> {
        let incident = record.incident(self.now);
        let hosts = between_commas(&incident.hosts);
        self.execute(
            "REPLACE INTO incidents VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, checksum(?1, ?9), ?9)",
            params![
                incident.id.to_string(),
                serde_json::to_string(record.subject())?,
                incident.opened.as_millis(),
                incident.closed.map(Time::as_millis),
                incident.needs_person,
                incident.ms_to_repair.filter(|_| incident.repaired_alone),
                record.due(self.now).map(Time::as_millis),
                hosts,
                serde_json::to_string(record)?,
            ],
        )
        .map(drop)
    }

    pub fn forget_incidents(&self, closed_before: Time, count: u32) -> Result<usize> {
        let sql = "DELETE FROM incidents WHERE id IN (SELECT id FROM incidents WHERE closed < ? LIMIT ?)";
        self.execute(sql, params![closed_before.as_millis(), count])
    }
}
