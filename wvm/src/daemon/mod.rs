//! `wvm serve`: starts the parts of a host, reloads them and stops them.

mod api;
mod calls;
mod commits;
mod gauges;
mod health;
mod listener;
mod modules;
mod names;
mod node;
mod notifier;
mod peers;
mod renewal;
mod runs;
mod schemas;
mod settings;
mod stock;
mod stores;
mod supervisor;
mod telemetry;
mod upkeep;
mod view;

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use parking_lot::RwLock;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tracing::{error, info, warn};
use wvm_fleet::{Links, Member, MemberFlags, Membership, Swim, clock, files::private_dir};
use wvm_registry::Registry;
use wvm_sandbox::Sandbox;
use wvm_store::{MemberRow, Store};
use wvm_worklet::{
    Verifier,
    topics::{DRAIN, MAINTENANCE},
};

use self::{
    gauges::{Gauges, Inbox},
    notifier::Notifier,
    runs::ParkedRuns,
    settings::{COMMANDS_DIR, Fixed, Settings},
};
use crate::{
    builtin::{STD, STD_DIGEST},
    config::HostFile,
    pidfile,
};

pub(crate) use node::Node;
pub use {api::openapi, listener::serve_plain};

/// Holds the daemon's process id, and is locked for as long as that runs.
pub const LOCK_FILE: &str = "daemon.pid";
pub const JOURNAL_FILE: &str = "journal.db";
pub const MODULES_DIR: &str = "modules";
/// How long changes that are under way may take to end, once the daemon is told to stop.
pub const STOP_GRACE: Duration = Duration::from_secs(30);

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
    let file = HostFile::load(path)?;
    private_dir(&file.state_dir)?;
    let _lock = pidfile::hold(&file.state_dir.join(LOCK_FILE))?;
    if wvm_adapters::end_leftovers(&file.state_dir.join(COMMANDS_DIR))
        .context("cannot look for commands left running")?
    {
        warn!("killed the commands that were running when the daemon last stopped");
    }
    let node = start(Settings::new(file, None)?).await?;
    tell_systemd().unwrap_or_else(|why| warn!("cannot tell systemd that it is ready: {why}"));
    let mut orphaned = std::pin::pin!(orphaned);
    loop {
        tokio::select! {
            _ = hangup.recv() => {
                let refusal = reload(&node, path).await.err().map(|why| format!("{why:#}"));
                *node.refused_reload.write() = refusal.as_ref().and_then(|why| why.lines().next()).map(str::to_owned);
                match refusal {
                    None => info!("reloaded {}", path.display()),
                    Some(why) => error!("the reload was refused, and the earlier settings stay:\n{why}"),
                }
            }
            failure = node.tasks.failed() => bail!("{failure}, so the daemon stops. Its next start resumes all that was committed"),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = &mut orphaned => {
                node.stopping.cancel();
                return Ok(());
            }
        }
    }
    node.stopping.cancel();
    info!("stopping");
    node.changing.close();
    tokio::select! {
        () = node.changing.wait() => {}
        () = tokio::time::sleep(STOP_GRACE) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if !node.changing.is_empty() {
        warn!("{} changes are cut short, and will show as interrupted", node.changing.len());
    }
    if let Err(why) = node.store.close().await {
        warn!("keep {JOURNAL_FILE}-wal together with {JOURNAL_FILE}, since it could not be folded in: {why:#}");
    }
    Ok(())
}

