//! When certificates expire: those that a TLS server shows, and those in a PEM file.

use std::{
    collections::HashSet,
    io,
    sync::{Arc, LazyLock},
};

use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject as _},
};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use wvm_types::Time;
use x509_parser::{certificate::X509Certificate, parse_x509_certificate};

/// The subjects of the authorities that this system trusts.
static SYSTEM_AUTHORITIES: LazyLock<HashSet<Vec<u8>>> = LazyLock::new(|| {
    let certificates = rustls_native_certs::load_native_certs().certs;
    certificates.iter().filter_map(|der| Some(parse_x509_certificate(der).ok()?.1.subject().as_raw().into())).collect()
});

#[derive(Serialize, JsonSchema)]
pub struct Certificate {
    subject: String,
    issuer: String,
    expires: Time,
    days_left: f64,
    /// The least of `days_left` and the same figure for each certificate that vouches for this one.
    chain_days_left: f64,
}

/// An expired certificate is the very thing to be seen. Nothing is sent or believed over such a connection.
#[derive(Debug)]
struct TrustsAnyone(Arc<CryptoProvider>);

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for TrustsAnyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}

pub async fn of_server(address: &str, name: Option<String>) -> io::Result<Certificate> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host.trim_matches(['[', ']']));
    let name = ServerName::try_from(name.unwrap_or_else(|| host.to_owned())).map_err(io::Error::other)?;
    let provider = CryptoProvider::get_default().ok_or_else(|| io::Error::other("this program has no TLS"))?;
    let config = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let config = config
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(TrustsAnyone(provider.clone())))
        .with_no_client_auth();
    let stream = TlsConnector::from(Arc::new(config)).connect(name, TcpStream::connect(address).await?).await?;
    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    tokio::task::spawn_blocking(move || describe(&chain)).await?
}

pub fn of_pem(text: &[u8]) -> io::Result<Certificate> {
    describe(&CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?)
}

fn describe(chain: &[CertificateDer<'_>]) -> io::Result<Certificate> {
    let (leaf, others) = chain.split_first().ok_or_else(|| io::Error::other("there is no certificate"))?;
    let (_, leaf) = parse_x509_certificate(leaf).map_err(io::Error::other)?;
    let others = others.iter().filter_map(|der| Some(parse_x509_certificate(der).ok()?.1)).collect();
    let days_until = |time: i64| (time as f64 - UnixTime::now().as_secs() as f64) / 86_400.0;
    Ok(Certificate {
        subject: leaf.subject().to_string(),
        issuer: leaf.issuer().to_string(),
        expires: Time::from_millis(expiry(&leaf).saturating_mul(1000)),
        days_left: days_until(expiry(&leaf)),
        chain_days_left: days_until(chain_expiry(&leaf, others)),
    })
}

fn expiry(certificate: &X509Certificate<'_>) -> i64 {
    certificate.validity().not_after.timestamp()
}

/// When the path that a client would build from `leaf` expires. Servers also send certificates that no client uses,
/// such as an expired cross-signature of an authority that is trusted by now.
fn chain_expiry(leaf: &X509Certificate<'_>, mut others: Vec<X509Certificate<'_>>) -> i64 {
    let mut earliest = expiry(leaf);
    let mut issuer = leaf.issuer().as_raw().to_vec();
    while let Some(next) = others.extract_if(.., |it| it.subject().as_raw() == issuer).max_by_key(expiry)
        && !SYSTEM_AUTHORITIES.contains(&issuer)
    {
        earliest = earliest.min(expiry(&next));
        issuer = next.issuer().as_raw().to_vec();
    }
    earliest
}
