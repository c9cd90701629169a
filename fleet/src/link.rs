//! HTTP/2 connections to hosts. Custody depends on one thing that a general client blurs: whether
//! a request that failed can have arrived.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Once},
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt as _, Full, Limited};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_rustls::TlsConnector;
use wvm_types::{Identity, Name, Trust, limits, text::cause};

use crate::{Credentials, Member, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// A link that has been silent for longer may lead to a host that has lost power.
const FRESH: Duration = Duration::from_secs(1);
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const REPLY_BYTES: usize = 2 * limits::ENVELOPE_BYTES;

#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkError {
    /// Nothing reached the other host.
    #[error("{0}")]
    NotSent(String),
    /// The request may have arrived, and may yet be carried out.
    #[error("{0}")]
    Unanswered(String),
}

pub struct Reply {
    pub status: StatusCode,
    pub body: Bytes,
}

#[derive(Clone)]
pub struct Link {
    sender: http2::SendRequest<Full<Bytes>>,
    heard: Arc<Mutex<Instant>>,
    /// That it leads to another member than was meant.
    warning: Arc<Once>,
    pub peer: Arc<Identity>,
}

impl Link {
    fn is_fresh(&self) -> bool {
        !self.sender.is_closed() && self.heard.lock().elapsed() < FRESH
    }

    async fn ping(&self) -> Result<Reply, LinkError> {
        self.request(Method::GET, "/v1/ping", Bytes::new(), CONNECT_TIMEOUT).await
    }

    pub async fn request(&self, method: Method, path: &str, body: Bytes, limit: Duration) -> Result<Reply, LinkError> {
        let request = Request::builder().method(method).uri(format!("https://{}{path}", tls::SERVER_NAME));
        let request = request.body(Full::new(body)).map_err(|error| LinkError::NotSent(error.to_string()))?;
        let exchange = async {
            let response = self.sender.clone().try_send_request(request).await.map_err(|mut error| {
                let kind = if error.take_message().is_some() { LinkError::NotSent } else { LinkError::Unanswered };
                kind(cause(&error.into_error()))
            })?;
            let status = response.status();
            *self.heard.lock() = Instant::now();
            let body = Limited::new(response.into_body(), REPLY_BYTES).collect().await;
            Ok(Reply { status, body: body.map_err(|error| LinkError::Unanswered(cause(&*error)))?.to_bytes() })
        };
        timeout(limit, exchange).await.unwrap_or_else(|_| Err(LinkError::Unanswered(format!("no answer in {limit:?}"))))
    }
}

/// The last try at an address, and when it ended.
type Slot = Arc<tokio::sync::Mutex<Option<(Result<Link, LinkError>, Instant)>>>;

/// One shared connection for each address.
pub struct Links {
    trust: Arc<Trust>,
    connector: Mutex<TlsConnector>,
    slots: Mutex<LruCache<String, (Slot, Instant)>>,
}

impl Links {
    pub fn new(credentials: &Credentials) -> Result<Self> {
        let connector = Mutex::new(tls::connector(credentials)?);
        let slots = Mutex::new(LruCache::sparse(const { NonZeroUsize::new(limits::LINKS).expect("not zero") }));
        Ok(Self { trust: credentials.trust.clone(), connector, slots })
    }

    /// Shows a new certificate from now on.
    pub fn renew(&self, credentials: &Credentials) -> Result<()> {
        *self.connector.lock() = tls::connector(credentials)?;
        self.slots.lock().clear();
        Ok(())
    }

    pub fn drop_revoked(&self) {
        let is_revoked = |link: &Link| self.trust.revocations.check(&link.peer).is_err();
        self.slots.lock().retain(|_, (slot, _)| {
            !slot.try_lock().is_ok_and(|it| matches!(&*it, Some((Ok(link), _)) if is_revoked(link)))
        });
    }

    /// A link to that very member: an address is only a hint.
    pub async fn to_member(&self, member: &Member) -> Result<Link, LinkError> {
        let (link, name): (Link, &Name) = (self.to_address(&member.address).await?, &member.identity.name);
        if link.peer.name != *name {
            let why = format!("{} answers at {}, not {name}", link.peer.name, member.address);
            link.warning.call_once(|| tracing::warn!("{why}"));
            return Err(LinkError::NotSent(why));
        }
        Ok(link)
    }

    /// The same, and it has just been heard from. Sending a run into a dead link would leave that run in doubt.
    pub async fn to_live_member(&self, member: &Member) -> Result<Link, LinkError> {
        let link = self.to_member(member).await?;
        if link.is_fresh() || link.ping().await.is_ok() {
            return Ok(link);
        }
        let is_dead =
            |slot: &Slot| slot.try_lock().is_ok_and(|it| matches!(&*it, Some((Ok(link), _)) if !link.is_fresh()));
        self.slots.lock().retain(|address, (slot, _)| *address != member.address || !is_dead(slot));
        self.to_member(member).await
    }

    /// Whether [`Links::to_live_member`] would return at once.
    pub fn is_live(&self, member: &Member) -> bool {
        let is_fresh = |(slot, _): &(Slot, _)| {
            slot.try_lock().is_ok_and(|it| matches!(&*it, Some((Ok(link), _)) if link.is_fresh()))
        };
        self.slots.lock().peek(&member.address).is_some_and(is_fresh)
    }

    /// A link to whichever host of the fleet is at `address`.
    pub async fn to_address(&self, address: &str) -> Result<Link, LinkError> {
        let asked = Instant::now();
        let slot = self.slot(address, asked);
        let mut slot = slot.lock().await;
        match &*slot {
            Some((Ok(link), _)) if !link.sender.is_closed() && self.trust.revocations.check(&link.peer).is_ok() => {
                return Ok(link.clone());
            }
            // Those who queued behind a try share its failure, so that none waits out several timeouts.
            Some((Err(error), ended)) if *ended >= asked => return Err(error.clone()),
            _ => {}
        }
        let result = match timeout(CONNECT_TIMEOUT, Box::pin(self.connect(address))).await {
            Ok(result) => result.map_err(|error| cause(&*error)),
            Err(_) => Err(format!("no answer in {CONNECT_TIMEOUT:?}")),
        };
        let result = result.map_err(|why| LinkError::NotSent(format!("{address}: {why}")));
        *slot = Some((result.clone(), Instant::now()));
        result
    }

    fn slot(&self, address: &str, now: Instant) -> Slot {
        let mut slots = self.slots.lock();
        if let Some((slot, used)) = slots.get_mut(address) {
            *used = now;
            return slot.clone();
        }
        slots.retain(|_, (_, used)| now - *used < IDLE_TIMEOUT);
        slots.get_or_insert(address.to_owned(), || (Slot::default(), now)).0.clone()
    }

    async fn connect(&self, address: &str) -> Result<Link> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        let connector = self.connector.lock().clone();
        let stream = connector.connect(tls::SERVER_NAME.try_into()?, tcp).await?;
        let peer = tls::peer(stream.get_ref().1, &self.trust)?;
        self.trust.revocations.check(&peer)?;
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection);
        let link = Link { sender, heard: Arc::new(Mutex::new(Instant::now())), warning: Arc::new(Once::new()), peer };
        // In TLS 1.3 a client finishes before the server has judged its certificate. Without this
        // round trip, being turned away would look like a delivery in doubt.
        link.ping().await?;
        Ok(link)
    }
}
