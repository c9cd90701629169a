//! `wvm serve`: starts the parts of a host, reloads them and stops them.

mod api;
mod calls;
mod gauges;
mod health;
mod listener;
mod membership;
mod names;
mod node;
mod renewal;
mod schemas;
mod settings;
mod system_clock;
mod telemetry;
mod transport;
mod upkeep;
mod wiring;

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use parking_lot::RwLock;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tracing::{error, info, warn};
use wvm_fleet::{Links, Member, MemberFlags, Membership, Swim, files::private_dir};
use wvm_node::{
    AlertClaims, Env, Journal, ModuleSettings, Modules, Peers, TupleStores,
    runs::{ParkedRuns, RunManager, RunParts},
};
use wvm_store::MemberRow;
use wvm_worklet::topics::{DRAIN, MAINTENANCE};

use self::{
    gauges::{Gauges, Inbox},
    names::Names,
    settings::{COMMANDS_DIR, Fixed, Settings},
    system_clock::SystemClock,
    transport::TlsTransport,
    wiring::RestOfHost,
};
use crate::{config::HostFile, pidfile};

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
            failure = node.env.task_failed() => bail!("{failure}, so the daemon stops. Its next start resumes all that was committed"),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = &mut orphaned => {
                node.runs.stop();
                return Ok(());
            }
        }
    }
    node.runs.stop();
    info!("stopping");
    tokio::select! {
        () = node.runs.changes_ended() => {}
        () = tokio::time::sleep(STOP_GRACE) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if let count @ 1.. = node.runs.changes_under_way() {
        warn!("{count} changes are cut short, and will show as interrupted");
    }
    if let Err(why) = node.journal.close().await {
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
    let env = Env::new(Arc::new(SystemClock::default()), rand::make_rng());
    let parked = Arc::<ParkedRuns>::default();
    let journal = Journal::open(env.clone(), &state_dir.join(JOURNAL_FILE), {
        let parked = parked.clone();
        let outbox = gauges.outbox.clone();
        move |changes| {
            parked.on_commit(changes);
            outbox.count(&changes.outbox);
        }
    })?;
    let initial_clock_steps = journal.read(|journal| journal.clock_steps())?;
    env.clock().resume(initial_clock_steps);
    let is_draining = journal.read(|journal| journal.first_record(DRAIN, DRAIN))?.is_some();
    let links = Arc::new(Links::new(&credentials)?);
    let table = Arc::new(Membership::new(trust.revocations.clone()));
    let transport = Arc::new(TlsTransport(links.clone()));
    let peers = Peers::new(env.clone(), name.clone(), table.clone(), transport.clone());
    let modules =
        Modules::open(env.clone(), name.clone(), peers.clone(), transport, &state_dir.join(MODULES_DIR)).await?;
    for MemberRow { record, alive, .. } in journal.read(|journal| journal.members())? {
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
    let names = Names::default();
    let parts = RunParts {
        env: env.clone(),
        trust: trust.clone(),
        members: table.clone(),
        journal: journal.clone(),
        peers: peers.clone(),
        modules: modules.clone(),
        names: names.changes(),
        parked,
    };
    let runs = RunManager::new(parts, settings.for_runs())?;
    let node = Arc::new(Node {
        settings: RwLock::new(Arc::new(settings)),
        alert_claims: AlertClaims::new(env.clone(), name.clone(), journal.clone(), table.clone(), peers.clone()),
        tuple_stores: TupleStores::new(env.clone(), name.clone(), journal.clone(), peers.clone()),
        members: table,
        is_draining: is_draining.into(),
        schemas: Default::default(),
        revoked: Default::default(),
        refused_reload: Default::default(),
        metrics: Default::default(),
        spans,
        name,
        trust,
        env,
        journal,
        peers,
        modules,
        runs,
        names,
        initial_clock_steps,
        links,
        swim,
        gauges,
    });
    configure_parts(&node);
    node.restore_gauges()?;
    if let Some(nats) = &node.settings().fixed.nats {
        Box::pin(node.connect_broker(nats)).await.context("cannot use the broker")?;
    }
    node.restore_outbox()?;
    node.restore_names()?;
    node.runs.start(Box::new(RestOfHost(node.clone())))?;
    // Only now, when all that is needed has been pinned.
    set_budgets(&node);
    node.journal.touch(MAINTENANCE).await.unwrap_or_else(|why| error!("{why:#}"));
    start_services(&node, inbox);
    let env = &node.env;
    env.spawn_service(
        "the fleet's listener",
        listener::serve_fleet(node.clone(), fleet_listener, api::fleet_router(node.clone())),
    );
    for listener in listeners {
        env.spawn_service("a listener", listener.serve(node.clone()));
    }
    if let Some(listener) = ingest_listener {
        env.spawn_service("the ingest listener", serve_plain(listener, api::ingest_router(node.clone())));
    }
    if let Some(listener) = telemetry_listener {
        env.spawn_service("the metrics' listener", serve_plain(listener, telemetry::router(node.clone())));
    }
    env.spawn_service("exporting spans", node.clone().export_spans(unsent));
    Ok(node)
}

fn start_services(node: &Arc<Node>, inbox: Inbox) {
    let env = &node.env;
    let swim = node.swim.clone();
    env.spawn_service("membership", async move { swim.closed().await });
    env.spawn_service("the name tree", node.clone().rebuild_names_on_change());
    env.spawn_service("renewing exports", node.clone().renew_exports());
    env.spawn_service("the mirrors of stores", node.tuple_stores.clone().reconcile_mirrors());
    env.spawn_service("the graph", inbox.serve(node.clone()));
    env.spawn_service("comparing gauges", node.clone().keep_gauges_current());
    env.spawn_service("renewing the certificate", node.clone().keep_certified());
    env.spawn_service("storing the members", upkeep::store_members(node.clone()));
    env.spawn_service("following the clock", upkeep::follow_clock(node.clone()));
    env.spawn_service("setting damage aside", node.journal.clone().set_damage_aside());
    env.spawn_service("forgetting what is old", upkeep::forget_the_old(node.clone()));
    env.spawn_service("closing old logs", upkeep::close_abandoned_logs(node.clone()));
}

fn bytes(size: bytesize::ByteSize) -> usize {
    size.as_u64().try_into().unwrap_or(usize::MAX)
}

/// Gives each part the settings that it uses.
fn configure_parts(node: &Node) {
    let settings = node.settings();
    node.modules.configure(ModuleSettings {
        registries: settings.registries.clone(),
        junction_bytes: bytes(settings.limits.junction_memory),
        compile_time: settings.limits.compile_time,
    });
    node.tuple_stores.configure(settings.adapters.stores().clone());
    node.runs.configure(settings.for_runs());
}

fn set_budgets(node: &Node) {
    let limits = node.settings().limits;
    node.modules.set_budgets(limits.module_cache.as_u64(), bytes(limits.compiled_cache));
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
    configure_parts(node);
    node.announce_member_record().await?;
    set_budgets(node);
    node.journal.touch(MAINTENANCE).await?;
    node.gauges.reconcile().await
}
