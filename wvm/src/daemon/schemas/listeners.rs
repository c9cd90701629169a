//! Listeners for older sources, whose lines a packager makes events of.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt as _, AsyncReadExt as _, BufReader},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::mpsc,
};
use tracing::{debug, warn};
use wvm_gauges::Packager;
use wvm_types::{limits, text::clip};

use super::{Standing, Unread};
use crate::{
    config::{Endpoint, Listening},
    daemon::{
        Node,
        listener::{Place, accept_all},
    },
};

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

    pub async fn serve(self, node: Arc<Node>) {
        let ((lines, waiting), endpoint) = (mpsc::channel(QUEUE), self.endpoint);
        tokio::spawn(package_all(node.clone(), endpoint, waiting));
        match self.socket {
            Socket::Tcp(listener) => {
                accept_all(listener, |stream, sender, place| {
                    let (lines, listening) =
                        (lines.clone(), node.listening(endpoint).filter(|it| it.admits(sender.ip())));
                    async move {
                        let Some(listening) = listening else { return };
                        let counts = matches!(listening.format, Some(Packager::Syslog));
                        converse((stream, sender, place), counts, lines)
                            .await
                            .unwrap_or_else(|why| debug!(%sender, "{why:#}"));
                    }
                })
                .await;
            }
            Socket::Udp(socket) => {
                let mut packet = vec![0; LINE_BYTES];
                loop {
                    let Ok((length, sender)) = socket.recv_from(&mut packet).await else { continue };
                    let Some(listening) = node.listening(endpoint).filter(|it| it.admits(sender.ip())) else {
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
    counts: bool,
    lines: mpsc::Sender<Line>,
) -> Result<()> {
    let mut stream = BufReader::new(stream);
    while let Some(line) = tokio::time::timeout(IDLE, frame(&mut stream, counts)).await?? {
        place.keep(false);
        lines.send((line, sender)).await?;
    }
    Ok(())
}

/// One line. With `counts` it may be its length, a space and then a message that starts with `<`, as in RFC 6587. A long one is cut.
async fn frame(stream: &mut (impl AsyncBufRead + Unpin), counts: bool) -> Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    while counts && line.len() < 9 && stream.fill_buf().await?.first().is_some_and(u8::is_ascii_digit) {
        line.push(stream.read_u8().await?);
    }
    if let Ok(length) = String::from_utf8_lossy(&line).parse()
        && stream.fill_buf().await?.starts_with(b" ")
    {
        line.push(stream.read_u8().await?);
        if stream.fill_buf().await?.starts_with(b"<") {
            let (mut message, mut kept) = (stream.take(length), Vec::new());
            (&mut message).take(LINE_BYTES as u64).read_to_end(&mut kept).await?;
            tokio::io::copy(&mut message, &mut tokio::io::sink()).await?;
            ensure!(message.limit() == 0, "the last message was cut short");
            return Ok(Some(kept));
        }
    }
    stream.take(LINE_BYTES as u64).read_until(b'\n', &mut line).await?;
    let mut rest = line.clone();
    while rest.last().is_some_and(|last| *last != b'\n') {
        rest.clear();
        stream.take(LINE_BYTES as u64).read_until(b'\n', &mut rest).await?;
    }
    Ok(Some(line).filter(|line| !line.is_empty()))
}

/// These senders cannot be told to try again, so their lines wait here until they are committed.
async fn package_all(node: Arc<Node>, endpoint: Endpoint, mut waiting: mpsc::Receiver<Line>) {
    let mut lines = Vec::new();
    while waiting.recv_many(&mut lines, QUEUE).await > 0 {
        let Some(listening) = node.listening(endpoint) else { return };
        let mut has_complained = false;
        while let Err(why) =
            node.take_in_events(lines.iter().filter_map(|line| node.package(&listening, line)).collect()).await
        {
            if !std::mem::replace(&mut has_complained, true) {
                warn!(%endpoint, "its lines are waiting: {why:#}");
            }
            tokio::time::sleep(TRY_AGAIN).await;
        }
        lines.clear();
    }
}

impl Node {
    fn listening(&self, endpoint: Endpoint) -> Option<Arc<Listening>> {
        self.settings().listeners.iter().find(|it| it.listen == endpoint).cloned()
    }

    fn package(&self, listening: &Listening, (bytes, sender): &Line) -> Option<Unread> {
        let xml = matches!(listening.format, Some(Packager::Xml)).then(|| wvm_schemas::xml::decode(bytes, ""));
        let line = xml.clone().and_then(Result::ok).unwrap_or_else(|| String::from_utf8_lossy(bytes).into_owned());
        let line = Some(line.trim_end_matches(['\r', '\n', '\0'])).filter(|line| !line.trim().is_empty())?;
        let mut event = self.new_event(&listening.kind, listening.listen.to_string(), json!({"line": line}));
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
                event.data = json!({"line": clip(line, limits::LINE_BYTES)});
                Some(Unread { standing: Standing::Malformed(why), ..event.into() })
            }
        }
    }
}
