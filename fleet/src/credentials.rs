//! A member's key and certificate with its fleet's CA, as three PEM files that curl can use too.

use std::{os::unix::fs::MetadataExt as _, path::Path, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use ed25519_dalek::{
    SigningKey,
    pkcs8::{DecodePrivateKey as _, EncodePrivateKey as _, KeypairBytes},
};
use rustls::pki_types::{CertificateDer, pem::PemObject as _};
use wvm_types::{Signer, Trust};

use crate::files::write_private;

const CA: &str = "ca.pem";
const CERTIFICATE: &str = "cert.pem";
const KEY: &str = "key.pem";
const NEXT_KEY: &str = "next-key.pem";

#[derive(Clone)]
pub struct Credentials {
    pub signer: Signer,
    pub trust: Arc<Trust>,
}

impl Credentials {
    pub fn new(key: SigningKey, certificate: &[u8], trust: Arc<Trust>) -> Result<Self> {
        let identity = trust.identify(certificate)?;
        ensure!(identity.key == key.verifying_key(), "the certificate of {identity} belongs to another key");
        Ok(Self { signer: Signer { key, identity }, trust })
    }

    pub fn exist_in(dir: &Path) -> bool {
        dir.join(CERTIFICATE).exists()
    }

    pub fn load(dir: &Path) -> Result<Self> {
        let trust = Arc::new(Self::load_trust(&dir.join(CA))?);
        Self::new(read_key(&dir.join(KEY))?, &read_certificate(&dir.join(CERTIFICATE))?, trust)
            .with_context(|| format!("the identity in {} cannot be used", dir.display()))
    }

    /// Reads a CA's certificate from its file, or from a folder of credentials.
    pub fn load_trust(path: &Path) -> Result<Trust> {
        let path = if path.is_dir() { &path.join(CA) } else { path };
        Trust::new(&read_certificate(path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    /// The key to join with. It is never the one that `dir` has a certificate for, which may have been stolen.
    ///
    /// A join that is tried again uses the same one.
    pub fn key_to_join(dir: &Path) -> Result<SigningKey> {
        let path = dir.join(NEXT_KEY);
        if !path.exists() {
            write_key(&path, &crate::new_key())?;
        }
        read_key(&path)
    }

    /// The same key, with a later certificate.
    pub fn renewed(&self, certificate: &[u8]) -> Result<Self> {
        Self::new(self.signer.key.clone(), certificate, self.trust.clone())
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        let certificate = |der: &[u8]| pem("CERTIFICATE", der);
        write_key(&dir.join(KEY), &self.signer.key)?;
        write_private(&dir.join(CA), &certificate(self.trust.certificate()))?;
        write_private(&dir.join(CERTIFICATE), &certificate(&self.signer.identity.certificate))?;
        if read_key(&dir.join(NEXT_KEY)).is_ok_and(|next| next == self.signer.key) {
            std::fs::remove_file(dir.join(NEXT_KEY))?;
        }
        Ok(())
    }
}

fn pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(&pem::Pem::new(label, der), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

fn read_certificate(path: &Path) -> Result<CertificateDer<'static>> {
    CertificateDer::from_pem_file(path).with_context(|| format!("cannot read {}", path.display()))
}

/// PKCS#8 without the public half, which OpenSSL cannot read.
pub(crate) fn pkcs8(key: &SigningKey) -> Result<Vec<u8>> {
    Ok(KeypairBytes { secret_key: key.to_bytes(), public_key: None }.to_pkcs8_der()?.as_bytes().to_vec())
}

pub(crate) fn write_key(path: &Path, key: &SigningKey) -> Result<()> {
    write_private(path, &pem("PRIVATE KEY", &pkcs8(key)?))
}

pub(crate) fn read_key(path: &Path) -> Result<SigningKey> {
    let read = || {
        ensure!(
            std::fs::metadata(path)?.mode() & 0o077 == 0,
            "others than its owner may use it: run `chmod 600` on it"
        );
        Ok(SigningKey::from_pkcs8_pem(&std::fs::read_to_string(path)?)?)
    };
    read().with_context(|| format!("cannot read the key {}", path.display()))
}
