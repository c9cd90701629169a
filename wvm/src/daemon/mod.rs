//! `wvm serve`: the process of a host, from its lock file to its signals.

mod broker;
mod dialler;
mod host;
mod lines;
mod listener;
mod reconfiguring;
mod renewal;
mod settings;
mod system_clock;
mod telemetry;
mod transport;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};
use wvm_fleet::{Credentials, files::private_dir};

use self::{
    host::Daemon,
    settings::{COMMANDS_DIR, Fixed, Settings},
};
use crate::{
    config::{HostFile, HostSources},
    pidfile,
};

pub use listener::serve_plain;

/// Holds the daemon's process id, and is locked for as long as that runs.
pub const LOCK_FILE: &str = "daemon.pid";
pub const JOURNAL_FILE: &str = "journal.db";
pub const COMPILED_DIR: &str = "compiled";
pub const MODULES_DIR: &str = "modules";
/// How long changes that are under way may take to end, once the daemon is told to stop.
pub const STOP_GRACE: Duration = Duration::from_secs(30);
/// The graph takes no work while it waits for the fleet at the start, or for a disk that fails.
const SAVE_WINDOWS_WITHIN: Duration = Duration::from_secs(2);

/// Runs a host until SIGTERM, SIGINT or `orphaned`.
pub async fn serve(path: &Path, orphaned: impl Future<Output = ()>) -> Result<()> {
    let (mut hangup, mut terminate, mut interrupt) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // The usual soft limit of 1024 is below the limit on connections.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: files.current.max(files.maximum.map(|most| most.min(65_536))), ..files },
    );
    let sources = Arc::new(HostSources::read(path)?);
    let file = sources.load(&[])?;
    private_dir(&file.state_dir)?;
    let _lock = pidfile::hold(&file.state_dir.join(LOCK_FILE))?;
    if wvm_adapters::end_leftovers(&file.state_dir.join(COMMANDS_DIR))
        .context("cannot look for commands left running")?
    {
        warn!("killed the commands that were running when the daemon last stopped");
    }
    let credentials = Settings::certify(&file, None)?;
    let settings = Settings::new(file, sources, credentials, None)?;
    // The disk may be full, and then only `wvm check` knows less.
    settings.fixed.note_running().unwrap_or_else(|why| warn!("{why:#}"));
    let daemon = Box::pin(Daemon::start(settings)).await?;
    let node = &daemon.node;
    tell_systemd().unwrap_or_else(|why| warn!("cannot tell systemd that it is ready: {why}"));
    let mut orphaned = std::pin::pin!(orphaned);
    loop {
        tokio::select! {
            _ = hangup.recv() => {
                let refusal = Box::pin(daemon.reload(path)).await.err().map(|why| format!("{why:#}"));
                daemon.telemetry.note_reload(refusal.as_deref());
                match refusal {
                    None => info!("reloaded {}", path.display()),
                    Some(why) => error!("the reload was refused, and the earlier settings stay:\n{why}"),
                }
            }
            failure = node.env().task_failed() => bail!("{failure}. The daemon stops, and keeps all that it has committed"),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = &mut orphaned => {
                node.runs().stop();
                return Ok(());
            }
        }
    }
    node.runs().stop();
    info!("stopping");
    tokio::select! {
        () = node.runs().changes_ended() => {}
        () = tokio::time::sleep(STOP_GRACE) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if let count @ 1.. = node.runs().changes_under_way() {
        warn!("{count} changes are cut short, and will show as interrupted");
    }
    if !matches!(tokio::time::timeout(SAVE_WINDOWS_WITHIN, node.save_windows()).await, Ok(Ok(()))) {
        warn!("the latest samples of windows could not be saved");
    }
    if let Err(why) = node.journal().close().await {
        warn!("keep {JOURNAL_FILE}-wal together with {JOURNAL_FILE}, since it could not be folded in: {why:#}");
    }
    Ok(())
}

/// Refuses a file for what a reload would refuse it for. It gives a warning if it cannot read enough to tell.
pub fn check(file: &HostFile) -> Result<Option<String>> {
    let dir = file.identity_dir();
    if std::fs::read_dir(&file.state_dir).is_err_and(|why| why.kind() == std::io::ErrorKind::PermissionDenied) {
        return Ok(Some(
            "its name and labels are not checked against its certificate: run this as the daemon's user".into(),
        ));
    }
    if Credentials::exist_in(&dir) {
        file.check_identity(&Credentials::load(&dir)?)?;
        Fixed::of(file).check_against_running()?;
    }
    Ok(None)
}

/// For a unit with `Type=notify`, so that `systemctl start` returns once the host answers, or fails with it.
fn tell_systemd() -> std::io::Result<()> {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    std::os::unix::net::UnixDatagram::unbound()?.send_to(b"READY=1", socket).map(drop)
}
