//! A copy of a host's state folder, made while its daemon runs; and putting one back.

use std::{fs, path::Path};

use anyhow::{Context as _, Result, ensure};
use wvm_fleet::{Credentials, clock, files::private_dir};
use wvm_store::backup;

use crate::{
    config::{HostFile, identity_dir},
    daemon::{JOURNAL_FILE, LOCK_FILE, MODULES_DIR},
    pidfile,
};

const AUTHORITY_FILE: &str = "authority.key";

/// The journal comes last, so a copy that has one is whole.
fn copy(from: &Path, to: &Path, finish: impl FnOnce(&Path) -> Result<usize>) -> Result<usize> {
    let draft = tempfile::tempdir_in(to)?;
    let (journal, drafted) = (from.join(JOURNAL_FILE), draft.path().join(JOURNAL_FILE));
    backup::copy(&journal, &drafted).with_context(|| format!("cannot copy {}", journal.display()))?;
    Credentials::load(&identity_dir(from))?.save(&identity_dir(to))?;
    private_dir(&to.join(MODULES_DIR))?;
    for entry in fs::read_dir(from.join(MODULES_DIR))? {
        let (entry, copy) = entry.map(|it| (it.path(), to.join(MODULES_DIR).join(it.file_name())))?;
        match fs::copy(&entry, &copy) {
            // The daemon has dropped it meanwhile.
            Err(why) if why.kind() == std::io::ErrorKind::NotFound => {}
            copied => copied.and_then(|_| fs::File::open(&copy)?.sync_all())?,
        }
    }
    let count = finish(&drafted)?;
    fs::rename(drafted, to.join(JOURNAL_FILE))?;
    fs::File::open(to)?.sync_all()?;
    Ok(count)
}

fn copy_key(from: &Path, to: &Path) -> Result<()> {
    wvm_fleet::files::write_private(to, &fs::read(from).with_context(|| format!("cannot read {}", from.display()))?)
}

pub fn create(file: &HostFile, to: &Path) -> Result<()> {
    ensure!(!to.exists(), "{} exists already: name a new folder", to.display());
    private_dir(to)?;
    file.authority.iter().try_for_each(|key| copy_key(key, &to.join(AUTHORITY_FILE)))?;
    copy(&file.state_dir, to, |_| Ok(0)).map(drop)
}

/// Says how many runs and residents are in doubt.
pub fn restore(file: &HostFile, from: &Path) -> Result<usize> {
    ensure!(from.join(JOURNAL_FILE).exists(), "{} is not a whole backup: it has no {JOURNAL_FILE}", from.display());
    let holder = Credentials::load(&identity_dir(from))?.signer.identity;
    ensure!(
        file.name.as_ref().is_none_or(|name| *name == holder.name),
        "the backup is that of {holder}, and the file that of {}",
        file.title()
    );
    private_dir(&file.state_dir)?;
    let _lock = pidfile::hold(&file.state_dir.join(LOCK_FILE))?;
    ensure!(
        ["", "-wal"].iter().all(|end| !file.state_dir.join(format!("{JOURNAL_FILE}{end}")).exists()),
        "{} has a journal, which is left as it is: move that folder away first",
        file.state_dir.display()
    );
    file.authority.iter().filter(|key| !key.exists()).try_for_each(|key| copy_key(&from.join(AUTHORITY_FILE), key))?;
    let journal = file.state_dir.join(JOURNAL_FILE);
    copy(from, &file.state_dir, |draft| backup::prepare_restore(draft, &journal, clock::now()))
}
