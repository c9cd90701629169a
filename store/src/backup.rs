//! Copies of a journal.

use std::{path::Path, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use wvm_types::Time;

use crate::{batch::Transaction, high_water, opening};

/// Writes the journal as it is at one moment, while the daemon goes on.
pub fn copy(journal: &Path, to: &Path) -> Result<()> {
    let db = opening::reader(journal, Arc::default())?;
    let verdict: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "it is damaged: {verdict}");
    db.execute("VACUUM INTO ?", [to.to_str().context("the path is not UTF-8")?])?;
    Ok(std::fs::File::open(to)?.sync_all()?)
}

/// Readies a copy to be moved to `journal`. All that it has in custody is put in doubt, and the count of that is given.
pub fn prepare_restore(copy: &Path, journal: &Path, now: Time) -> Result<usize> {
    let db = opening::writer(copy, Arc::default())?;
    let in_doubt = Transaction::new(&db, now).note_rollback("it was restored from a backup")?;
    opening::close(db)?;
    // The loss is recorded already, and the start is not to find it a second time.
    if high_water::path(journal).exists() {
        std::fs::remove_file(high_water::path(journal))?;
    }
    Ok(in_doubt)
}
