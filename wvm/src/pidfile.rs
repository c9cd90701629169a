//! A file with a process's id, locked while that runs, so that a stale one never names another process.

use std::{
    fs::File,
    io::Write as _,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

const POLL: Duration = Duration::from_millis(10);

/// Makes this process the holder until the file is dropped.
pub fn hold(path: &Path) -> Result<File> {
    let options = File::options().write(true).create(true).truncate(false).open(path);
    let mut file = options.with_context(|| format!("cannot open {}", path.display()))?;
    // Whoever only looks holds the lock for a moment.
    for _ in 0..20 {
        if file.try_lock().is_ok() {
            // Written over what is there, which takes no room on a full disk.
            let pid = format!("{}\n", std::process::id());
            file.write_all(pid.as_bytes()).and_then(|()| file.set_len(pid.len() as u64))?;
            return Ok(file);
        }
        std::thread::sleep(POLL);
    }
    let pid = holder(path).map_or(0, Pid::as_raw_pid);
    bail!("{} is in use by process {pid}: stop that first", wvm_author::files::folder_of(path).display())
}

pub fn holder(path: &Path) -> Option<Pid> {
    let file = File::open(path).ok().filter(|file| file.try_lock_shared().is_err())?;
    Pid::from_raw(std::io::read_to_string(file).ok()?.trim().parse().ok()?)
}

/// Sends `signal` to each holder and waits until they have gone. Those left after `grace` are killed.
pub async fn stop(paths: &[impl AsRef<Path>], signal: Signal, grace: Duration) -> Result<usize> {
    let holders = || paths.iter().filter_map(|path| holder(path.as_ref())).collect::<Vec<Pid>>();
    let count = holders().len();
    for (signal, patience) in [(signal, grace), (Signal::KILL, Duration::from_secs(5))] {
        for pid in holders() {
            let _ = kill_process(pid, signal);
        }
        let start = Instant::now();
        while start.elapsed() < patience {
            if holders().is_empty() {
                return Ok(count);
            }
            tokio::time::sleep(POLL).await;
        }
    }
    bail!("process {} cannot be stopped", holders().first().map_or(0, |pid| pid.as_raw_pid()))
}

/// Ends when the holder of `lifeline` has gone, however it went. Without one it never ends.
pub async fn outlive(lifeline: Option<&Path>) {
    let Some(path) = lifeline else { return std::future::pending().await };
    let (gone, told) = tokio::sync::oneshot::channel::<()>();
    let file = File::open(path);
    std::thread::spawn(move || (file.and_then(|file| file.lock_shared()), drop(gone)));
    let _ = told.await;
}
