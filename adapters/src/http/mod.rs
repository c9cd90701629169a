//! `http`: requests to named endpoints.

mod endpoint;
mod exposition;
mod tls;

use std::{collections::BTreeMap, path::Path, time::Instant};

use reqwest::{Client, Method, header::TRANSFER_ENCODING};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use wvm_types::{Fault, Name, Pattern, Problems, Several, Short, Span, limits, text::cause};

use self::exposition::{Scrape, Selector};
use crate::{
    Adapter, Coverage, Operation, Resource, Sampling, Secrets, failed,
    operation::Call,
    response::{Response, check_local, io_error},
    scalar::Scalar,
    work::{Answer, Work},
};

pub use endpoint::Endpoint;

pub fn adapter() -> Adapter {
    let dry_run = |_: &Request| Response::new(Instant::now(), Some(200), b"", None);
    let operations = vec![
        Operation::read("get", |call, request| exchange(call, Method::GET, request)),
        Operation::read("head", |call, request| exchange(call, Method::HEAD, request)),
        Operation::read("scrape", scrape).sampled_as(Sampling::Series),
        Operation::change("post", |call, request| exchange(call, Method::POST, request), dry_run),
        Operation::change("put", |call, request| exchange(call, Method::PUT, request), dry_run),
        Operation::change("patch", |call, request| exchange(call, Method::PATCH, request), dry_run),
        Operation::change("delete", |call, request| exchange(call, Method::DELETE, request), dry_run),
    ];
    Adapter::new("http", Resource::Name, operations)
        .configured_in("http.endpoints", |spec| spec.http.endpoints.keys().collect())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    endpoints: BTreeMap<Name, Short<Endpoint>>,
}

