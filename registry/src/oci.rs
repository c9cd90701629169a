//! Artifacts in an OCI registry: a set of named files, one of which may be a component.

use std::{collections::BTreeMap, fmt, net::IpAddr, str::FromStr, time::Duration};

use bytes::Bytes;
use futures_util::TryStreamExt as _;
use oci_client::{
    Client, Reference, RegistryOperation,
    annotations::ORG_OPENCONTAINERS_IMAGE_TITLE as TITLE,
    client::{ClientConfig, ClientProtocol, Config, ImageLayer},
    errors::{OciDistributionError as Trouble, OciErrorCode},
    manifest::{OCI_IMAGE_MEDIA_TYPE, OciImageManifest},
    secrets::RegistryAuth,
};
use serde_json::json;
use wvm_types::{Digest, limits, text, to_json};

use crate::{Error, login};

pub const WASM: &str = "application/wasm";
pub const FILE: &str = "application/vnd.wvm.file.v1";
pub const BUNDLE: &str = "application/vnd.wvm.bundle.v1+json";
const WASM_CONFIG: &str = "application/vnd.wasm.config.v0+json";
const PLAIN_CONFIG: &str = "application/vnd.wvm.config.v1+json";
const ENTRY: &str = "wvm.entry";
const CONNECT: Duration = Duration::from_secs(10);
const PAUSES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(2)];
const WHOLE: Duration = Duration::from_secs(300);

/// `oci://REGISTRY/NAME:TAG`, or with `@sha256:` and a digest.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    reference: Reference,
    is_plain: bool,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |why: &dyn fmt::Display| {
            format!(
                "{:?} is not a reference such as oci://registry.example/team/heal-web:1.2: {why}",
                text::clip(text, 200)
            )
        };
        let (is_plain, rest) = match text.trim().split_once("://") {
            Some((scheme @ ("oci" | "oci+http"), rest)) => (scheme != "oci", rest),
            _ => return Err(wrong(&"start it with oci://")),
        };
        let reference: Reference = rest.parse().map_err(|why| wrong(&why))?;
        match rest.split_once('/') {
            // The library would otherwise choose a public registry.
            Some((registry, _)) if registry == reference.registry() => Ok(Self { reference, is_plain }),
            _ => Err(wrong(&"it names no registry")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.is_plain { "oci+http" } else { "oci" }, self.reference.whole())
    }
}

wvm_types::serde_as_text!(Address, "a reference such as \"oci://registry.example/team/heal-web\"");

pub struct Layer {
    pub name: Option<String>,
    pub media_type: String,
    pub bytes: Bytes,
}

pub struct Artifact {
    /// The name of the `worklet.toml` or `schema.toml` that it is about.
    pub entry: Option<String>,
    pub layers: Vec<Layer>,
}

impl Address {
    /// As with Docker, a registry on this machine is spoken to without TLS.
    fn protocol(&self) -> ClientProtocol {
        let authority = self.reference.registry().parse::<http::uri::Authority>();
        let is_local = authority
            .is_ok_and(|it| it.host() == "localhost" || it.host().parse().is_ok_and(|ip: IpAddr| ip.is_loopback()));
        if self.is_plain || is_local { ClientProtocol::Http } else { ClientProtocol::Https }
    }

    /// Logs in at once, since the library would otherwise go on without a token if the token server failed.
    async fn connect(&self, operation: RegistryOperation) -> Result<(Client, RegistryAuth), Error> {
        let auth = login::credentials(self.reference.registry()).await.map_err(|why| self.refuse(why))?;
        let (connect_timeout, read_timeout) = (Some(CONNECT), Some(3 * CONNECT));
        let config = ClientConfig {
            protocol: self.protocol(),
            connect_timeout,
            read_timeout,
            use_monolithic_push: true,
            ..Default::default()
        };
        let client = Client::try_from(config).map_err(|why| self.explain(why))?;
        match client.auth(&self.reference, &auth, operation).await {
            Ok(_) => Ok((client, auth)),
            Err(Trouble::AuthenticationFailure(said)) => {
                let is_plain = self.protocol() == ClientProtocol::Http;
                if login::is_refused(&self.reference, is_plain, &auth, operation).await {
                    return Err(self.explain(Trouble::AuthenticationFailure(said)));
                }
                Err(Error::Passing(format!("{self}: its token server failed: {}", text::clip(said.trim(), 200))))
            }
            Err(trouble) => Err(self.explain(trouble)),
        }
    }

    fn refuse(&self, why: impl fmt::Display) -> Error {
        Error::Final(format!("{self}: {why}"))
    }

    fn explain(&self, trouble: Trouble) -> Error {
        let status = match &trouble {
            Trouble::UnauthorizedError { .. } | Trouble::AuthenticationFailure(_) => 401,
            Trouble::ServerError { code, .. } => *code,
            Trouble::RequestError(error) => error.status().map_or(503, |it| it.as_u16()),
            Trouble::IoError(_) => 503,
            Trouble::RegistryError { envelope, .. }
                if envelope.errors.iter().any(|error| error.code == OciErrorCode::Toomanyrequests) =>
            {
                let said = text::join(envelope.errors.iter().map(|it| &it.message), "; ");
                return Error::Passing(format!("{self}: the registry has too many requests: {said}"));
            }
            _ => 400,
        };
        match (status, trouble) {
            (401 | 403, _) => {
                self.refuse(format_args!("the registry refuses: run `docker login {}`", self.reference.registry()))
            }
            (404, _) => self.refuse("the registry does not have it"),
            (_, Trouble::RegistryError { envelope, .. }) => {
                self.refuse(text::join(envelope.errors.iter().map(|it| &it.message), "; "))
            }
            (408 | 429 | 500.., trouble) => Error::Passing(format!("{self}: {}", text::cause(&trouble))),
            (_, trouble) => self.refuse(trouble),
        }
    }

