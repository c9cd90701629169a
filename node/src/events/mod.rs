//! The ways into the graph other than by a probe: senders, operators, and junctions that emit.

mod alert_claims;
mod owners;

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;
use wvm_fleet::Membership;
use wvm_gauges::{Crossing, Host as _, Target};
use wvm_schemas::names_a_schema;
use wvm_types::{Event, Fault, Identity, Name};

use crate::{
    Basics, CurrentSettings, Deployments, Env, ReadState, Schemas, Unread, Verdicts,
    gauges::{Engine, GraphQueue},
};

pub use alert_claims::AlertClaims;

/// How many events go in one piece of the engine's work, so that a storm does not hold the probes up.
const AT_ONCE: usize = 1000;

/// The operator who answers for an event, its `source`, and how many rules in a row have led to it.
pub type Author<'a> = (&'a Identity, String, u64);

pub struct Events {
    env: Arc<Env>,
    /// This host.
    name: Name,
    settings: CurrentSettings,
    members: Arc<Membership>,
    graph: GraphQueue,
    deployments: Arc<Deployments>,
    schemas: Arc<Schemas>,
    alert_claims: AlertClaims,
}

impl Events {
    pub(crate) fn new(basics: &Basics, deployments: Arc<Deployments>, schemas: Arc<Schemas>) -> Arc<Self> {
        Arc::new(Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            settings: basics.settings.clone(),
            members: basics.members.clone(),
            graph: basics.graph.clone(),
            alert_claims: AlertClaims::new(basics),
            deployments,
            schemas,
        })
    }

    pub fn alert_claims(&self) -> &AlertClaims {
        &self.alert_claims
    }

    pub fn new_event(&self, kind: &str, source: String, data: Value) -> Event {
        Event::new(kind, source, self.env.new_id(), self.env.now(), self.name.clone(), data)
    }

    /// Takes what senders, operators and junctions give. Unless one of them names a schema, they wait for no other's.
    pub async fn take_in(&self, unread: Vec<Unread>) -> Result<Verdicts> {
        if unread.iter().all(|it| matches!(it.read_state, ReadState::New) && !names_a_schema(&it.event)) {
            return self.ingest(unread.into_iter().map(|it| it.event).collect()).await.map(|()| Verdicts::default());
        }
        let take = |engine: &mut Engine, passed: Vec<Unread>| {
            passed.into_iter().try_for_each(|it| engine.take(it.event, &[]).map(drop))
        };
        let (mut rest, mut all) = (unread.into_iter().peekable(), Verdicts::default());
        while rest.peek().is_some() {
            let ((), some) = self.schemas.read(rest.by_ref().take(AT_ONCE).collect(), take).await?;
            all = Verdicts {
                dropped: all.dropped + some.dropped,
                dead: all.dead + some.dead,
                last: some.last.or(all.last),
            };
        }
        Ok(all)
    }

    /// Returns once the events, what rules made of them and the runs that they launched here are on disk.
    pub async fn ingest(&self, events: Vec<Event>) -> Result<()> {
        let mut rest = self.owners(&events).await?.into_iter().zip(events).peekable();
        while rest.peek().is_some() {
            let some: Vec<_> = rest.by_ref().take(AT_ONCE).collect();
            let taken = self.graph.act(move |engine| {
                for (owners, event) in some {
                    let elsewhere: Vec<Name> = owners.iter().map(|(gauge, _)| gauge.clone()).collect();
                    let Some(signal) = engine.take(event, &elsewhere)? else { continue };
                    for (gauge, owner) in owners {
                        engine
                            .host
                            .send(&owner, Crossing { signal: signal.clone(), targets: vec![Target::Alert { gauge }] });
                    }
                }
                anyhow::Ok(())
            });
            taken.await??;
        }
        Ok(())
    }

    /// The event that an operator or a junction asks for, if it may be raised.
    pub fn event_for(&self, (operator, source, chain): Author<'_>, kind: &str, data: Value) -> Result<Event, Fault> {
        let event = self.new_event(kind, source, data).in_chain(chain);
        event.check_foreign().map_err(Fault::Failed)?;
        self.settings.get().machine.guard(operator, "publish", kind).map(|()| event)
    }
}
