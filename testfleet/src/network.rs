//! Requests to the hosts of a test. A host's address is its name.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    sync::{Arc, Weak},
    time::Duration,
};

use axum::body::{Body, to_bytes};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};
use wvm_api::Caller;
use wvm_fleet::{LinkError, Member, Reply};
use wvm_node::{Connection, Tasks as _, Transport};
use wvm_protocol::{Answer, Request, complaint};
use wvm_registry::oci::Address;
use wvm_types::{Digest, Identity, Name};

use crate::{Scenario, TestFleet};

/// As for real links: how long connecting may take, how long silence lasts before a link is given up, and how long a
/// link counts as live after an answer.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const FRESH: Duration = Duration::from_secs(1);

/// Lets time pass. No time at all is no wait, and so no turn for other tasks.
pub(crate) async fn pass(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The host did nothing, and said why.
    #[error("{0}")]
    Refused(String),
    /// The host may have done it.
    #[error("{0}")]
    Unknown(String),
}

#[derive(Clone)]
struct Message {
    from: Arc<Identity>,
    to: Name,
    method: Method,
    path: String,
    body: Bytes,
}

impl TestFleet {
    /// Sends an operator's request, which no fault of the network touches.
    pub async fn call<A: Answer>(
        self: &Arc<Self>,
        operator: &Arc<Identity>,
        host: &Name,
        request: Request<A>,
    ) -> Result<A, CallError> {
        let Request { method, path, body, .. } = request;
        let message = Message { from: operator.clone(), to: host.clone(), method, path: path.into(), body };
        match self.deliver(message).await {
            None => Err(CallError::Unknown(format!("{host} is down"))),
            Some(reply) if reply.status.is_client_error() => Err(CallError::Refused(complaint(&reply))),
            Some(reply) if !reply.status.is_success() => Err(CallError::Unknown(complaint(&reply))),
            Some(reply) => A::decode(reply.body).map_err(|why| CallError::Unknown(why.to_string())),
        }
    }

    /// Has a host answer a message that has arrived. There is no answer if the host is down, or crashes meanwhile.
    async fn deliver(self: &Arc<Self>, Message { from, to, method, path, body }: Message) -> Option<Reply> {
        if self.fixed_members.is_some() {
            self.start(&to).await.ok()?;
        }
        let running = self.hosts.get(&to)?.running()?;
        let request = http::Request::builder().method(method).uri(path).body(Body::from(body)).ok()?;
        let (sender, answer) = oneshot::channel();
        running.spawner.clone().spawn(Box::pin(async move {
            let caller = Caller { identity: from, address: (Ipv4Addr::LOCALHOST, 0).into() };
            let response = running.server.answer(caller, request).await;
            let status = response.status();
            if let Ok(body) = to_bytes(response.into_body(), usize::MAX).await {
                let _ = sender.send(Reply { status, body });
            }
        }));
        answer.await.ok()
    }

    /// Sends a message that arrives whether its sender is still waiting or not.
    fn send_off(self: &Arc<Self>, message: Message, transit: Duration) {
        let fleet = self.clone();
        self.scheduler.spawn(async move {
            pass(transit).await;
            fleet.deliver(message).await;
        });
    }

    async fn exchange(self: Arc<Self>, scenario: &dyn Scenario, message: Message) -> Option<Reply> {
        let (from, to) = (message.from.name.clone(), message.to.clone());
        if scenario.lacks_route(&to, &message.path) {
            return Some(Reply { status: StatusCode::NOT_FOUND, body: Bytes::new() });
        }
        let repeat = scenario.is_repeated().then(|| scenario.transit(&from, &to)).flatten();
        if let Some(transit) = repeat {
            self.send_off(message.clone(), transit);
        }
        match scenario.transit(&from, &to) {
            Some(transit) if transit < KEEP_ALIVE => {
                let (sender, answer) = oneshot::channel();
                let fleet = self.clone();
                self.scheduler.spawn(async move {
                    pass(transit).await;
                    let _ = sender.send(fleet.deliver(message).await);
                });
                let reply = answer.await.ok()??;
                // TLS repeats nothing, so a real repeat is from a sender that has gone unanswered and is in doubt. It would
                // not take a 503 to mean that nothing was committed, and so here that answer is lost.
                let is_heard = repeat.is_none() || reply.status != StatusCode::SERVICE_UNAVAILABLE;
                if let Some(transit) = scenario.transit(&to, &from).filter(|transit| is_heard && *transit < KEEP_ALIVE)
                {
                    pass(transit).await;
                    return Some(reply);
                }
            }
            Some(transit) => self.send_off(message, transit),
            None => {}
        }
        pass(KEEP_ALIVE).await;
        None
    }
}

