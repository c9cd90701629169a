//! HTTP/2 connections to hosts. Custody depends on one thing that a general client blurs: whether
//! a request that failed can have arrived.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Once},
    time::Duration,
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::future::select_ok;
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt as _, Limited};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    task::AbortHandle,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use wvm_types::{Identity, Name, Trust, limits, text::cause};

use crate::{
    Credentials, Member, Relay, RelayedAddress, Wire,
    activity::{Activity, Paced},
    relay, tls,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long one way to a host that dials out is tried alone, before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// While a request is open, a quiet link is pinged this often, and one from which nothing comes for twice as long is dead.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// A ping may wait behind much else on a slow link. This limit only closes the socket of a dead link in the end.
const PING_TIMEOUT: Duration = Duration::from_secs(300);
/// How much of one body may be on its way. Its receiver asks for more after half of that, which shows the sender that it moves.
pub const STREAM_WINDOW: u32 = 128 * 1024;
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
    sender: http2::SendRequest<Paced>,
    task: AbortHandle,
    answers: Activity,
    reads: Activity,
    /// That it leads to another member than was meant.
    warning: Arc<Once>,
    pub peer: Arc<Identity>,
}

impl Link {
    fn is_fresh(&self) -> bool {
        !self.sender.is_closed() && self.answers.latest().elapsed() < FRESH
    }

    async fn ping(&self) -> Result<Reply, LinkError> {
        self.request(Method::GET, "/v1/ping", Bytes::new(), CONNECT_TIMEOUT).await
    }

    /// A request fails once no byte of it or of its answer has moved for as long as `limit`.
    pub async fn request(&self, method: Method, path: &str, body: Bytes, limit: Duration) -> Result<Reply, LinkError> {
        let request = Request::builder().method(method).uri(format!("https://{}{path}", tls::SERVER_NAME));
        let progress = Activity::new();
        let request = request.body(progress.pace(body)).map_err(|error| LinkError::NotSent(error.to_string()))?;
        let exchange = async {
            let response = self.sender.clone().try_send_request(request).await.map_err(|mut error| {
                let kind = if error.take_message().is_some() { LinkError::NotSent } else { LinkError::Unanswered };
                kind(cause(&error.into_error()))
            })?;
            let status = response.status();
            self.answers.note();
            progress.note();
            let body = response.into_body().inspect_frame(|_| progress.note());
            let body = Limited::new(body, REPLY_BYTES).collect().await;
            Ok(Reply { status, body: body.map_err(|error| LinkError::Unanswered(cause(&*error)))?.to_bytes() })
        };
        tokio::select! {
            biased;
            reply = exchange => reply,
            () = progress.silence(limit) => Err(LinkError::Unanswered(format!("no answer in {limit:?}"))),
            () = self.reads.silence(2 * KEEP_ALIVE) => {
                self.task.abort();
                Err(LinkError::Unanswered(format!("the connection has been silent for {:?}", 2 * KEEP_ALIVE)))
            }
        }
    }
}

/// The last try at an address, and when it ended.
type Slot = Arc<tokio::sync::Mutex<Option<(Result<Link, LinkError>, Instant)>>>;

/// One shared connection for each address.
pub struct Links {
    trust: Arc<Trust>,
    connector: Mutex<TlsConnector>,
    slots: Mutex<LruCache<String, (Slot, Instant)>>,
    relay: Relay,
}

impl Links {
    pub fn new(credentials: &Credentials) -> Result<Self> {
        let connector = Mutex::new(tls::connector(credentials)?);
        let slots = Mutex::new(LruCache::sparse(const { NonZeroUsize::new(limits::LINKS).expect("not zero") }));
        Ok(Self { trust: credentials.trust.clone(), connector, slots, relay: Relay::new() })
    }

    pub fn relay(&self) -> &Relay {
        &self.relay
    }

    /// Closes the links that nothing has used lately, which the other end would otherwise ping for ever.
    pub fn close_idle(&self) {
        self.slots.lock().retain(|_, (_, used)| used.elapsed() < IDLE_TIMEOUT);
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
        let result = match RelayedAddress::parse(address) {
            Some(relayed) => within(2 * CONNECT_TIMEOUT, Box::pin(self.connect_through_relays(relayed))).await,
            None => {
                within(CONNECT_TIMEOUT, Box::pin(async { self.connect(Box::new(dial(address).await?)).await })).await
            }
        };
        let result = result.map_err(|why| LinkError::NotSent(format!("{}: {why}", address.trim_end_matches('@'))));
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

    /// Opens a relay link to that very member, for [`crate::answer_relay`].
    pub async fn dial_relay(&self, relay: &Member) -> Result<impl Wire + use<>, String> {
        let dialling = async {
            let (stream, peer) = self.handshake(Box::new(dial(&relay.address).await?), tls::RELAY_LINK).await?;
            ensure!(peer.name == relay.identity.name, "{} answers at {}", peer.name, relay.address);
            Ok(stream)
        };
        within(2 * CONNECT_TIMEOUT, Box::pin(dialling)).await
    }

    async fn handshake(
        &self,
        wire: Box<dyn Wire>,
        protocol: &[u8],
    ) -> Result<(TlsStream<Box<dyn Wire>>, Arc<Identity>)> {
        let connector = self.connector.lock().clone();
        let stream = connector.with_alpn(vec![protocol.into()]).connect(tls::SERVER_NAME.try_into()?, wire).await?;
        let peer = tls::peer(stream.get_ref().1, &self.trust)?;
        self.trust.revocations.check(&peer)?;
        Ok((stream, peer))
    }

    /// A tunnel through the relay at an address, or else through this host itself.
    async fn open_tunnel(&self, host: &str, relay: Option<&str>) -> Result<Box<dyn Wire>> {
        let Some(relay) = relay else { return Ok(Box::new(self.relay.open_tunnel(host).await?)) };
        let (mut stream, _) = self.handshake(Box::new(dial(relay).await?), tls::TUNNEL).await?;
        relay::ask_for_tunnel(&mut stream, host).await?;
        Ok(Box::new(stream))
    }

    async fn connect_through_relays(&self, RelayedAddress { host, relays }: RelayedAddress<'_>) -> Result<Link> {
        let own = self.relay.has(host).then_some(None);
        let ways = Vec::from_iter(own.into_iter().chain(relays.into_iter().map(Some)));
        ensure!(!ways.is_empty(), "it has no relay");
        let tries = (0..).zip(ways).map(|(place, relay)| {
            Box::pin(async move {
                sleep(place * HEAD_START).await;
                self.connect(self.open_tunnel(host, relay).await?).await
            })
        });
        Ok(select_ok(Vec::from_iter(tries)).await?.0)
    }

    async fn connect(&self, wire: Box<dyn Wire>) -> Result<Link> {
        let reads = Activity::new();
        let (stream, peer) = self.handshake(Box::new(reads.watch(wire)), tls::HTTP).await?;
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .handshake(TokioIo::new(stream))
            .await?;
        let task = tokio::spawn(connection).abort_handle();
        let link = Link { sender, task, answers: Activity::new(), reads, warning: Arc::new(Once::new()), peer };
        // In TLS 1.3 a client finishes before the server has judged its certificate. Without this
        // round trip, being turned away would look like a delivery in doubt.
        link.ping().await?;
        Ok(link)
    }
}

async fn dial(address: &str) -> Result<TcpStream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

async fn within<T>(limit: Duration, connecting: impl Future<Output = Result<T>>) -> Result<T, String> {
    let result = timeout(limit, connecting).await.map_err(|_| format!("no answer in {limit:?}"))?;
    result.map_err(|error| cause(&*error))
}
