//! The one row about the journal itself: its position, and the steps of this host's clock.

use anyhow::Result;
use rusqlite::Row;
use wvm_types::{ClockStep, Incarnation, Time};

use crate::{Reader, batch::Transaction, high_water::Position};

/// The row that each probe has in a journal that has gone backwards, until the probe has seen to that.
pub const RESTORED_ROW: &str = "restored";

fn position(row: &Row<'_>) -> rusqlite::Result<Position> {
    Ok(Position { journal: row.get(0)?, commits: row.get(1)? })
}

impl Reader<'_> {
    pub(crate) fn position(self) -> Result<Position> {
        Ok(self.db.prepare_cached("SELECT id, commits FROM journal")?.query_row([], position)?)
    }

    pub fn incarnation(self) -> Result<Incarnation> {
        Ok(Incarnation(self.position()?.journal.cast_unsigned()))
    }

    /// The sum of all the steps that this host's clock has been seen to take.
    pub fn clock_steps(self) -> Result<ClockStep> {
        let mut select = self.db.prepare_cached("SELECT clock_steps FROM journal")?;
        Ok(ClockStep::from_millis(select.query_row([], |row| row.get(0))?))
    }
}

impl Transaction<'_> {
    /// Makes a journal that has gone backwards a new incarnation, which is random unless it is given. All that it has in
    /// custody is put in doubt, and the count of that is returned.
    pub fn reincarnate(&self, incarnation: Option<Incarnation>) -> Result<usize> {
        self.execute("UPDATE journal SET id = coalesce(?, random())", [incarnation.map(|it| it.0.cast_signed())])?;
        self.execute(
            "REPLACE INTO gauge_state SELECT DISTINCT gauge, part, ?1, ?2, checksum(gauge, part, ?1, ?2)
             FROM gauge_state WHERE part LIKE 'probe/%'",
            rusqlite::params![RESTORED_ROW, b"{}"],
        )?;
        self.doubt_all_custody()
    }

    pub fn advance_position(&self) -> Result<Position> {
        self.execute("UPDATE journal SET commits = commits + 1", [])?;
        self.reader().position()
    }

    /// The time of arrival to give a row, by the clock as the journal knows it. A batch may come just before or after the
    /// one that notes a step, and its rows must be moved by that step exactly once.
    pub fn arrival(&self) -> Result<Time> {
        let known = self.reader().clock_steps()?;
        Ok(self.now + (known - self.clock_steps.unwrap_or(known)))
    }

    /// Moves the times of arrival with the clock. A custody moves its own times when it is next woken.
    pub fn set_clock_steps(&self, total: ClockStep) -> Result<()> {
        let step = (total - self.reader().clock_steps()?).as_millis();
        self.execute("UPDATE journal SET clock_steps = ?", [total.as_millis()])?;
        self.execute("UPDATE launches SET arrived = arrived + ?", [step])?;
        // Events are found by their arrival, which must not run backwards. Moved forwards, they would pass for later
        // than the launches of runs, which are signed and stay as they are.
        if step < 0 {
            self.execute("UPDATE events SET arrived = arrived + ?", [step])?;
        }
        Ok(())
    }
}
