//! When certificates expire: those that a TLS server shows, and those in a PEM file.

use std::{io, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject as _},
};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use wvm_types::Time;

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

pub async fn of_server(address: &str, name: Option<String>) -> io::Result<Value> {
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
    // Servers often send an expired cross-signature that clients ignore, so only their own counts.
    describe(stream.get_ref().1.peer_certificates().into_iter().flatten().next())
}

pub fn of_pem(text: &[u8]) -> io::Result<Value> {
    describe(CertificateDer::pem_slice_iter(text).next().transpose().map_err(io::Error::other)?.as_ref())
}

fn describe(der: Option<&CertificateDer<'_>>) -> io::Result<Value> {
    let der = der.ok_or_else(|| io::Error::other("there is no certificate"))?;
    let (_, certificate) = x509_parser::parse_x509_certificate(der).map_err(io::Error::other)?;
    let expires = certificate.validity().not_after.timestamp();
    Ok(json!({
        "subject": certificate.subject().to_string(), "issuer": certificate.issuer().to_string(),
        "expires": Time::from_millis(expires.saturating_mul(1000)),
        "days_left": (expires as f64 - UnixTime::now().as_secs() as f64) / 86_400.0,
    }))
}
