//! Accepts connections: mutual TLS and HTTP/2 for the fleet, plain HTTP/1.1 for ingest and metrics.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use axum::{Router, body::Body};
use hyper::{
    server::conn::{http1, http2},
    service::{Service as _, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};
use wvm_api::{Caller, Server};
use wvm_fleet::{STREAM_WINDOW, Wire, tls};
use wvm_types::{Identity, Kind, limits};

use super::Daemon;

const HANDSHAKE: Duration = Duration::from_secs(5);
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// A ping may wait behind much else on a slow link.
const PING_TIMEOUT: Duration = Duration::from_secs(120);
const STREAMS: u32 = 1024;

/// A listener's connections, the longest silent first: those that may be anybody's, and those of members.
type Crowd = Mutex<[LruCache<u64, CancellationToken>; 2]>;

/// A connection's place among them.
pub(super) struct Place(Arc<Crowd>, u64);

impl Place {
    /// Notes that it has been heard from.
    pub fn keep(&self, is_member: bool) {
        let mut crowd = self.0.lock();
        if let Some(closer) = crowd.iter_mut().find_map(|kind| kind.pop(&self.1)) {
            crowd[usize::from(is_member)].put(self.1, closer);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.lock().iter_mut().for_each(|kind| drop(kind.pop(&self.1)));
    }
}

/// At the limit, a new connection takes the place of the one that has been silent longest, and of a member's last.
pub(super) async fn accept_all<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream, SocketAddr, Place) -> F,
) {
    let crowd = Arc::new(Mutex::new([LruCache::unbounded(), LruCache::unbounded()]));
    for number in 0.. {
        let (stream, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let closer = CancellationToken::new();
        {
            let mut crowd = crowd.lock();
            if crowd.iter().map(LruCache::len).sum::<usize>() >= limits::CONNECTIONS {
                crowd
                    .iter_mut()
                    .find_map(LruCache::pop_lru)
                    .into_iter()
                    .for_each(|(_, its): (_, CancellationToken)| its.cancel());
            }
            crowd[0].put(number, closer.clone());
        }
        let _ = stream.set_nodelay(true);
        tokio::spawn(closer.run_until_cancelled_owned(serve(stream, address, Place(crowd.clone(), number))));
    }
}

pub async fn serve_fleet(daemon: Arc<Daemon>, listener: TcpListener) {
    let server = Arc::new(Server::new(daemon.node.clone()));
    accept_all(listener, |stream, address, place| {
        serve_member(daemon.clone(), server.clone(), Arrival { wire: Box::new(stream), address, place: Some(place) })
    })
    .await;
}

/// A connection before its handshake.
pub struct Arrival {
    pub wire: Box<dyn Wire>,
    pub address: SocketAddr,
    /// Nothing if it is a tunnel from a relay, whose number that link limits.
    pub place: Option<Place>,
}

pub async fn serve_member(daemon: Arc<Daemon>, server: Arc<Server>, arrival: Arrival) {
    let address = arrival.address;
    Box::pin(converse(&daemon, server, arrival)).await.unwrap_or_else(|why| debug!(%address, "{why:#}"));
}

async fn converse(daemon: &Daemon, server: Arc<Server>, Arrival { wire, address, place }: Arrival) -> Result<()> {
    let stream = timeout(HANDSHAKE, daemon.settings().acceptor.accept(wire)).await?.inspect_err(|error| {
        // A port check that just hangs up is not worth a warning.
        if error.kind() == std::io::ErrorKind::InvalidData {
            warn!(%address, "refused a connection that showed no valid certificate of this fleet: {error}");
        }
    })?;
    let node = &daemon.node;
    let identity = tls::peer(stream.get_ref().1, node.trust())?;
    let mut revoked = node.deployments().revocations();
    // One who comes afterwards is let in, so that each request can be told why it is refused.
    let shut_out =
        async { while revoked.changed().await.is_ok() && node.trust().revocations.check(&identity).is_ok() {} };
    let protocol = stream.get_ref().1.alpn_protocol().map(Vec::from);
    let serving = async {
        match protocol.as_deref() {
            Some(protocol @ (tls::RELAY_LINK | tls::TUNNEL)) => {
                // The relay has limits of its own, and its links are silent for long.
                ensure!(place.map(drop).is_some(), "a host that dials out is no relay");
                relay_for(daemon, &identity, protocol, stream).await
            }
            _ => serve_requests(server, Caller { identity: identity.clone(), address }, place, stream).await,
        }
    };
    tokio::select! {
        ended = serving => ended,
        () = shut_out => Ok(()),
    }
}

async fn relay_for(daemon: &Daemon, caller: &Identity, protocol: &[u8], stream: impl Wire) -> Result<()> {
    ensure!(!caller.invitation, "an invitation is good for nothing but joining");
    daemon.node.trust().revocations.check(caller)?;
    let relay = daemon.links.relay();
    if protocol == tls::TUNNEL {
        return relay.serve_tunnel(stream).await;
    }
    ensure!(caller.is(Kind::Host), "only a host can have a relay");
    let ended = relay.serve_link(&caller.name, stream, daemon.node.members().table().changes()).await;
    let why = ended.map_or_else(|why| format!("{why:#}"), |()| "it was closed".into());
    info!(host = %caller.name, "a relay link has ended: {why}");
    Ok(())
}

async fn serve_requests(server: Arc<Server>, caller: Caller, place: Option<Place>, stream: impl Wire) -> Result<()> {
    let service = service_fn(move |request: http::Request<_>| {
        if let Some(place) = &place {
            place.keep(true);
        }
        let server = server.clone();
        let caller = caller.clone();
        async move { Ok::<_, Infallible>(server.answer(caller, request.map(Body::new)).await) }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(PING_TIMEOUT);
    builder.max_concurrent_streams(STREAMS).initial_stream_window_size(STREAM_WINDOW);
    Ok(builder.serve_connection(TokioIo::new(stream), service).await?)
}

pub async fn serve_plain(listener: TcpListener, router: Router) {
    accept_all(listener, |stream, address, place| {
        let router = TowerToHyperService::new(router.clone());
        let service = service_fn(move |request| {
            place.keep(false);
            router.call(request)
        });
        async move {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(KEEP_ALIVE);
            builder
                .serve_connection(TokioIo::new(stream), service)
                .await
                .unwrap_or_else(|why| debug!(%address, "{why}"));
        }
    })
    .await;
}
