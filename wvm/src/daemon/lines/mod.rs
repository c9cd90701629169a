//! Listeners for older sources, whose lines a packager makes events of.

mod drops;
mod framing;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use serde_json::json;
use tokio::{
    io::BufReader,
    net::{TcpListener, TcpStream, UdpSocket},
    sync::mpsc,
};
use tracing::{debug, warn};
use wvm_gauges::Packager;
use wvm_node::{ReadState, Unread};
use wvm_types::{limits, text::clip};

use self::framing::Framing;
use super::{
    Daemon,
    listener::{Place, accept_all},
};
use crate::config::{Endpoint, Listening};

pub use drops::DropCounts;

const QUEUE: usize = 1024;
const LINE_BYTES: usize = limits::EVENT_BYTES;
const IDLE: Duration = Duration::from_secs(3600);
const TRY_AGAIN: Duration = Duration::from_millis(250);

type Line = (Vec<u8>, SocketAddr);

pub struct Listener {
    endpoint: Endpoint,
    socket: Socket,
}

enum Socket {
    Udp(UdpSocket),
    Tcp(TcpListener),
}

impl Listener {
    pub async fn bind(endpoint: Endpoint) -> Result<Self> {
        let socket = match endpoint {
            Endpoint::Udp(address) => UdpSocket::bind(address).await.map(Socket::Udp),
            Endpoint::Tcp(address) => TcpListener::bind(address).await.map(Socket::Tcp),
        };
        Ok(Self { endpoint, socket: socket.with_context(|| format!("cannot listen on {endpoint}"))? })
    }

    pub async fn serve(self, daemon: Arc<Daemon>) {
        let ((lines, waiting), endpoint) = (mpsc::channel(QUEUE), self.endpoint);
        daemon.node.env().spawn("packaging lines", package_all(daemon.clone(), endpoint, waiting));
        match self.socket {
            Socket::Tcp(listener) => {
                accept_all(listener, |stream, sender, place| {
                    let (lines, listening) =
                        (lines.clone(), daemon.listening(endpoint).filter(|it| it.admits(sender.ip())));
                    async move {
                        let Some(listening) = listening else { return };
                        converse((stream, sender, place), Framing::of(listening.format.as_ref()), lines)
                            .await
                            .unwrap_or_else(|why| debug!(%sender, "{why:#}"));
                    }
                })
                .await;
            }
            Socket::Udp(socket) => {
                if let Err(why) = daemon.telemetry.dropped_datagrams.watch(endpoint, &socket) {
                    warn!(%endpoint, "the datagrams that the kernel drops cannot be counted: {why}");
                }
                let mut packet = vec![0; LINE_BYTES];
                loop {
                    let Ok((length, sender)) = socket.recv_from(&mut packet).await else { continue };
                    let Some(listening) = daemon.listening(endpoint).filter(|it| it.admits(sender.ip())) else {
                        continue;
                    };

                    let is_one = matches!(listening.format, Some(Packager::Syslog | Packager::Xml));
                    for line in packet[..length].split(|c| *c == b'\n' && !is_one) {
                        drop(lines.send((line.into(), sender)).await);
                    }
                }
            }
        }
    }
}

async fn converse(
    (stream, sender, place): (TcpStream, SocketAddr, Place),
    mut framing: Framing,
    lines: mpsc::Sender<Line>,
) -> Result<()> {
    let mut stream = BufReader::new(stream);
    while let Some(line) = tokio::time::timeout(IDLE, framing.next(&mut stream)).await?? {
        place.keep(false);
        lines.send((line, sender)).await?;
    }
    Ok(())
}

/// These senders cannot be told to try again, so their lines wait here until they are committed.
async fn package_all(daemon: Arc<Daemon>, endpoint: Endpoint, mut waiting: mpsc::Receiver<Line>) {
    let mut lines = Vec::new();
    while waiting.recv_many(&mut lines, QUEUE).await > 0 {
        let Some(listening) = daemon.listening(endpoint) else { return };
        let mut has_complained = false;
        while let Err(why) = daemon
            .node
            .events()
            .take_in(lines.iter().filter_map(|line| daemon.package(&listening, line)).collect())
            .await
        {
            if !std::mem::replace(&mut has_complained, true) {
                warn!(%endpoint, "its lines are waiting: {why:#}");
            }
            tokio::time::sleep(TRY_AGAIN).await;
        }
        lines.clear();
    }
}

impl Daemon {
    fn listening(&self, endpoint: Endpoint) -> Option<Arc<Listening>> {
        self.settings().listeners.iter().find(|it| it.listen == endpoint).cloned()
    }

    fn package(&self, listening: &Listening, (bytes, sender): &Line) -> Option<Unread> {
        let xml = matches!(listening.format, Some(Packager::Xml)).then(|| wvm_schemas::xml::decode(bytes, ""));
        let line = xml.clone().and_then(Result::ok).unwrap_or_else(|| String::from_utf8_lossy(bytes).into_owned());
        let line = Some(line.trim_end_matches(['\r', '\n', '\0'])).filter(|line| !line.trim().is_empty())?;
        let mut event =
            self.node.events().new_event(&listening.kind, listening.listen.to_string(), json!({"line": line}));
        event.attributes.insert("sender".into(), sender.ip().to_canonical().to_string().into());
        event.attributes.extend(listening.schema.as_deref().map(|uri| ("dataschema".into(), uri.into())));
        let mut packaged = listening.format.as_ref().map_or(Ok(true), |format| format.package(line, &mut event));
        if let (Ok(true), Some(inner), Some(message)) = (&packaged, &listening.message, event.data["message"].as_str())
        {
            let message = message.to_owned();
            let header = event.data.take();
            packaged = inner.package(&message, &mut event);
            let promoted =
                ["facility", "severity", "hostname", "app"].into_iter().filter(|name| !header[name].is_null());
            event.attributes.extend(promoted.map(|name| (name.into(), header[name].clone())));
        }
        match xml.transpose().and(packaged).and_then(|is_match| event.check().map(|()| is_match)) {
            Ok(is_match) => is_match.then(|| event.into()),
            Err(why) => {
                event.data = json!({"line": clip(line, limits::EXCERPT_BYTES)});
                Some(Unread { read_state: ReadState::Malformed(why), ..event.into() })
            }
        }
    }
}
