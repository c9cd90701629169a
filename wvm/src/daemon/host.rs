//! Gives a node the real world: a journal on disk, the sandbox, TLS, the system's clock, and the listeners.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use futures_util::future::{BoxFuture, OptionFuture, try_join_all};
use parking_lot::RwLock;
use tokio::net::TcpListener;
use tracing::info;
use wvm_fleet::{Links, Membership};
use wvm_node::{Env, Node, Platform, Tasks};
use wvm_registry::{Medium, Registry};
use wvm_sandbox::{DiskCache, Sandbox};
use wvm_store::Store;

use super::{
    COMPILED_DIR, JOURNAL_FILE, MODULES_DIR, broker, dialler, lines, listener, serve_plain,
    settings::{Current, Fixed, Settings},
    system_clock::SystemClock,
    telemetry::{self, Monitoring},
    transport::TlsTransport,
};

const CLOSE_IDLE_EVERY: Duration = Duration::from_secs(30);

pub struct Daemon {
    pub node: Arc<Node>,
    pub telemetry: Arc<Monitoring>,
    settings: Current,
    pub links: Arc<Links>,
    sandbox: Arc<Sandbox>,
    /// Held while settings are made from those in force, so that a reload and a renewal do not undo each other.
    pub reconfiguring: tokio::sync::Mutex<()>,
}

struct TokioTasks;

impl Tasks for TokioTasks {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        tokio::spawn(task);
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

impl Daemon {
    pub async fn start(settings: Settings) -> Result<Arc<Self>> {
        let Fixed { listen, address, ingest, listeners, telemetry, nats, .. } = settings.fixed.clone();
        let fleet_listener = OptionFuture::from(listen.map(bind)).await.transpose()?;
        let ingest_listener = OptionFuture::from(ingest.map(bind)).await.transpose()?;
        let telemetry_listener = OptionFuture::from(telemetry.map(bind)).await.transpose()?;
        let line_listeners = try_join_all(listeners.into_iter().map(lines::Listener::bind)).await?;

        let daemon = Arc::new(Box::pin(Self::open(settings)).await?);
        let node = &daemon.node;
        match listen {
            Some(listen) => info!(host = %node.name(), %listen, "serving as {address}"),
            None => info!(host = %node.name(), "serving through relays"),
        }
        if let Some(nats) = &nats {
            Box::pin(broker::connect(node, nats)).await.context("cannot use the broker")?;
        }
        let reconfigurations = node.reconfigurer().listen();
        // The runs and the probes that go on now may need what the policies allow.
        let settings = daemon.settings();
        let settings = daemon.with_policies(settings.sources.clone(), settings.credentials.clone()).await?;
        node.configure(settings.node.clone());
        *daemon.settings.write() = Arc::new(settings);
        node.start().await?;

        let env = node.env();
        match fleet_listener {
            Some(socket) => env.spawn_service("the fleet's listener", listener::serve_fleet(daemon.clone(), socket)),
            None => env.spawn_service("dialling relays", dialler::keep_linked(daemon.clone())),
        }
        for listener in line_listeners {
            env.spawn_service("a listener", listener.serve(daemon.clone()));
        }
        if let Some(listener) = ingest_listener {
            let settings = daemon.settings.clone();
            let router = wvm_api::ingest_router(node.clone(), move || settings.read().ingest_token.clone());
            env.spawn_service("the ingest listener", serve_plain(listener, router));
        }
        if let Some(listener) = telemetry_listener {
            env.spawn_service("the metrics' listener", serve_plain(listener, telemetry::router(daemon.clone())));
        }
        env.spawn_service("taking policies and labels", daemon.clone().keep_reconfiguring(reconfigurations));
        env.spawn_service("renewing the certificate", daemon.clone().keep_certified());
        env.spawn_service("closing idle links and logs", daemon.clone().keep_closing_idle());
        Ok(daemon)
    }

    async fn open(settings: Settings) -> Result<Self> {
        let current = Arc::new(RwLock::new(Arc::new(settings.clone())));
        let Settings { fixed: Fixed { state_dir, .. }, credentials, node: node_settings, .. } = settings;
        let env = Env::new(Arc::new(SystemClock::default()), rand::make_rng(), Arc::new(TokioTasks));
        let links = Arc::new(Links::new(&credentials)?);
        let sandbox = Arc::new(Sandbox::new(usize::MAX).map_err(anyhow::Error::msg)?);
        let telemetry = Monitoring::start(&env, current.clone());
        let platform = Platform {
            store: Store::open(&state_dir.join(JOURNAL_FILE), env.now())?,
            registry: Registry::open(Medium::Folder(state_dir.join(MODULES_DIR)))
                .context("cannot open the cache of modules")?,
            members: Arc::new(Membership::new(credentials.trust.revocations.clone())),
            transport: Arc::new(TlsTransport(links.clone())),
            guests: sandbox.clone(),
            telemetry: telemetry.clone(),
            trust: credentials.trust,
            env,
        };
        let node = Node::open(platform, node_settings).await?;
        let daemon = Self { node, telemetry, settings: current, links, sandbox, reconfiguring: Default::default() };
        daemon.configure_sandbox();
        Ok(daemon)
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    fn configure_sandbox(&self) {
        let settings = self.settings();
        let limits = settings.node.limits;
        let dir = settings.fixed.state_dir.join(COMPILED_DIR);
        let secret = settings.credentials.signer.key.as_bytes();
        self.sandbox.keep_on_disk(DiskCache::new(dir, secret, limits.compiled_disk.as_u64()));
        self.sandbox.compile_apart(limits.compile_time);
        self.sandbox.set_budget(limits.compiled_cache.as_u64().try_into().unwrap_or(usize::MAX));
    }

    pub async fn put_in_force(&self, new: Settings) -> Result<()> {
        if new.credentials.signer.identity.certificate != self.settings().credentials.signer.identity.certificate {
            self.links.renew(&new.credentials)?;
        }
        let node_settings = new.node.clone();
        *self.settings.write() = Arc::new(new);
        self.configure_sandbox();
        self.node.reconfigure(node_settings).await
    }

    async fn keep_closing_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CLOSE_IDLE_EVERY).await;
            self.links.close_idle();
            self.settings().adapters.open_logs().close_abandoned();
        }
    }
}
