//! TLS 1.3 in which both sides show a certificate of the fleet.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use rustls::{
    ClientConfig, CommonState, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer},
    server::WebPkiClientVerifier,
    version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use wvm_types::{Identity, Trust};

use crate::{Credentials, credentials::pkcs8};

/// The DNS name in every host's certificate. Which host it is, is read from the certificate afterwards.
pub const SERVER_NAME: &str = "host.wvm";

/// The protocols that a connection can ask for besides HTTP/2. A host of release 0.1 refuses them in the handshake.
pub const RELAY_LINK: &[u8] = b"wvm-relay";
pub const TUNNEL: &[u8] = b"wvm-tunnel";
pub(crate) const HTTP: &[u8] = b"h2";

type Parts = (Arc<RootCertStore>, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// The cryptography of every TLS connection. Naming it keeps a second library out of the binary.
#[expect(deprecated, reason = "ring has no post-quantum key exchange; aws-lc, which has, needs a far longer build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// For the libraries that ask the process for one.
pub fn install_provider() {
    // It can only fail if one is installed already.
    let _ = Arc::unwrap_or_clone(provider()).install_default();
}

fn parts(credentials: &Credentials) -> Result<Parts> {
    let mut roots = RootCertStore::empty();
    roots.add(credentials.trust.certificate().to_vec().into())?;
    let chain = vec![credentials.signer.identity.certificate.to_vec().into()];
    Ok((Arc::new(roots), chain, PrivateKeyDer::Pkcs8(pkcs8(&credentials.signer.key)?.into())))
}

pub fn acceptor(credentials: &Credentials) -> Result<TlsAcceptor> {
    let (roots, chain, key) = parts(credentials)?;
    let provider = provider();
    let clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key)?;
    config.alpn_protocols = [HTTP, RELAY_LINK, TUNNEL].map(Vec::from).into();
    // A resumed session would skip the check of the certificate's dates.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

pub fn connector(credentials: &Credentials) -> Result<TlsConnector> {
    let (roots, chain, key) = parts(credentials)?;
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)?;
    config.alpn_protocols = vec![HTTP.into()];
    Ok(Arc::new(config).into())
}

/// Who is at the other end of a finished handshake.
pub fn peer(session: &CommonState, trust: &Trust) -> Result<Arc<Identity>> {
    let certificate = session.peer_certificates().and_then(<[_]>::first).context("the peer showed no certificate")?;
    Ok(trust.identify(certificate)?)
}
