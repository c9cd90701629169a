//! Puts a host's parts together, starts them, and hands each out to the routes that call it.

mod health;
mod parts;

use std::sync::Arc;

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tracing::error;
use wvm_fleet::{Membership, SwimInput};
use wvm_registry::Registry;
use wvm_store::Store;
use wvm_types::{ClockStep, Name, Trust};
use wvm_worklet::{Verifier, topics};

use crate::{
    AuditCopies, CurrentSettings, Deployments, Env, Events, Gauges, Guests, HubCopies, Incidents, Journal, Members,
    Modules, Names, Outbox, Peers, Reconfigurer, ReplicatedMap, Schemas, Settings, Subscribers, Telemetry, Tokens,
    Transport, TupleStores,
    gauges::{Engine, EngineParts, GraphQueue, Links, Work},
    incidents::{Inbox, IncidentParts},
    replication::{HostRecords, Replicator},
    runs::{ParkedRuns, RunManager, RunParts},
    schemas::BundleCache,
    upkeep,
};

/// All that a host is handed: the real things in the daemon, and simulated ones in a test.
pub struct Platform {
    pub env: Env,
    pub trust: Arc<Trust>,
    pub store: Store,
    pub registry: Registry,
    /// An empty table for [`Node::start`], or the whole fleet for [`Node::start_in_fixed_fleet`].
    pub members: Arc<Membership>,
    pub transport: Arc<dyn Transport>,
    pub guests: Arc<dyn Guests>,
    pub telemetry: Arc<dyn Telemetry>,
}

/// What most parts are made from. Each keeps only those that it uses.
pub(crate) struct Basics {
    /// This host.
    pub name: Name,
    pub env: Arc<Env>,
    pub trust: Arc<Trust>,
    pub verifier: Arc<Verifier>,
    pub settings: CurrentSettings,
    pub journal: Arc<Journal>,
    pub members: Arc<Membership>,
    pub transport: Arc<dyn Transport>,
    pub peers: Arc<Peers>,
    pub replicator: Arc<Replicator>,
    pub graph: GraphQueue,
    pub inbox: Inbox,
    pub reconfigurer: Arc<Reconfigurer>,
    pub telemetry: Arc<dyn Telemetry>,
}

pub struct Node {
    basics: Basics,
    members: Arc<Members>,
    modules: Arc<Modules>,
    tuple_stores: Arc<TupleStores>,
    deployments: Arc<Deployments>,
    names: Arc<Names>,
    schemas: Arc<Schemas>,
    events: Arc<Events>,
    runs: Arc<RunManager>,
    outbox: Arc<Outbox>,
    subscribers: Arc<Subscribers>,
    gauges: Gauges,
    tokens: Tokens,
    hub_copies: HubCopies,
    incidents: Arc<Incidents>,
    audit_copies: Arc<AuditCopies>,
    replicated_map: Arc<ReplicatedMap>,
    /// It is taken at the start.
    unstarted: Mutex<Option<Unstarted>>,
}

/// What the host's tasks will own.
struct Unstarted {
    swim_inputs: mpsc::Receiver<SwimInput>,
    graph_work: mpsc::Receiver<Work>,
    /// The sum of the clock's steps that the journal has.
    clock_steps: ClockStep,
}

impl Node {
    /// Reads back all that the host had committed. No task runs until it is started.
    pub async fn open(platform: Platform, settings: Settings) -> Result<Arc<Self>> {
        let Platform { env, trust, store, registry, members: table, transport, guests, telemetry } = platform;
        let env = Arc::new(env);
        let name = settings.signer.identity.name.clone();
        let parked = Arc::<ParkedRuns>::default();
        let links = Arc::<Links>::default();
        let journal = Journal::new(env.clone(), store, {
            let parked = parked.clone();
            let links = links.clone();
            move |changes| {
                parked.on_commit(changes);
                links.count(&changes.outbox);
            }
        })?;
        let clock_steps = journal.read(|journal| journal.clock_steps())?;
        env.clock().resume(clock_steps);
        let peers = Peers::new(env.clone(), name.clone(), table.clone(), transport.clone());
        let (graph, graph_work) = GraphQueue::new();
        let basics = Basics {
            verifier: Arc::new(Verifier::new(trust.clone())),
            settings: CurrentSettings::new(settings),
            replicator: Replicator::new(peers.clone()),
            inbox: Inbox::new(env.clone(), journal.clone()),
            reconfigurer: Arc::default(),
            members: table,
            name,
            env,
            trust,
            journal,
            transport,
            peers,
            graph,
            telemetry,
        };

        let (members, swim_inputs) = Members::open(&basics)?;
        let modules = Modules::open(&basics, registry, guests).await;
        let tuple_stores = TupleStores::new(&basics);
        let bundles = Arc::<BundleCache>::default();
        let deployments = Deployments::open(&basics, modules.clone(), bundles.clone())?;
        let names = Names::open(&basics, members.clone(), deployments.clone())?;
        let schemas = Schemas::new(&basics, modules.clone(), deployments.clone(), bundles);
        let events = Events::new(&basics, deployments.clone(), schemas.clone());
        let run_parts = RunParts {
            members: members.clone(),
            modules: modules.clone(),
            tuple_stores: tuple_stores.clone(),
            deployments: deployments.clone(),
            names: names.clone(),
            events: events.clone(),
            parked,
        };
        let runs = RunManager::open(&basics, run_parts)?;
        let host_records = HostRecords::open(&basics)?;
        let outbox = Outbox::open(&basics, links)?;
        let incident_parts = IncidentParts {
            members: members.clone(),
            deployments: deployments.clone(),
            runs: runs.clone(),
            host_records: host_records.clone(),
        };
        Ok(Arc::new(Self {
            incidents: Incidents::new(&basics, incident_parts),
            audit_copies: AuditCopies::new(&basics, members.clone()),
            subscribers: Subscribers::new(&basics, deployments.clone(), names.clone()),
            gauges: Gauges::new(&basics, outbox.clone()),
            tokens: Tokens::new(&basics),
            hub_copies: HubCopies::new(&basics, deployments.clone()),
            replicated_map: Arc::new(ReplicatedMap::new(
                &basics,
                deployments.clone(),
                names.clone(),
                runs.clone(),
                host_records,
            )),
            unstarted: Mutex::new(Some(Unstarted { swim_inputs, graph_work, clock_steps })),
            basics,
            members,
            modules,
            tuple_stores,
            deployments,
            names,
            schemas,
            events,
            runs,
            outbox,
        }))
    }

