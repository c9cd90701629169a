//! `tcp`: checks and plain-text requests against named endpoints, which may be Unix sockets.

use std::{collections::BTreeMap, io, path::Path, time::Instant};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _},
    net::{TcpStream, UnixStream},
};
use wvm_types::{Capability, Effect, Fault, Name, Problems, Span, limits};

use crate::{
    Adapter, Answer, Prepared, arguments, certificate, failed,
    http::{DEFAULT_TIMEOUT, response},
    resource,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tcp {
    /// `host:port`, or a path.
    endpoints: BTreeMap<Name, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    send: Option<String>,
    until: Option<String>,
    timeout: Option<Span>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Handshake {
    name: Option<String>,
    timeout: Option<Span>,
}

impl Tcp {
    pub fn check(&mut self, base: &Path, problems: &mut Problems) {
        for (name, address) in &mut self.endpoints {
            if address.contains('/') && !address.contains("://") {
                *address = base.join(&*address).to_string_lossy().into_owned();
            } else if address.contains('/')
                || address.rsplit_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_err())
            {
                let why = "write an endpoint as \"host:port\", or as the path of a Unix socket";
                problems.add(format!("adapters/tcp/endpoints/{name}"), why);
            }
        }
    }
}

impl Adapter for Tcp {
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let address = resource(&self.endpoints, call, "tcp.endpoints")?.clone();
        if call.operation() == "certificate" {
            let (Handshake { name, timeout }, call) = (arguments(call, args)?, call.clone());
            return Ok(Prepared::new(Effect::Read, Value::Null, async move {
                let shown = tokio::time::timeout(
                    timeout.unwrap_or(DEFAULT_TIMEOUT).duration(),
                    Box::pin(certificate::of_server(&address, name)),
                );
                shown
                    .await
                    .unwrap_or_else(|elapsed| Err(elapsed.into()))
                    .map_err(|why| failed(format!("`{call}`: {why}")))
            }));
        }
        let request: Request = arguments(call, args)?;
        let effect = match (call.operation(), &request.send) {
            ("check", None) => Effect::Read,
            ("check", Some(_)) => return Err(failed("`tcp.check` sends nothing: use `tcp.request`")),
            (_, Some(_)) => Effect::Change,
            (_, None) => return Err(failed(format!("`{call}` needs the text to `send`"))),
        };
        Ok(Prepared::new(effect, response(Instant::now(), None, b"", None), async move {
            let (start, timeout) = (Instant::now(), request.timeout.unwrap_or(DEFAULT_TIMEOUT));
            let mut heard = None;
            let exchange = async {
                match address.contains('/') {
                    true => request.talk(UnixStream::connect(&address).await?, heard.insert(Vec::new())).await,
                    false => request.talk(TcpStream::connect(&address).await?, heard.insert(Vec::new())).await,
                }
            };
            let error = match tokio::time::timeout(timeout.duration(), exchange).await {
                Ok(result) => result.err().map(|error| error.to_string()),
                Err(_) if heard.as_ref().is_none_or(Vec::is_empty) => Some(format!("no answer in {timeout}")),
                Err(_) => Some(format!("the answer had not ended in {timeout}: `until` names the text that ends it")),
            };
            let settled = error.is_none() || heard.is_none();
            Ok(Answer { value: response(start, None, &heard.unwrap_or_default(), error), settled })
        }))
    }

    fn resources(&self) -> Vec<&Name> {
        self.endpoints.keys().collect()
    }
}

impl Request {
    async fn talk(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin, heard: &mut Vec<u8>) -> io::Result<()> {
        match (&self.send, &self.until) {
            (None, None) => return Ok(()),
            (text, _) => stream.write_all(text.as_deref().unwrap_or_default().as_bytes()).await?,
        }
        let complete =
            |heard: &[u8]| self.until.as_ref().is_some_and(|until| String::from_utf8_lossy(heard).contains(until));
        while !complete(heard) {
            if heard.len() > limits::CAPTURE_BYTES || stream.read_buf(heard).await? == 0 {
                return self
                    .until
                    .as_ref()
                    .map_or(Ok(()), |until| Err(io::Error::other(format!("the answer lacks {until:?}"))));
            }
        }
        Ok(())
    }
}
