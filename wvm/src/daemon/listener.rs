//! Accepts connections: mutual TLS and HTTP/2 for the fleet, plain HTTP/1.1 for ingest and metrics.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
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
use tracing::{debug, warn};
use wvm_api::{Caller, Server};
use wvm_fleet::tls;
use wvm_types::limits;

use super::Daemon;

const HANDSHAKE: Duration = Duration::from_secs(5);
const KEEP_ALIVE: Duration = Duration::from_secs(30);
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
        let daemon = daemon.clone();
        let server = server.clone();
        async move {
            converse(&daemon, (stream, address, place), server).await.unwrap_or_else(|why| debug!(%address, "{why:#}"))
        }
    })
    .await;
}

async fn converse(
    daemon: &Daemon,
    (stream, address, place): (TcpStream, SocketAddr, Place),
    server: Arc<Server>,
) -> Result<()> {
    let stream = timeout(HANDSHAKE, daemon.settings().acceptor.accept(stream)).await?.inspect_err(|error| {
        // A port check that just hangs up is not worth a warning.
        if error.kind() == std::io::ErrorKind::InvalidData {
            warn!(%address, "refused a connection that showed no valid certificate of this fleet: {error}");
        }
    })?;
    let node = &daemon.node;
    let identity = tls::peer(stream.get_ref().1, node.trust())?;
    let caller = Caller { identity: identity.clone(), address };
    let mut revoked = node.deployments().revocations();
    let service = service_fn(move |request: http::Request<_>| {
        place.keep(true);
        let server = server.clone();
        let caller = caller.clone();
        async move { Ok::<_, Infallible>(server.answer(caller, request.map(Body::new)).await) }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(KEEP_ALIVE).max_concurrent_streams(STREAMS);
    // One who comes afterwards is let in, so that each request can be told why it is refused.
    let shut_out =
        async { while revoked.changed().await.is_ok() && node.trust().revocations.check(&identity).is_ok() {} };
    tokio::select! {
        ended = builder.serve_connection(TokioIo::new(stream), service) => Ok(ended?),
        () = shut_out => Ok(()),
    }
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
