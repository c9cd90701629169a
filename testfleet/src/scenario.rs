//! What a test gives its hosts, and what goes wrong for them. By default nothing does, and nothing takes any time.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::BoxFuture;
use wvm_node::{Env, Guests, Machine, Node, Telemetry};
use wvm_store::MemoryDisk;
use wvm_types::Name;

pub struct Equipment {
    pub machine: Arc<dyn Machine>,
    pub guests: Arc<dyn Guests>,
    pub telemetry: Arc<dyn Telemetry>,
}

/// How one transaction of a journal goes.
#[derive(Default)]
pub struct Commit {
    pub takes: Duration,
    pub fate: Fate,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fate {
    #[default]
    Succeeds,
    Fails,
    CrashesBefore,
    /// It is on disk, and nobody hears of that.
    CrashesAfter,
}

pub trait Scenario: Send + Sync {
    /// It is asked at each start of a host.
    fn equip(&self, host: &Name) -> Equipment;

    /// Lets the scenario plant a bug in a host that is starting.
    fn adjust(&self, env: Env) -> Env {
        env
    }

    /// The host has started, and takes no request until this has ended.
    fn on_start(self: Arc<Self>, _node: Arc<Node>) -> BoxFuture<'static, Result<()>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn on_crash(self: Arc<Self>, _host: &Name) {}

    /// Refuses a connection that is to hand custody over.
    fn check_reach(&self, _to: &Name) -> Result<(), String> {
        Ok(())
    }

    /// How long a message takes, unless it is lost.
    fn transit(&self, _from: &Name, _to: &Name) -> Option<Duration> {
        Some(Duration::ZERO)
    }

    /// Whether a request arrives a second time.
    fn is_repeated(&self) -> bool {
        false
    }

    /// Whether a host's request is answered with 404, as a host of an earlier release answers a route that it lacks.
    fn lacks_route(&self, _host: &Name, _path: &str) -> bool {
        false
    }

    fn commit(&self, _host: &Name) -> Commit {
        Commit::default()
    }

    /// A transaction has ended that tried to save or to release the custodies with these keys.
    fn on_commit(self: Arc<Self>, _host: &Name, _disk: &MemoryDisk, _custodies: Vec<String>) {}
}
