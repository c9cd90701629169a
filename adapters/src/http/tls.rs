//! Which servers an HTTPS endpoint trusts. It takes the certificates that curl takes from a private authority.

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

/// Without `ca` it trusts the system's authorities. A certificate for `other_name` will do as well as one for the name
/// that is asked for.
pub fn client_config(
    ca: Option<Vec<CertificateDer<'static>>>,
    other_name: Option<ServerName<'static>>,
) -> Result<ClientConfig, Error> {
    let provider = CryptoProvider::get_default().ok_or_else(|| Error::General("this program has no TLS".into()))?;
    let chains: Arc<dyn ServerCertVerifier> = match &ca {
        Some(certificates) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates.iter().cloned());
            let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
            verifier.map_err(|why| Error::General(why.to_string()))?
        }
        None => Arc::new(rustls_platform_verifier::Verifier::new(provider.clone())?),
    };
    let verifier = Verifier { chains, ca: ca.unwrap_or_default(), other_name };
    Ok(ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

#[derive(Debug)]
struct Verifier {
    chains: Arc<dyn ServerCertVerifier>,
    ca: Vec<CertificateDer<'static>>,
    other_name: Option<ServerName<'static>>,
}

impl Verifier {
    fn verify_name(&self, leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> Result<(), Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        let is_for = |name: &ServerName<'_>| {
            verify_server_name(&parsed, name).is_ok() || !self.ca.is_empty() && has_only_the_common_name(leaf, name)
        };
        if is_for(name) || self.other_name.iter().any(is_for) { Ok(()) } else { verify_server_name(&parsed, name) }
    }
}

/// `openssl req -x509` writes no alternative names unless it is told to.
fn has_only_the_common_name(leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    x509_parser::parse_x509_certificate(leaf).is_ok_and(|(_, leaf)| {
        let mut common_names = leaf.subject().iter_common_name().filter_map(|it| it.as_str().ok());
        leaf.subject_alternative_name().is_ok_and(|names| names.is_none())
            && common_names.any(|it| it.eq_ignore_ascii_case(&name.to_str()))
    })
}

fn verify_dates(leaf: &CertificateDer<'_>, now: UnixTime) -> Result<(), CertificateError> {
    let (_, leaf) = x509_parser::parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
    match now.as_secs() as i64 {
        now if now < leaf.validity().not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > leaf.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // A self-signed certificate calls itself an authority, and the library takes no authority for a server.
        if self.ca.iter().any(|trusted| trusted == leaf) {
            verify_dates(leaf, now)?;
        } else {
            match self.chains.verify_server_cert(leaf, intermediates, name, ocsp, now) {
                // The library checks the name last, so the chain is sound.
                Err(Error::InvalidCertificate(
                    CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
                )) => {}
                verdict => return verdict,
            }
        }
        self.verify_name(leaf, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