/// One host's end of the network.
#[derive(Clone)]
pub(crate) struct Network {
    fleet: Weak<TestFleet>,
    me: Arc<Identity>,
    /// When each other host last answered.
    heard: Arc<Mutex<BTreeMap<Name, Instant>>>,
}

struct Link {
    network: Network,
    to: Name,
}

type Connecting<'a> = BoxFuture<'a, Result<Box<dyn Connection>, LinkError>>;

impl Network {
    pub fn new(fleet: Weak<TestFleet>, me: Arc<Identity>) -> Self {
        Self { fleet, me, heard: Arc::default() }
    }

    fn world(&self) -> Result<(Arc<TestFleet>, Arc<dyn Scenario>), LinkError> {
        let world = self.fleet.upgrade().and_then(|fleet| Some((fleet.clone(), fleet.scenario.upgrade()?)));
        world.ok_or_else(|| LinkError::NotSent("the test has ended".into()))
    }

    fn is_fresh(&self, host: &Name) -> bool {
        self.heard.lock().get(host).is_some_and(|at| at.elapsed() < FRESH)
    }

    /// A link that has just been heard from is believed, even if its host has crashed since.
    fn link(&self, to: &Name) -> Result<Box<dyn Connection>, LinkError> {
        let (fleet, _) = self.world()?;
        match fleet.fixed_members.is_some() || self.is_fresh(to) || fleet.node(to).is_some() {
            true => Ok(Box::new(Link { network: self.clone(), to: to.clone() })),
            false => Err(LinkError::NotSent(format!("{to}: the connection was refused"))),
        }
    }
}

impl Transport for Network {
    fn connect<'a>(&'a self, member: &'a Member) -> Connecting<'a> {
        Box::pin(async { self.link(&member.identity.name) })
    }

    fn connect_live<'a>(&'a self, member: &'a Member) -> Connecting<'a> {
        Box::pin(async {
            let (_, scenario) = self.world()?;
            let (from, to) = (&self.me.name, &member.identity.name);
            scenario.check_reach(to).map_err(LinkError::NotSent)?;
            if !self.is_fresh(to) {
                let round_trip =
                    scenario.transit(from, to).zip(scenario.transit(to, from)).map(|(out, back)| out + back);
                let round_trip = round_trip.filter(|time| *time < CONNECT_TIMEOUT);
                pass(round_trip.unwrap_or(CONNECT_TIMEOUT)).await;
                round_trip.ok_or_else(|| LinkError::NotSent(format!("{to}: no answer in {CONNECT_TIMEOUT:?}")))?;
            }
            self.link(to)
        })
    }

    fn connect_to<'a>(&'a self, address: &'a str) -> Connecting<'a> {
        Box::pin(async { self.link(&address.parse().map_err(LinkError::NotSent)?) })
    }

    /// No connection is kept, and a host checks each request's caller anyway.
    fn drop_revoked(&self) {}

    fn is_live(&self, member: &Member) -> bool {
        let to = &member.identity.name;
        self.is_fresh(to) && self.world().is_ok_and(|(_, scenario)| scenario.check_reach(to).is_ok())
    }

    fn relayed_hosts(&self) -> Vec<Name> {
        Vec::new()
    }

    fn download<'a>(&'a self, registry: &'a Address, _: Digest) -> BoxFuture<'a, Result<Bytes, wvm_registry::Error>> {
        Box::pin(async move { Err(wvm_registry::Error::Final(format!("a test cannot reach {registry}"))) })
    }
}

impl Connection for Link {
    fn request<'a>(
        &'a self,
        method: Method,
        path: &'a str,
        body: Bytes,
        limit: Duration,
    ) -> BoxFuture<'a, Result<Reply, LinkError>> {
        Box::pin(async move {
            let (fleet, scenario) = self.network.world()?;
            let message =
                Message { from: self.network.me.clone(), to: self.to.clone(), method, path: path.into(), body };
            let reply = tokio::time::timeout(limit, fleet.exchange(&*scenario, message)).await.ok().flatten();
            match reply {
                Some(_) => self.network.heard.lock().insert(self.to.clone(), Instant::now()),
                None => self.network.heard.lock().remove(&self.to),
            };
            reply.ok_or_else(|| LinkError::Unanswered("no answer came".into()))
        })
    }
}
