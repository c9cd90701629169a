//! Accepts connections: mutual TLS and HTTP/2 for the fleet, plain HTTP/1.1 for ingest and metrics.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use axum::Router;
use hyper::{
    server::conn::{http1, http2},
    service::{Service as _, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tracing::{debug, warn};
use wvm_fleet::tls;
use wvm_types::{Identity, limits};

use super::Node;

const HANDSHAKE: Duration = Duration::from_secs(5);
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const STREAMS: u32 = 1024;

/// Who is at the other end of a connection.
#[derive(Clone)]
pub struct Caller {
    pub identity: Arc<Identity>,
    pub address: SocketAddr,
}

pub(super) async fn accept_all<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) {
    let room = Arc::new(Semaphore::new(limits::CONNECTIONS));
    loop {
        match (listener.accept().await, room.clone().try_acquire_owned()) {
            (Ok((stream, address)), Ok(place)) => {
                let _ = stream.set_nodelay(true);
                let connection = serve(stream, address);
                tokio::spawn(async move { (connection.await, place).0 });
            }
            (Ok((_, address)), Err(_)) => {
                warn!(%address, "turned away: over the limit of {} connections", limits::CONNECTIONS)
            }
            (Err(error), _) => {
                warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

pub async fn serve_fleet(node: Arc<Node>, listener: TcpListener, router: Router) {
    accept_all(listener, |stream, address| {
        let (node, router) = (node.clone(), router.clone());
        async move { converse(&node, stream, address, router).await.unwrap_or_else(|why| debug!(%address, "{why:#}")) }
    })
    .await;
}

async fn converse(node: &Node, stream: TcpStream, address: SocketAddr, router: Router) -> Result<()> {
    let stream = timeout(HANDSHAKE, node.settings().acceptor.accept(stream)).await?.inspect_err(|error| {
        // A port check that just hangs up is not worth a warning.
        if error.kind() == std::io::ErrorKind::InvalidData {
            warn!(%address, "refused a connection that showed no valid certificate of this fleet: {error}");
        }
    })?;
    let (caller, router) =
        (Caller { identity: tls::peer(stream.get_ref().1, &node.trust)?, address }, TowerToHyperService::new(router));
    let (identity, mut revoked) = (caller.identity.clone(), node.revoked.subscribe());
    let service = service_fn(move |mut request: http::Request<_>| {
        request.extensions_mut().insert(caller.clone());
        router.call(request)
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(KEEP_ALIVE).max_concurrent_streams(STREAMS);
    // One who comes afterwards is let in, so that each request can be told why it is refused.
    let shut_out =
        async { while revoked.changed().await.is_ok() && node.trust.revocations.check(&identity).is_ok() {} };
    tokio::select! {
        ended = builder.serve_connection(TokioIo::new(stream), service) => Ok(ended?),
        () = shut_out => Ok(()),
    }
}

pub async fn serve_plain(listener: TcpListener, router: Router) {
    accept_all(listener, |stream, address| {
        let service = TowerToHyperService::new(router.clone());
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
