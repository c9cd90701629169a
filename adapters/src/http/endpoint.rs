//! A server that a host's file names. No redirect is followed and no proxy is used, so a request reaches nothing else.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use reqwest::{
    Client, Url,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect::Policy,
};
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject as _};
use schemars::JsonSchema;
use serde::Deserialize;
use wvm_types::{
    Fault, Object, Span,
    text::{cause, clip},
};

use super::tls;
use crate::{Secrets, failed, response::DEFAULT_TIMEOUT};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    /// With a `socket`, the default is `http://localhost`.
    #[serde(default)]
    url: String,
    /// A Unix socket to connect to, in place of the URL's host.
    socket: Option<PathBuf>,
    timeout: Option<Span>,
    /// Sent with every request, in place of a worklet's of the same name.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Put into every request's body, which must then be a JSON object. It is for a service that takes its key there.
    #[serde(default)]
    fields: BTreeMap<String, String>,
    /// Trusted in place of the system's certificates.
    ca: Option<PathBuf>,
    /// The name that the TLS server is asked for and must have. The default is that of the header `Host`, or else the URL's.
    server_name: Option<String>,
    #[serde(skip)]
    client: OnceLock<Client>,
}

impl From<String> for Endpoint {
    fn from(text: String) -> Self {
        let path = text.strip_prefix("unix://").or(text.strip_prefix("unix:"));
        match path.or(Some(&text).filter(|it| it.starts_with('/') || it.starts_with("./")).map(String::as_str)) {
            Some(path) => Self { socket: Some(path.into()), ..Self::default() },
            None => Self { url: text, ..Self::default() },
        }
    }
}

impl Endpoint {
    pub fn check(&mut self, base: &Path, secrets: &Secrets) -> Result<(), Fault> {
        secrets
            .fill(self.headers.values_mut().chain(self.fields.values_mut()).chain([&mut self.url]))
            .map_err(failed)?;
        self.ca = self.ca.as_ref().map(|path| base.join(path));
        self.socket = self.socket.as_ref().map(|path| base.join(path));
        if self.socket.is_some() && self.url.is_empty() {
            self.url = "http://localhost".into();
        }
        let url = self.url("", &BTreeMap::new())?;
        if self.server_name.is_some() && self.tls_name(&url).is_none() {
            return Err(failed("`server_name` is a name such as \"www.example.com\", for an https:// URL"));
        }
        self.certificates().map(drop)
    }

    pub fn timeout(&self) -> Span {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// A request's body with the endpoint's `fields` in it.
    pub fn complete_body(&self, body: String) -> Result<String, Fault> {
        if self.fields.is_empty() {
            return Ok(body);
        }
        let mut object: Object = serde_json::from_str(&body)
            .map_err(|_| failed("the endpoint has `fields`, so a body for it must be a JSON object"))?;
        object.extend(self.fields.iter().map(|(name, value)| (name.clone(), value.as_str().into())));
        Ok(serde_json::Value::from(object).to_string())
    }

    fn host_header(&self) -> Option<&String> {
        self.headers.iter().find(|(name, _)| name.eq_ignore_ascii_case("host")).map(|(_, value)| value)
    }

    /// The name to ask a TLS server for, if that is not the URL's own. It takes the host's place in each request.
    fn tls_name(&self, url: &Url) -> Option<String> {
        let name = self.server_name.as_ref().or(self.host_header()).filter(|_| url.scheme() == "https")?;
        Url::parse(&format!("https://{name}")).ok()?.domain().map(str::to_owned)
    }

    /// The URL of `path` beneath this endpoint.
    pub fn url(&self, path: &str, pairs: &BTreeMap<String, String>) -> Result<Url, Fault> {
        let base = Url::parse(&self.url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut base = base.ok_or_else(|| {
            failed("write an endpoint as a URL, such as \"http://127.0.0.1:8080\", or as a socket's path")
        })?;
        if let Some(name) = self.tls_name(&base) {
            base.set_host(Some(&name)).map_err(failed)?;
        }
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

    fn certificates(&self) -> Result<Option<Vec<CertificateDer<'static>>>, Fault> {
        let Some(path) = &self.ca else { return Ok(None) };
        let pem = std::fs::read(path).map_err(|error| failed(format!("cannot read {}: {error}", path.display())))?;
        match CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>() {
            Ok(found) if !found.is_empty() => Ok(Some(found)),
            _ => Err(failed(format!("{} holds no PEM certificate", path.display()))),
        }
    }

    pub fn client(&self) -> Result<&Client, Fault> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let url = Url::parse(&self.url).map_err(failed)?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        // With no pool, a check says whether the server takes new connections.
        let mut builder =
            Client::builder().no_proxy().redirect(Policy::none()).pool_max_idle_per_host(0).user_agent("wvm");
        if let Some(socket) = &self.socket {
            builder = builder.unix_socket(socket.clone());
        }
        if url.scheme() == "https" {
            // A header does not make a certificate for the URL's own host wrong.
            let other_name = ServerName::try_from(host.clone()).ok().filter(|_| self.server_name.is_none());
            let mut config = tls::client_config(self.certificates()?, other_name).map_err(failed)?;
            // HTTP/2 names the host in the request's URL, and servers refuse a `Host` that differs from it.
            let protocols: &[&str] = if self.host_header().is_some() { &["http/1.1"] } else { &["h2", "http/1.1"] };
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
            builder = builder.tls_backend_preconfigured(config).dns_resolver(FixedHost(host));
        } else {
            builder = builder.tls_certs_only([]);
        }
        let client = builder.build().map_err(|error| failed(cause(&error)))?;
        Ok(self.client.get_or_init(|| client))
    }
}

/// Resolves every name to the addresses of the endpoint's own host.
struct FixedHost(String);

impl Resolve for FixedHost {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async move {
            let addresses: Vec<SocketAddr> = tokio::net::lookup_host((host, 0)).await?.collect();
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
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
