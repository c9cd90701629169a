//! `http`: requests to named endpoints. It follows no redirect and uses no proxy, so it reaches nothing else.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Instant,
};

use reqwest::{Certificate, Client, Method, Url, redirect::Policy};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_types::{
    Capability, Effect, Fault, Name, Problems, Several, Short, Span, limits,
    text::{cause, clip},
};

use crate::{Adapter, Answer, Prepared, arguments, exposition, failed, resource, scalar::Scalar};

pub const DEFAULT_TIMEOUT: Span = Span::seconds(5);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    endpoints: BTreeMap<Name, Short<Endpoint>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Endpoint {
    url: String,
    timeout: Option<Span>,
    /// Sent with every request, in place of a worklet's of the same name.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Trusted in place of the system's certificates.
    ca: Option<PathBuf>,
    #[serde(skip)]
    client: OnceLock<Client>,
}

impl From<String> for Endpoint {
    fn from(url: String) -> Self {
        Self { url, ..Self::default() }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    #[serde(default)]
    path: String,
    #[serde(default)]
    query: BTreeMap<String, Scalar>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    body: Option<String>,
    json: Option<Value>,
    #[serde(default)]
    metrics: Several<String>,
    timeout: Option<Span>,
}

impl Http {
    pub fn check(&mut self, (base, secrets): (&Path, &crate::Secrets), problems: &mut Problems) {
        for (name, Short(endpoint)) in &mut self.endpoints {
            problems.take(format!("adapters/http/endpoints/{name}"), endpoint.check(base, secrets));
        }
    }
}

impl Endpoint {
    pub fn check(&mut self, base: &Path, secrets: &crate::Secrets) -> Result<(), Fault> {
        secrets.fill(self.headers.values_mut().chain([&mut self.url])).map_err(failed)?;
        self.ca = self.ca.as_ref().map(|path| base.join(path));
        self.url("", &BTreeMap::new()).and_then(|_| self.certificates()).map(drop)
    }

    pub fn timeout(&self) -> Span {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// The URL of `path` beneath this endpoint.
    pub fn url(&self, path: &str, pairs: &BTreeMap<String, String>) -> Result<Url, Fault> {
        let base = Url::parse(&self.url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.ok_or_else(|| failed("write an endpoint as a URL, such as \"http://127.0.0.1:8080\""))?;
        let (path, query) = path.split_once('?').map_or((path, None), |(path, query)| (path, Some(query)));
        let mut url = base.clone();
        url.set_query(query);
        let mut keys = url.query_pairs().map(|(key, _)| key.into_owned()).chain(pairs.keys().cloned());
        if let Some(key) = keys.find(|key| base.query_pairs().any(|(fixed, _)| fixed == *key)) {
            return Err(Fault::Denied(format!("the host's file has set `{key}` in the query")));
        }
        if base.query().is_some() || !pairs.is_empty() {
            url.query_pairs_mut().extend_pairs(pairs).extend_pairs(base.query_pairs());
        }
        if path.is_empty() {
            return Ok(url);
        }
        let prefix = format!("{}/", base.path().trim_end_matches('/'));
        url.set_path(&format!("{prefix}{}", path.trim_start_matches('/')));
        // Some servers decode a path before they resolve it.
        let decoded = url.path().to_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "/");
        if !url.path().starts_with(&prefix) || decoded.split(['/', ';']).any(|segment| segment == "..") {
            return Err(Fault::Denied(format!("the path {:?} leads out of its endpoint", clip(path, 120))));
        }
        Ok(url)
    }

    fn certificates(&self) -> Result<Option<Vec<Certificate>>, Fault> {
        let Some(path) = &self.ca else { return Ok(None) };
        let found = std::fs::read(path).map_err(|error| failed(format!("cannot read {}: {error}", path.display())))?;
        let found = Certificate::from_pem_bundle(&found).ok().filter(|found| !found.is_empty());
        found.map(Some).ok_or_else(|| failed(format!("{} holds no PEM certificate", path.display())))
    }

    pub fn client(&self, url: &Url) -> Result<&Client, Fault> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        // With no pool, a check says whether the server takes new connections.
        let builder = Client::builder().no_proxy().redirect(Policy::none()).pool_max_idle_per_host(0).user_agent("wvm");
        let builder = match self.certificates()? {
            None if url.scheme() == "https" => builder,
            only => builder.tls_certs_only(only.unwrap_or_default()),
        };
        let client = builder.build().map_err(|error| failed(cause(&error)))?;
        Ok(self.client.get_or_init(|| client))
    }
}

impl Adapter for Http {
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let Short(endpoint) = resource(&self.endpoints, call, "http.endpoints")?;
        let (given, is_scrape): (Request, _) = (arguments(call, args)?, call.operation() == "scrape");
        if is_scrape == given.metrics.is_empty() {
            return Err(failed("`http.scrape`, and no other operation, takes the names of `metrics`"));
        }
        let url =
            endpoint.url(&given.path, &given.query.into_iter().map(|(key, Scalar(value))| (key, value)).collect())?;
        let method = Method::from_bytes(if is_scrape { "get" } else { call.operation() }.to_uppercase().as_bytes())
            .map_err(failed)?;
        let effect = if method.is_safe() { Effect::Read } else { Effect::Change };
        let timeout = given.timeout.unwrap_or(endpoint.timeout());
        let client = endpoint.client(&url)?.clone();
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
            (Some(_), Some(_)) => return Err(failed(format!("give `{call}` a `body` or `json`, not both"))),
            (Some(body), None) => request = request.body(body),
            (None, Some(json)) => {
                headers.entry("content-type".into()).or_insert("application/json".into());
                request = request.body(json.to_string());
            }
            (None, None) => {}
        }
        headers.extend(endpoint.headers.iter().map(lowered));
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value)).build();
        let request = request.map_err(|error| failed(format!("`{call}` cannot be sent: {}", cause(&error))))?;
        if is_scrape {
            let call = call.clone();
            return Ok(Prepared::new(effect, Value::Null, async move {
                scrape(&client, request, timeout, &given.metrics)
                    .await
                    .map_err(|why| failed(format!("`{call}`: {why}")))
            }));
        }
        let rehearsal = response(Instant::now(), Some(200), b"", None);
        Ok(Prepared::new(effect, rehearsal, async move { Ok(exchange(&client, request, timeout).await) }))
    }

    fn resources(&self) -> Vec<&Name> {
        self.endpoints.keys().collect()
    }
}

