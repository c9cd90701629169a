//! Reaching a host that only dials out.
//!
//! That host opens a *relay link* to a member, and is the HTTP/2 server on it. Whoever wants to reach the host opens a
//! *tunnel* to that member, which joins it to a CONNECT stream of the link. The two ends then speak their usual TLS through
//! it, so the relay can neither read nor forge what passes.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::Empty;
use hyper::{
    body::Incoming,
    client::conn::http2::{self, SendRequest},
    rt::Executor,
    service::service_fn,
    upgrade::Upgraded,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _, copy_bidirectional},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use wvm_types::{Name, limits, text::clip};

use crate::{Wire, activity::Activity, tls};

/// How often a relay pings an idle link, and how long either end hears nothing before it gives the link up.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(25);
/// How long the other end has for each step of opening a link or a tunnel.
const HANDSHAKE: Duration = Duration::from_secs(5);
/// How long an earlier link of the same host has to show that it still works.
const EARLIER_LINK: Duration = Duration::from_secs(2);
/// How long changes of the members are gathered before a host is told of them.
const GATHER: Duration = Duration::from_millis(500);

#[derive(Clone)]
struct RelayLink {
    sender: SendRequest<Empty<Bytes>>,
    tunnels: Arc<Semaphore>,
}

impl RelayLink {
    async fn send(&self, method: Method, uri: String, limit: Duration) -> Result<Response<Incoming>> {
        let request = Request::builder().method(method).uri(uri).body(Empty::new())?;
        Ok(timeout(limit, self.sender.clone().send_request(request)).await.context("its link does not answer")??)
    }

    /// Tells the host to ask for the members again. The first time, that also tells it that its link is taken.
    async fn announce_members(&self, limit: Duration) -> Result<()> {
        self.send(Method::POST, format!("https://{}/members", tls::SERVER_NAME), limit).await.map(drop)
    }

    async fn open_tunnel(&self) -> Result<TokioIo<Upgraded>> {
        let response = self.send(Method::CONNECT, format!("{}:443", tls::SERVER_NAME), HANDSHAKE).await?;
        Ok(TokioIo::new(hyper::upgrade::on(response).await?))
    }
}

/// Runs hyper's tasks for one link until the token is cancelled. One of them owns the socket, and would otherwise keep it
/// for as long as any tunnel is open.
#[derive(Clone)]
struct LinkTasks(CancellationToken);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for LinkTasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

/// The links that hosts have opened to this one.
pub struct Relay {
    links: Mutex<HashMap<Name, RelayLink>>,
    tunnels: Arc<Semaphore>,
}

/// Takes a link out of its relay when it ends, unless a later one has its place.
struct Registration<'a> {
    relay: &'a Relay,
    host: &'a Name,
    link: RelayLink,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut links = self.relay.links.lock();
        if links.get(self.host).is_some_and(|link| Arc::ptr_eq(&link.tunnels, &self.link.tunnels)) {
            links.remove(self.host);
        }
    }
}

impl Relay {
    pub(crate) fn new() -> Self {
        Self { links: Mutex::default(), tunnels: Arc::new(Semaphore::new(limits::TUNNELS)) }
    }

    /// The hosts that have a link to this one.
    pub fn hosts(&self) -> Vec<Name> {
        self.links.lock().keys().cloned().collect()
    }

    fn link(&self, host: &str) -> Option<RelayLink> {
        self.links.lock().get(&host.parse::<Name>().ok()?).cloned()
    }

    pub(crate) fn has(&self, host: &str) -> bool {
        self.link(host).is_some()
    }

    /// A tunnel for this host's own use.
    pub(crate) async fn open_tunnel(&self, host: &str) -> Result<impl Wire> {
        self.link(host).context("its link has ended")?.open_tunnel().await
    }

    fn register<'a>(&'a self, host: &'a Name, link: RelayLink) -> Result<Registration<'a>> {
        let mut links = self.links.lock();
        let has_room = links.len() < limits::RELAYED_HOSTS || links.contains_key(host);
        ensure!(has_room, "this host relays for its limit of {} hosts", limits::RELAYED_HOSTS);
        links.insert(host.clone(), link.clone());
        Ok(Registration { relay: self, host, link })
    }

