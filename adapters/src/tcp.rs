//! `tcp`: checks and plain-text requests against named endpoints, which may be Unix sockets.

use std::{collections::BTreeMap, io, path::Path, time::Instant};

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::{
    io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _},
    net::{TcpStream, UnixStream},
};
use wvm_types::{Fault, Name, Problems, Short, Span, limits, text::clip};

use crate::{
    Adapter, Operation, Resource, Secrets,
    certificate::{self, Certificate},
    failed,
    operation::Call,
    response::{DEFAULT_TIMEOUT, Response, check_local},
    work::{Answer, Work},
};

pub fn adapter() -> Adapter {
    let operations = vec![
        Operation::read("check", check),
        Operation::read("certificate", certificate),
        Operation::change("request", request, |_| Response::new(Instant::now(), None, b"", None)),
    ];
    Adapter::new("tcp", Resource::Name, operations)
        .configured_in("tcp.endpoints", |spec| spec.tcp.endpoints.keys().collect())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tcp {
    endpoints: BTreeMap<Name, Short<Endpoint>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "TcpEndpoint")]
struct Endpoint {
    /// `host:port`, or the path of a Unix socket.
    address: String,
    /// What `tcp.check` sends. By writing it here, the host vouches that it changes nothing.
    send: Option<String>,
    /// The text that `tcp.check` must then receive.
    until: Option<String>,
}

impl From<String> for Endpoint {
    fn from(address: String) -> Self {
        Self { address, send: None, until: None }
    }
}

impl Tcp {
    pub fn check(&mut self, base: &Path, secrets: &Secrets, problems: &mut Problems) {
        for (name, Short(Endpoint { address, send, until })) in &mut self.endpoints {
            let path = format!("adapters/tcp/endpoints/{name}");
            let has_a_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
            if address.contains('/') && !address.contains("://") {
                *address = base.join(&*address).to_string_lossy().into_owned();
            } else if address.contains('/') || !has_a_port {
                problems.add(&path, "write an endpoint as \"host:port\", or as the path of a Unix socket");
            }
            if send.is_some() && until.is_none() {
                problems.add(format!("{path}/send"), "say what a healthy answer contains, with `until`");
            }
            problems.take(format!("{path}/send"), secrets.fill(send));
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Dialogue {
    /// The text to send. Only `tcp.request` takes it.
    send: Option<String>,
    /// The text that the answer must contain, and that ends it.
    until: Option<String>,
    timeout: Option<Span>,
}

fn check(call: &Call<'_>, given: Dialogue) -> Result<Work<Response>, Fault> {
    let Short(endpoint) = call.resource(&call.spec().tcp.endpoints)?;
    if given.send.is_some() {
        return Err(failed("`tcp.check` sends only what the endpoint has in the host's file: use `tcp.request`"));
    }
    let until = given.until.or_else(|| endpoint.until.clone());
    Ok(converse(call, endpoint, Dialogue { send: endpoint.send.clone(), until, timeout: given.timeout }))
}

fn request(call: &Call<'_>, given: Dialogue) -> Result<Work<Response>, Fault> {
    let Short(endpoint) = call.resource(&call.spec().tcp.endpoints)?;
    if given.send.is_none() {
        return Err(failed(format!("`{}` needs the text to `send`", call.capability)));
    }
    Ok(converse(call, endpoint, given))
}

fn converse(call: &Call<'_>, endpoint: &Endpoint, dialogue: Dialogue) -> Work<Response> {
    let address = endpoint.address.clone();
    let timeout = call.bound(dialogue.timeout.unwrap_or(DEFAULT_TIMEOUT));
    Work::detailed(async move {
        let start = Instant::now();
        // It is nothing until there is a connection.
        let mut received = None;
        let exchange = async {
            match address.contains('/') {
                true => dialogue.talk(UnixStream::connect(&address).await?, received.insert(Vec::new())).await,
                false => dialogue.talk(TcpStream::connect(&address).await?, received.insert(Vec::new())).await,
            }
        };
        let result = tokio::time::timeout(timeout.duration(), exchange).await;
        let error = match (result, received.as_deref(), &dialogue.until) {
            (Ok(Ok(())), ..) => None,
            (Ok(Err(error)), None, _) => Some(check_local(&error).map(|()| error.to_string())?),
            (Ok(Err(error)), ..) => Some(error.to_string()),
            (Err(_), None | Some([]), _) => Some(format!("no answer in {timeout}")),
            (Err(_), Some(_), None) => {
                Some(format!("the answer had not ended in {timeout}: `until` names the text that ends it"))
            }
            (Err(_), Some(bytes), Some(until)) => {
                let said = clip(String::from_utf8_lossy(bytes).trim(), 200);
                Some(format!("after {timeout} the answer lacks {until:?}: it is {said:?}"))
            }
        };
        let settled = error.is_none() || received.is_none();
        Ok(Answer { settled, ..Response::new(start, None, &received.unwrap_or_default(), error).into() })
    })
}

impl Dialogue {
    async fn talk(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin, received: &mut Vec<u8>) -> io::Result<()> {
        match (&self.send, &self.until) {
            (None, None) => return Ok(()),
            (text, _) => stream.write_all(text.as_deref().unwrap_or_default().as_bytes()).await?,
        }
        let complete = |received: &[u8]| {
            self.until.as_ref().is_some_and(|until| String::from_utf8_lossy(received).contains(until))
        };
        while !complete(received) {
            if received.len() > limits::CAPTURE_BYTES || stream.read_buf(received).await? == 0 {
                return self
                    .until
                    .as_ref()
                    .map_or(Ok(()), |until| Err(io::Error::other(format!("the answer lacks {until:?}"))));
            }
        }
        Ok(())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Handshake {
    /// The server name to ask for.
    name: Option<String>,
    timeout: Option<Span>,
}

fn certificate(call: &Call<'_>, Handshake { name, timeout }: Handshake) -> Result<Work<Certificate>, Fault> {
    let address = call.resource(&call.spec().tcp.endpoints)?.0.address.clone();
    let capability = call.capability.clone();
    Ok(Work::new(async move {
        let handshake = Box::pin(certificate::of_server(&address, name));
        let shown = tokio::time::timeout(timeout.unwrap_or(DEFAULT_TIMEOUT).duration(), handshake).await;
        shown.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|why| failed(format!("`{capability}`: {why}")))
    }))
}