async fn exchange(client: &Client, request: reqwest::Request, timeout: Span) -> Answer {
    let start = Instant::now();
    let Reply { status, body, error, settled } = fetch(client, request, timeout, limits::CAPTURE_BYTES).await;
    Answer { value: response(start, status, &body, error), settled }
}

/// A scrape that fails is a fault and not an answer, so that a probe is then unknown.
async fn scrape(
    client: &Client,
    request: reqwest::Request,
    timeout: Span,
    metrics: &[String],
) -> Result<Value, String> {
    let Reply { body, error, .. } = fetch(client, request, timeout, limits::SCRAPE_BYTES).await;
    error.map_or(limits::check_size("the answer", body.len(), limits::SCRAPE_BYTES), Err)?;
    Ok(json!({"series": exposition::series(&String::from_utf8_lossy(&body), metrics)?}))
}

pub(crate) struct Reply {
    pub status: Option<u16>,
    pub body: Vec<u8>,
    pub error: Option<String>,
    pub settled: bool,
}

/// It stops reading once the body is over `limit`.
pub(crate) async fn fetch(client: &Client, request: reqwest::Request, timeout: Span, limit: usize) -> Reply {
    let (mut status, mut body) = (None, Vec::new());
    let result: reqwest::Result<_> = async {
        let mut reply = client.execute(request).await?;
        status = Some(reply.status().as_u16());
        while body.len() <= limit
            && let Some(chunk) = reply.chunk().await?
        {
            body.extend(chunk);
        }
        Ok(reply.status())
    }
    .await;
    let (error, settled) = match result {
        Ok(status) => ((!status.is_success()).then(|| format!("it answered {status}")), true),
        Err(error) if error.is_timeout() => (Some(format!("no answer in {timeout}")), false),
        Err(error) => (Some(cause(&error)), error.is_connect()),
    };
    Reply { status, body, error, settled }
}

/// The answer of `http` and `tcp`.
pub fn response(start: Instant, status: Option<u16>, body: &[u8], error: Option<String>) -> Value {
    let kept = &body[..body.len().min(limits::CAPTURE_BYTES)];
    json!({
        "ok": error.is_none(), "status": status, "body": String::from_utf8_lossy(kept),
        "truncated": kept.len() < body.len(), "error": error, "elapsed_ms": start.elapsed().as_micros() as f64 / 1000.0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_beneath_its_endpoint() {
        let endpoint = Endpoint::from("http://127.0.0.1:1/api".to_owned());
        let url = |path: &str| endpoint.url(path, &BTreeMap::new()).map(String::from);
        assert_eq!(url("/a b?x=1"), Ok("http://127.0.0.1:1/api/a%20b?x=1".into()));
        assert_eq!(url("//other.example/@x#y"), Ok("http://127.0.0.1:1/api/other.example/@x%23y".into()));
        for path in ["../admin", "/a/../../admin", "%2e%2e/admin", "..%2Fadmin", "..\\admin", "..;/admin"] {
            assert!(matches!(url(path), Err(Fault::Denied(_))), "{path}");
        }
    }

    #[test]
    fn the_query_of_an_endpoint_cannot_be_overridden() {
        let endpoint = Endpoint::from("http://127.0.0.1:1/api?tenant=a".to_owned());
        let url = |path: &str, key: &str| endpoint.url(path, &[(key.into(), "b".into())].into()).map(String::from);
        assert_eq!(url("?x=1", "y"), Ok("http://127.0.0.1:1/api?x=1&y=b&tenant=a".into()));
        assert!(url("", "tenant").is_err() && url("/?%74enant=b", "y").is_err());
    }
}