    /// Keeps a host's link until that ends. `members` is told of each change of the members. When this future ends or is
    /// dropped, the link and its tunnels are closed.
    pub async fn serve_link(&self, host: &Name, wire: impl Wire, mut members: watch::Receiver<()>) -> Result<()> {
        if let Some(earlier) = self.link(host.as_str()) {
            ensure!(earlier.announce_members(EARLIER_LINK).await.is_err(), "it has a link that works already");
        }
        let reads = Activity::new();
        let closed = CancellationToken::new();
        let _close_on_drop = closed.clone().drop_guard();
        let (sender, connection) = http2::Builder::new(LinkTasks(closed))
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEP_ALIVE)
            .keep_alive_while_idle(true)
            // A ping may wait behind much else on a slow link, so `reads` decides when the link is dead.
            .keep_alive_timeout(4 * SILENCE)
            .handshake(TokioIo::new(reads.watch(wire)))
            .await?;
        let tunnels = Arc::new(Semaphore::new(limits::TUNNELS_TO_A_HOST));
        let registration = self.register(host, RelayLink { sender, tunnels })?;
        let announcing = async {
            while registration.link.announce_members(4 * SILENCE).await.is_ok() && members.changed().await.is_ok() {
                sleep(GATHER).await;
                members.mark_unchanged();
            }
        };
        tokio::select! {
            ended = connection => Ok(ended?),
            () = announcing => Ok(()),
            () = reads.silence(SILENCE) => bail!("nothing has come for {SILENCE:?}"),
        }
    }

    async fn admit_tunnel(&self, host: &str) -> Result<(TokioIo<Upgraded>, [OwnedSemaphorePermit; 2])> {
        let link = self.link(host).context("it has no link to this relay")?;
        let take = |places: &Arc<Semaphore>| places.clone().try_acquire_owned().ok();
        let places = take(&self.tunnels).zip(take(&link.tunnels)).context("this relay has its limit of tunnels")?;
        Ok((link.open_tunnel().await?, places.into()))
    }

    /// Reads the name of the host that a caller wants, answers with an empty text or a refusal, and joins the two.
    pub async fn serve_tunnel(&self, mut caller: impl Wire) -> Result<()> {
        let host = timeout(HANDSHAKE, read_text(&mut caller)).await??;
        match self.admit_tunnel(&host).await {
            Ok((mut tunnel, _places)) => {
                write_text(&mut caller, "").await?;
                copy_bidirectional(&mut caller, &mut tunnel).await?;
                Ok(())
            }
            Err(why) => write_text(&mut caller, &format!("{why:#}")).await,
        }
    }
}

/// The caller's half of [`Relay::serve_tunnel`].
pub(crate) async fn ask_for_tunnel(relay: &mut impl Wire, host: &str) -> Result<()> {
    write_text(relay, host).await?;
    let refusal = read_text(relay).await?;
    ensure!(refusal.is_empty(), refusal);
    Ok(())
}

/// A text is one byte of length and then UTF-8.
async fn write_text(wire: &mut impl Wire, text: &str) -> Result<()> {
    let text = clip(text, u8::MAX.into());
    wire.write_all(&[&[u8::try_from(text.len())?], text.as_bytes()].concat()).await?;
    Ok(wire.flush().await?)
}

async fn read_text(wire: &mut impl Wire) -> Result<String> {
    let mut text = vec![0; wire.read_u8().await?.into()];
    wire.read_exact(&mut text).await?;
    Ok(String::from_utf8(text)?)
}

/// The dialling host's half of [`Relay::serve_link`]. Each tunnel is served in a task of its own.
pub async fn answer_relay<F: Future<Output = ()> + Send>(
    wire: impl Wire,
    on_members_changed: impl Fn(),
    serve_tunnel: impl Fn(Box<dyn Wire>) -> F + Clone + Send + 'static,
) -> Result<()> {
    let service = service_fn(|request: Request<Incoming>| {
        if request.method() == Method::CONNECT {
            let serve_tunnel = serve_tunnel.clone();
            tokio::spawn(async move {
                if let Ok(tunnel) = hyper::upgrade::on(request).await {
                    serve_tunnel(Box::new(TokioIo::new(tunnel))).await;
                }
            });
        } else {
            on_members_changed();
        }
        std::future::ready(Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new())))
    });
    let reads = Activity::new();
    let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    // The relay needs a few streams of its own, beside its callers' tunnels.
    builder.max_concurrent_streams(u32::try_from(limits::TUNNELS_TO_A_HOST)? + 8);
    tokio::select! {
        ended = builder.serve_connection(TokioIo::new(reads.watch(wire)), service) => Ok(ended?),
        () = reads.silence(SILENCE) => bail!("nothing has come for {SILENCE:?}"),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_link_that_its_relay_gives_up_is_closed_even_while_a_tunnel_is_open() {
        let (relay, host) = (Relay::new(), "edge".parse().unwrap());
        let (near, far) = duplex(limits::KIB);
        let echo = |tunnel| async move {
            let (mut from, mut to) = tokio::io::split(tunnel);
            let _ = tokio::io::copy(&mut from, &mut to).await;
        };
        let linked = watch::Sender::new(false);
        let mut is_linked = linked.subscribe();
        let answering = tokio::spawn(answer_relay(far, move || _ = linked.send_replace(true), echo));
        let members = watch::Sender::new(());
        let opening = async {
            is_linked.wait_for(|it| *it).await.unwrap();
            let mut tunnel = relay.open_tunnel("edge").await.unwrap();
            write_text(&mut tunnel, "hello").await.unwrap();
            assert_eq!(read_text(&mut tunnel).await.unwrap(), "hello");
            tunnel
        };
        // The listener drops `serve_link` in the same way when the host is revoked.
        let mut tunnel = tokio::select! {
            ended = relay.serve_link(&host, near, members.subscribe()) => panic!("the link has ended: {ended:?}"),
            tunnel = opening => tunnel,
        };

        assert!(timeout(KEEP_ALIVE, answering).await.is_ok(), "the host still has its link");
        assert!(read_text(&mut tunnel).await.is_err());
    }
}