    /// Tries again after trouble that may pass, within one limit of time for all tries.
    async fn persevere<T, F: Future<Output = Result<T, Error>>>(&self, work: impl Fn() -> F) -> Result<T, Error> {
        let tries = async {
            for pause in PAUSES {
                match Box::pin(work()).await {
                    Err(Error::Passing(_)) => tokio::time::sleep(pause).await,
                    ended => return ended,
                }
            }
            Box::pin(work()).await
        };
        let late = || Err(Error::Passing(format!("{self}: the registry took over {WHOLE:?}")));
        tokio::time::timeout(WHOLE, tries).await.unwrap_or_else(|_| late())
    }

    /// By its digest alone, so that no `urls` of a manifest is followed.
    async fn download(&self, client: &Client, digest: Digest) -> Result<Bytes, Error> {
        let (name, mut bytes) = (format!("sha256:{digest}"), Vec::new());
        let mut stream =
            client.pull_blob_stream(&self.reference, name.as_str()).await.map_err(|why| self.explain(why))?;
        while let Some(chunk) = stream.try_next().await.map_err(|why| self.explain(why.into()))? {
            bytes.extend_from_slice(&chunk);
            limits::check_size("a file", bytes.len(), limits::MODULE_BYTES).map_err(|why| self.refuse(why))?;
        }
        crate::check(digest, &bytes).map_err(|why| self.refuse(why)).map(|()| bytes.into())
    }

    fn with_digest(&self, digest: String) -> Self {
        Self { reference: self.reference.clone_with_digest(digest), ..*self }
    }
}

/// A module or a bundle that some artifact of this repository has.
pub async fn blob(address: &Address, digest: Digest) -> Result<Bytes, Error> {
    address
        .persevere(|| async { address.download(&address.connect(RegistryOperation::Pull).await?.0, digest).await })
        .await
}

/// Gives the reference by digest too.
pub async fn pull(address: &Address) -> Result<(Artifact, Address), Error> {
    let work = || async {
        let (client, auth) = address.connect(RegistryOperation::Pull).await?;
        let pulled = client.pull_manifest_raw(&address.reference, &auth, &[OCI_IMAGE_MEDIA_TYPE]).await;
        let (manifest, digest) = pulled.map_err(|why| address.explain(why))?;
        let manifest = serde_json::from_slice::<OciImageManifest>(&manifest).ok();
        let manifest = manifest.filter(|it| [WASM_CONFIG, PLAIN_CONFIG].contains(&it.config.media_type.as_str()));
        let manifest = manifest.ok_or_else(|| address.refuse("it is no worklet, bundle or component"))?;
        if manifest.layers.len() > limits::ARTIFACT_FILES {
            return Err(address.refuse(format_args!("it has over {} files", limits::ARTIFACT_FILES)));
        }
        let (mut layers, mut size) = (Vec::new(), 0);
        for layer in manifest.layers {
            let digest = layer.digest.trim_start_matches("sha256:").parse().map_err(|why| address.refuse(why))?;
            let bytes = address.download(&client, digest).await?;
            size += bytes.len();
            limits::check_size("it", size, limits::ARTIFACT_BYTES).map_err(|why| address.refuse(why))?;
            layers.push(Layer {
                name: layer.annotations.and_then(|mut it| it.remove(TITLE)),
                media_type: layer.media_type,
                bytes,
            });
        }
        let entry = manifest.annotations.and_then(|mut it| it.remove(ENTRY));
        Ok((Artifact { entry, layers }, address.with_digest(digest)))
    };
    address.persevere(work).await
}

/// The same files always make the same digest, which it gives the reference by.
pub async fn push(address: &Address, Artifact { entry, mut layers }: Artifact) -> Result<Address, Error> {
    layers.sort_by_key(|layer| layer.media_type != WASM);
    let named = |key: &str, name: Option<String>| name.map(|name| BTreeMap::from([(key.to_owned(), name)]));
    let layers: Vec<_> =
        layers.into_iter().map(|it| ImageLayer::new(it.bytes, it.media_type, named(TITLE, it.name))).collect();
    let digests: Vec<String> = layers.iter().map(ImageLayer::sha256_digest).collect();
    let config = match layers.first().is_some_and(|first| first.media_type == WASM) {
        true => {
            let component = json!({"imports": ["wvm:junction/host@1.0.0"], "exports": ["wvm:junction/guest@1.0.0"]});
            let (created, os) = ("1970-01-01T00:00:00Z", "wasip2");
            let config = json!({"created": created, "architecture": "wasm", "os": os, "layerDigests": digests, "component": component});
            Config::new(to_json(&config), WASM_CONFIG.into(), None)
        }
        false => Config::new(to_json(&json!({"layerDigests": digests})), PLAIN_CONFIG.into(), None),
    };
    let manifest = OciImageManifest::build(&layers, &config, named(ENTRY, entry));
    let manifest = to_json(&json!(OciImageManifest { media_type: Some(OCI_IMAGE_MEDIA_TYPE.into()), ..manifest }));
    let work = || async {
        let (client, _) = address.connect(RegistryOperation::Push).await?;
        for blob in layers.iter().map(|it| it.data.clone()).chain([config.data.clone()]) {
            let digest = format!("sha256:{}", Digest::of(&blob));
            client.push_blob(&address.reference, blob, &digest).await.map_err(|why| address.explain(why))?;
        }
        let (digest, kind) = (Digest::of(&manifest), http::HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE));
        client
            .push_manifest_raw(&address.reference, manifest.clone(), kind)
            .await
            .map_err(|why| address.explain(why))?;
        Ok(address.with_digest(format!("sha256:{digest}")))
    };
    address.persevere(work).await
}