/// For a unit with `Type=notify`, so that `systemctl start` returns once the host answers, or fails with it.
fn tell_systemd() -> std::io::Result<()> {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    std::os::unix::net::UnixDatagram::unbound()?.send_to(b"READY=1", socket).map(drop)
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

async fn start(settings: Settings) -> Result<Arc<Node>> {
    let (Fixed { listen, address, state_dir, ingest, listeners, telemetry, .. }, credentials) =
        (&settings.fixed, settings.credentials.clone());
    let (name, trust) = (credentials.signer.identity.name.clone(), credentials.trust.clone());
    let fleet_listener = bind(*listen).await?;
    let ingest_listener = futures_util::future::OptionFuture::from(ingest.map(bind)).await.transpose()?;
    let telemetry_listener = futures_util::future::OptionFuture::from(telemetry.map(bind)).await.transpose()?;
    let listeners = futures_util::future::try_join_all(listeners.iter().copied().map(schemas::Listener::bind)).await?;
    let (gauges, inbox) = Gauges::new();
    let notifier = Arc::<Notifier>::default();
    let parked = Arc::<ParkedRuns>::default();
    let store = Store::open(&state_dir.join(JOURNAL_FILE), clock::now(), {
        let (notifier, parked, outbox) = (notifier.clone(), parked.clone(), gauges.outbox.clone());
        move |changes| {
            notifier.on_commit(changes);
            parked.on_commit(changes);
            outbox.count(&changes.outbox);
        }
    })?;
    let initial_clock_steps = store.read(|journal| journal.clock_steps())?;
    clock::resume(initial_clock_steps);
    let is_draining = store.read(|journal| journal.first_record(DRAIN, DRAIN))?.is_some();
    let registry = Registry::open(&state_dir.join(MODULES_DIR)).context("cannot open the cache of modules")?;
    // Runs and gauges name `std` by its digest, and must still find it after an upgrade has brought another.
    if !registry.has(&STD_DIGEST) {
        registry.write(*STD_DIGEST, STD.clone()).await.unwrap_or_else(|why| warn!("{why}"));
    }
    let (links, table) = (Arc::new(Links::new(&credentials)?), Arc::new(Membership::new(trust.revocations.clone())));
    for MemberRow { record, alive, .. } in store.read(|journal| journal.members())? {
        if let Ok(member) = Member::open(record, alive, &trust) {
            table.update(member);
        }
    }
    info!(host = %name, %listen, "serving as {address}");
    let swim = Swim::start(
        (credentials.signer, trust.clone()),
        (address.clone(), settings.peers.clone(), MemberFlags { draining: is_draining, ..settings.flags.clone() }),
        table.clone(),
        links.clone(),
    );
    let (spans, unsent) = tokio::sync::mpsc::channel(telemetry::SPANS_WAITING);
    let node = Arc::new(Node {
        verifier: Verifier::new(trust.clone()),
        sandbox: Sandbox::new(usize::MAX).map_err(anyhow::Error::msg)?,
        settings: RwLock::new(Arc::new(settings)),
        members: table,
        _std: registry.pin(*STD_DIGEST),
        active: Arc::default(),
        locks: Default::default(),
        junction_slots: Default::default(),
        tasks: Default::default(),
        full_disk: Default::default(),
        asked: Default::default(),
        started: clock::steady(),
        is_draining: is_draining.into(),
        prefetch_hints: Default::default(),
        names: Default::default(),
        schemas: Default::default(),
        revoked: Default::default(),
        refused_reload: Default::default(),
        metrics: Default::default(),
        spans,
        stopping: Default::default(),
        changing: Default::default(),
        name,
        trust,
        store,
        notifier,
        parked,
        initial_clock_steps,
        registry,
        links,
        swim,
        gauges,
    });
    node.sandbox.compile_apart(node.settings().limits.compile_time);
    node.restore_gauges()?;
    if let Some(nats) = &node.settings().fixed.nats {
        Box::pin(node.connect_broker(nats)).await.context("cannot use the broker")?;
    }
    node.restore_outbox()?;
    node.restore_names()?;
    node.recover()?;
    // Only now, when all that is needed has been pinned.
    set_budgets(&node);
    node.touch(MAINTENANCE).await.unwrap_or_else(|why| error!("{why:#}"));
    start_services(&node, inbox);
    let tasks = &node.tasks;
    tasks.spawn_service(
        "the fleet's listener",
        listener::serve_fleet(node.clone(), fleet_listener, api::fleet_router(node.clone())),
    );
    for listener in listeners {
        tasks.spawn_service("a listener", listener.serve(node.clone()));
    }
    if let Some(listener) = ingest_listener {
        tasks.spawn_service("the ingest listener", serve_plain(listener, api::ingest_router(node.clone())));
    }
    if let Some(listener) = telemetry_listener {
        tasks.spawn_service("the metrics' listener", serve_plain(listener, telemetry::router(node.clone())));
    }
    tasks.spawn_service("exporting spans", node.clone().export_spans(unsent));
    Ok(node)
}

fn start_services(node: &Arc<Node>, inbox: Inbox) {
    let tasks = &node.tasks;
    let swim = node.swim.clone();
    tasks.spawn_service("membership", async move { swim.closed().await });
    tasks.spawn_service("waking parked runs", node.clone().wake_parked_runs());
    tasks.spawn_service("the conditions of parked runs", node.clone().poll_watches());
    tasks.spawn_service("the name tree", node.clone().rebuild_names_on_change());
    tasks.spawn_service("renewing exports", node.clone().renew_exports());
    tasks.spawn_service("the mirrors of stores", node.clone().reconcile_mirrors());
    tasks.spawn_service("the graph", inbox.serve(node.clone()));
    tasks.spawn_service("comparing gauges", node.clone().keep_gauges_current());
    tasks.spawn_service("renewing the certificate", node.clone().keep_certified());
    tasks.spawn_service("storing the members", upkeep::store_members(node.clone()));
    tasks.spawn_service("following the clock", upkeep::follow_clock(node.clone()));
    tasks.spawn_service("setting damage aside", upkeep::set_damage_aside(node.clone()));
    tasks.spawn_service("asking for the ends of worklets", upkeep::keep_asking(node.clone()));
    tasks.spawn_service("forgetting what is old", upkeep::forget_the_old(node.clone()));
    tasks.spawn_service("closing old logs", upkeep::close_abandoned_logs(node.clone()));
}

fn set_budgets(node: &Node) {
    let limits = node.settings().limits;
    node.registry.set_budget(limits.module_cache.as_u64());
    node.sandbox.set_budget(limits.compiled_cache.as_u64().try_into().unwrap_or(usize::MAX));
}

async fn reload(node: &Node, path: &Path) -> Result<()> {
    let (file, old) = (HostFile::load(path)?, node.settings());
    ensure!(
        file.name == node.name && Fixed::of(&file) == old.fixed,
        "`name`, `listen`, `advertise`, `state_dir`, `nats` and every other `listen` change only with a restart"
    );
    let new = Settings::new(file, Some(node))?;
    ensure!(new.credentials.trust.certificate() == node.trust.certificate(), "the identity is that of another fleet");
    if new.credentials.signer.identity.certificate != old.credentials.signer.identity.certificate {
        node.links.renew(&new.credentials)?;
    }
    *node.settings.write() = Arc::new(new);
    node.announce_member_record().await?;
    set_budgets(node);
    node.sandbox.compile_apart(node.settings().limits.compile_time);
    node.junction_slots.nudge();
    node.touch(MAINTENANCE).await?;
    node.gauges.reconcile().await
}