impl Http {
    pub fn check(&mut self, base: &Path, secrets: &Secrets, problems: &mut Problems) {
        for (name, Short(endpoint)) in &mut self.endpoints {
            problems.take(format!("adapters/http/endpoints/{name}"), endpoint.check(base, secrets));
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    /// Beneath the endpoint's own.
    pub path: String,
    pub query: BTreeMap<String, Scalar>,
    pub headers: BTreeMap<String, String>,
    pub body: Option<String>,
    /// A body to send as JSON.
    pub json: Option<Value>,
    pub timeout: Option<Span>,
}

fn exchange(call: &Call<'_>, method: Method, request: Request) -> Result<Work<Response>, Fault> {
    let Short(endpoint) = call.resource(&call.spec().http.endpoints)?;
    let outgoing = Outgoing::new(call, endpoint, method, request)?;
    Ok(Work::detailed(async move {
        let start = Instant::now();
        let Reply { status, body, error, settled } = outgoing.send(limits::CAPTURE_BYTES).await?;
        Ok(Answer { settled, ..Response::new(start, status, &body, error).into() })
    }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ScrapeRequest {
    metrics: Several<String>,
    /// The value, or the values, that each of these labels must have.
    #[serde(default)]
    labels: BTreeMap<String, Several<String>>,
    /// The regular expression that each of these labels must match whole.
    #[serde(default)]
    label_patterns: BTreeMap<String, Pattern>,
    #[serde(default)]
    path: String,
    #[serde(default)]
    query: BTreeMap<String, Scalar>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    timeout: Option<Span>,
}

/// A scrape that fails is a fault and not an answer, so that a probe is then unknown.
fn scrape(call: &Call<'_>, request: ScrapeRequest) -> Result<Work<Scrape>, Fault> {
    let ScrapeRequest { metrics, labels, label_patterns, path, query, headers, timeout } = request;
    let capability = call.capability.clone();
    if metrics.is_empty() {
        return Err(failed(format!("`{capability}` takes the names of `metrics`")));
    }
    let Short(endpoint) = call.resource(&call.spec().http.endpoints)?;
    let request = Request { path, query, headers, timeout, ..Request::default() };
    let outgoing = Outgoing::new(call, endpoint, Method::GET, request)?;
    Ok(Work::detailed(async move {
        let Reply { body, error, .. } = outgoing.send(limits::SCRAPE_BYTES).await?;
        let read = move || {
            error.map_or(limits::check_size("the answer", body.len(), limits::SCRAPE_BYTES), Err)?;
            exposition::read(&String::from_utf8_lossy(&body), &Selector { metrics, labels, label_patterns })
        };
        let scrape = tokio::task::spawn_blocking(read).await.map_err(failed)?;
        let scrape = scrape.map_err(|why| failed(format!("`{capability}`: {why}")))?;
        Ok(Answer { coverage: Coverage { unknown_values: scrape.nan_values, ..Coverage::default() }, ..scrape.into() })
    }))
}

/// A request that has been checked.
pub struct Outgoing {
    client: Client,
    request: reqwest::Request,
    timeout: Span,
}

pub struct Reply {
    pub status: Option<u16>,
    pub body: Vec<u8>,
    pub error: Option<String>,
    pub settled: bool,
}

impl Outgoing {
    pub fn new(call: &Call<'_>, endpoint: &Endpoint, method: Method, given: Request) -> Result<Self, Fault> {
        let query = given.query.into_iter().map(|(key, Scalar(value))| (key, value)).collect();
        let url = endpoint.url(&given.path, &query)?;
        let timeout = call.bound(given.timeout.unwrap_or(endpoint.timeout()));
        let client = endpoint.client()?.clone();
        let mut request = client.request(method, url).timeout(timeout.duration());
        let lowered = |(name, value): (&String, &String)| (name.to_lowercase(), value.clone());
        let mut headers: BTreeMap<String, String> = given.headers.iter().map(lowered).collect();
        let steers = |name: &&String| {
            matches!(name.as_str(), "host" | "content-length" | "transfer-encoding") || name.contains("method")
        };
        if let Some(name) = headers.keys().find(steers) {
            return Err(Fault::Denied(format!("only the host's file may set the header `{name}`")));
        }
        match (given.body, given.json) {
            (Some(_), Some(_)) => {
                return Err(failed(format!("give `{}` a `body` or `json`, not both", call.capability)));
            }
            (Some(body), None) => request = request.body(endpoint.complete_body(body)?),
            (None, Some(json)) => {
                headers.entry("content-type".into()).or_insert("application/json".into());
                request = request.body(endpoint.complete_body(json.to_string())?);
            }
            (None, None) => {}
        }
        headers.extend(endpoint.headers.iter().map(lowered));
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value)).build();
        let request =
            request.map_err(|error| failed(format!("`{}` cannot be sent: {}", call.capability, cause(&error))))?;
        Ok(Self { client, request, timeout })
    }

    /// It stops reading once the body is over `limit`.
    pub async fn send(self, limit: usize) -> Result<Reply, Fault> {
        let mut status = None;
        let mut body = Vec::new();
        let result: reqwest::Result<_> = async {
            let mut reply = self.client.execute(self.request).await?;
            status = Some(reply.status().as_u16());
            let ends_with_its_connection = reply.version() < reqwest::Version::HTTP_2
                && reply.content_length().is_none()
                && !reply.headers().contains_key(TRANSFER_ENCODING);
            while body.len() <= limit {
                match reply.chunk().await {
                    Ok(Some(chunk)) => body.extend(chunk),
                    Ok(None) => break,
                    // Python's servers, among others, close a TLS connection without saying that they will.
                    Err(error) if ends_with_its_connection && is_abrupt_end(&error) => break,
                    Err(error) => return Err(error),
                }
            }
            Ok(reply.status())
        }
        .await;
        let (error, settled) = match result {
            Ok(status) => ((!status.is_success()).then(|| format!("it answered {status}")), true),
            Err(error) if error.is_timeout() => (Some(format!("no answer in {}", self.timeout)), false),
            Err(error) => {
                io_error(&error).filter(|_| error.is_connect()).map_or(Ok(()), check_local)?;
                (Some(cause(&error)), error.is_connect())
            }
        };
        Ok(Reply { status, body, error, settled })
    }
}

fn is_abrupt_end(error: &reqwest::Error) -> bool {
    io_error(error).is_some_and(|error| error.kind() == std::io::ErrorKind::UnexpectedEof)
}
