//! The runs that other hosts launched from a rule's template, counted against the rule's bounds.

use anyhow::Result;
use rusqlite::params;
use wvm_types::{Rate, RunId, Time};

use crate::{Conflict, batch::Transaction};

pub struct RuleLaunch {
    pub rule: String,
    pub launcher_and_key: String,
    pub run: RunId,
    /// When it was launched, by the launcher's clock.
    pub at: Time,
    pub budget: Rate,
    pub breaker: Rate,
    pub keep_until: Time,
}

impl Transaction<'_> {
    /// Counts a launch, unless it has been counted. It conflicts if it would break a bound.
    pub fn count_launch(&self, launch: &RuleLaunch) -> Result<()> {
        let RuleLaunch { rule, launcher_and_key, run, at, budget, breaker, keep_until } = launch;
        let run = run.to_string();
        if self.db.prepare_cached("SELECT 1 FROM launches WHERE run = ?")?.exists([&run])? {
            return Ok(());
        }
        let over = |bound, rate: &Rate| Err(Conflict::OverBudget { rule: rule.clone(), bound, rate: *rate }.into());
        if self.launches_of_key(launch)? >= budget.count {
            return over("budget", budget);
        }
        if self.arrivals_of_rule(launch)? >= breaker.count {
            return over("breaker", breaker);
        }
        self.execute(
            "INSERT INTO launches VALUES (?, ?, ?, ?, ?, ?)",
            params![run, rule, launcher_and_key, at.as_millis(), self.arrival()?.as_millis(), keep_until.as_millis()],
        )?;
        Ok(())
    }

    /// The budget goes by the launcher's clock, so that a delay does not count against it. Runs arrive in any order, so
    /// the fuller of the periods before and after this launch counts.
    fn launches_of_key(&self, launch: &RuleLaunch) -> Result<u32> {
        let mut select = self.db.prepare_cached(
            "SELECT max(count(*) FILTER (WHERE at <= ?3), count(*) FILTER (WHERE at >= ?3)) FROM launches
             WHERE rule = ?1 AND launcher_and_key = ?2 AND at > ?3 - ?4 AND at < ?3 + ?4",
        )?;
        let period = launch.budget.per.as_millis();
        let parameters = params![launch.rule, launch.launcher_and_key, launch.at.as_millis(), period];
        Ok(select.query_row(parameters, |row| row.get(0))?)
    }

    /// The breaker goes by arrival, which nobody can backdate.
    fn arrivals_of_rule(&self, launch: &RuleLaunch) -> Result<u32> {
        let mut select = self.db.prepare_cached("SELECT count(*) FROM launches WHERE rule = ? AND arrived > ?")?;
        Ok(select
            .query_row(params![launch.rule, (self.arrival()? - launch.breaker.per).as_millis()], |row| row.get(0))?)
    }

    pub fn forget_launches(&self) -> Result<()> {
        self.execute("DELETE FROM launches WHERE keep_until < ?", [self.now.as_millis()]).map(drop)
    }
}