    /// Joins the fleet, resumes the runs and starts the gauges.
    pub async fn start(&self) -> Result<()> {
        let Unstarted { swim_inputs, graph_work, clock_steps } = self.take_unstarted()?;
        let Basics { env, journal, settings, .. } = &self.basics;
        self.members.join(swim_inputs).await?;
        self.names.start();
        self.start_work(graph_work, clock_steps)?;
        self.runs.resume_watching()?;
        self.outbox.start_senders();
        self.replicated_map.start();
        self.incidents.start();
        env.spawn_service("copying the audit log", self.audit_copies.clone().keep_copying());
        env.spawn_service("watching for stranded runs", self.runs.clone().watch_for_stranded_runs());
        env.spawn_service("the mirrors of stores", self.tuple_stores.clone().reconcile_mirrors());
        env.spawn_service("setting damage aside", journal.clone().set_damage_aside());
        let follow_clock = upkeep::follow_clock(env.clone(), journal.clone(), self.names.clone(), clock_steps);
        env.spawn_service("following the clock", follow_clock);
        let forget = upkeep::forget_the_old(env.clone(), journal.clone(), settings.clone());
        env.spawn_service("forgetting what is old", forget);
        // Only now, when all that is needed has been pinned.
        self.modules.keep_within_budget();
        // The maintenance windows may have changed while the host was down.
        journal.touch(topics::MAINTENANCE).await.unwrap_or_else(|why| error!("{why:#}"));
        Ok(())
    }

    /// Starts only what runs and their events need. It is for `wvm test`, whose fleet never changes, and whose clock may
    /// jump by months, which would be millions of rounds of gossip.
    pub fn start_in_fixed_fleet(&self) -> Result<()> {
        let Unstarted { graph_work, clock_steps, .. } = self.take_unstarted()?;
        self.runs.note_fixed_fleet();
        self.start_work(graph_work, clock_steps)
    }

    fn take_unstarted(&self) -> Result<Unstarted> {
        self.unstarted.lock().take().context("the host has been started before")
    }

    fn start_work(&self, graph_work: mpsc::Receiver<Work>, clock_steps: ClockStep) -> Result<()> {
        let parts = EngineParts {
            env: self.basics.env.clone(),
            name: self.basics.name.clone(),
            settings: self.basics.settings.clone(),
            journal: self.basics.journal.clone(),
            members: self.basics.members.clone(),
            telemetry: self.basics.telemetry.clone(),
            graph: self.basics.graph.clone(),
            modules: self.modules.clone(),
            deployments: self.deployments.clone(),
            names: self.names.clone(),
            schemas: self.schemas.clone(),
            events: self.events.clone(),
            runs: self.runs.clone(),
            outbox: self.outbox.clone(),
            peers: self.basics.peers.clone(),
            host_records: self.replicated_map.host_records().clone(),
            inbox: self.basics.inbox.clone(),
            incidents: self.incidents.clone(),
            gossip: self.members.clone(),
            subscribers: self.subscribers.clone(),
        };
        self.basics.env.spawn_service("the graph", Engine::serve(Arc::new(parts), graph_work, clock_steps));
        self.runs.start()
    }

    /// Gives a host that has not started other settings than it was opened with.
    pub fn configure(&self, settings: Settings) {
        self.basics.settings.set(settings);
        self.runs.follow_settings();
    }

    /// Puts new settings in force, after a reload, a change of policy or a new certificate.
    pub async fn reconfigure(&self, settings: Settings) -> Result<()> {
        self.configure(settings);
        self.members.announce().await?;
        self.modules.keep_within_budget();
        self.basics.journal.touch(topics::MAINTENANCE).await?;
        self.basics.graph.reconcile().await
    }

    /// Commits what is only in memory and may be kept, for a daemon that is about to stop.
    pub async fn save_windows(&self) -> Result<()> {
        self.basics.graph.save_windows().await
    }

    /// While a host is drained, its residents leave if they can, and it is passed over wherever there is a choice.
    pub async fn drain(&self, is_on: bool) -> Result<()> {
        self.members.set_draining(is_on).await?;
        self.names.review_exports();
        self.basics.journal.touch(topics::NAMES).await
    }
}
