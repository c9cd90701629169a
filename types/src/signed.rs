//! Documents signed by members of a fleet, and the trust that checks them offline.

use std::{fmt, num::NonZeroUsize, ops::Deref, sync::Arc};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ed25519_dalek::{Signature, Signer as _, SigningKey, VerifyingKey};
use lru::LruCache;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

use crate::{Costs, Digest, Identity, Kind, Power, Revocations, Time, identity::public_key, limits};

/// Shared bytes: raw in a binary format, base64 in JSON.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Blob(Arc<[u8]>);

impl From<&[u8]> for Blob {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Blob {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}

crate::described_as!(Blob, {"type": "string", "contentEncoding": "base64"});

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(&BASE64_STANDARD.encode(self))
        } else {
            serializer.serialize_bytes(self)
        }
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let text = String::deserialize(deserializer)?;
            BASE64_STANDARD.decode(text).map(Self::from).map_err(serde::de::Error::custom)
        } else {
            <&[u8]>::deserialize(deserializer).map(Self::from)
        }
    }
}

/// Something that is signed as JSON.
pub trait Document: Serialize + DeserializeOwned {
    /// What it is called. This is signed with it, so that one kind cannot pass for another.
    const PURPOSE: &'static str;
    const SIGNED_BY: Kind;
    /// What an operator needs to sign one.
    const TAKES: Power = Power::Run;
}

/// A document's bytes exactly as they were signed, with the signer's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Signed {
    pub body: Blob,
    pub certificate: Blob,
    pub signature: Blob,
}

impl Signed {
    pub fn digest(&self) -> Digest {
        Digest::of_parts(&[&self.body, &self.certificate, &self.signature])
    }

    pub fn size(&self) -> usize {
        self.body.len() + self.certificate.len() + self.signature.len()
    }
}

fn message<T: Document>(body: &[u8], certificate: &[u8]) -> Digest {
    Digest::of_parts(&[b"wvm/1", T::PURPOSE.as_bytes(), certificate, body])
}

/// What a good signature is remembered by.
fn pair(message: Digest, signed: &Signed) -> Digest {
    Digest::of_parts(&[message.as_bytes(), &signed.signature])
}

/// A member's private key, with the identity that was certified for it.
#[derive(Clone)]
pub struct Signer {
    pub key: SigningKey,
    pub identity: Arc<Identity>,
}

impl Signer {
    pub fn sign<T: Document>(&self, document: &T) -> Signed {
        self.sign_message(document).0
    }

    /// Also gives the message that the signature is of.
    fn sign_message<T: Document>(&self, document: &T) -> (Signed, Digest) {
        let body = crate::to_json(document);
        let certificate = self.identity.certificate.clone();
        let message = message::<T>(&body, &certificate);
        Costs::note(|costs| costs.signatures += 1);
        let signature = self.key.sign(message.as_bytes());
        (Signed { body: body.into(), certificate, signature: signature.to_vec().into() }, message)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TrustError {
    #[error("the certificate is not a Worklet VM certificate")]
    Unreadable,
    #[error("the certificate was not issued by this fleet")]
    Stranger,
    #[error("the certificate of {holder} is valid from {from} until {until}, and not at {time}")]
    OutOfDate { holder: String, from: Time, until: Time, time: Time },
    #[error("{holder} was revoked at {at}: an administrator can invite them again")]
    Revoked { holder: String, at: Time },
    #[error("that takes the role `{role}`, which {holder} lacks")]
    Powerless { holder: String, role: &'static str },
    #[error("the {0} does not match its signature: it was forged or altered")]
    Forged(&'static str),
    #[error("the {purpose} is signed by {signer}, but only an enrolled {wanted} may sign one")]
    WrongSigner { purpose: &'static str, signer: String, wanted: Kind },
    #[error("the {0} cannot be read, and may come from a newer wvm: {1}")]
    Unknown(&'static str, serde_json::Error),
}

/// A fleet's CA certificate, and a memory of what has been checked against it.
pub struct Trust {
    certificate: Blob,
    key: VerifyingKey,
    /// For whoever admits a member or lets one act. A signature from before stays good, so that old trails verify.
    pub revocations: Arc<Revocations>,
    identities: Mutex<LruCache<Digest, Arc<Identity>>>,
    signatures: Mutex<LruCache<Digest, ()>>,
}

impl Trust {
    pub fn new(ca: &[u8]) -> Result<Self, TrustError> {
        const REMEMBERED: NonZeroUsize = NonZeroUsize::new(8192).expect("not zero");
        let (_, parsed) = x509_parser::parse_x509_certificate(ca).map_err(|_| TrustError::Unreadable)?;
        Ok(Self {
            certificate: ca.into(),
            key: public_key(&parsed).ok_or(TrustError::Unreadable)?,
            revocations: Arc::default(),
            identities: Mutex::new(LruCache::sparse(REMEMBERED.saturating_add(limits::MEMBERS))),
            signatures: Mutex::new(LruCache::sparse(REMEMBERED)),
        })
    }

    pub fn certificate(&self) -> &Blob {
        &self.certificate
    }

    /// Reads a certificate that this fleet issued. Its dates are for the caller to check.
    pub fn identify(&self, certificate: &[u8]) -> Result<Arc<Identity>, TrustError> {
        let digest = Digest::of(certificate);
        if let Some(known) = self.identities.lock().get(&digest) {
            return Ok(known.clone());
        }
        let Ok(([], parsed)) = x509_parser::parse_x509_certificate(certificate) else {
            return Err(TrustError::Unreadable);
        };
        if !signed_by(&self.key, parsed.tbs_certificate.as_ref(), parsed.signature_value.as_ref()) {
            return Err(TrustError::Stranger);
        }
        let identity = Arc::new(Identity::read(&parsed, certificate).ok_or(TrustError::Unreadable)?);
        self.identities.lock().put(digest, identity.clone());
        Ok(identity)
    }

    /// Signs a document that may come back here, and will then need no verifying.
    pub fn sign_and_remember<T: Document>(&self, signer: &Signer, document: &T) -> Signed {
        let (signed, message) = signer.sign_message(document);
        self.signatures.lock().put(pair(message, &signed), ());
        signed
    }

    /// Checks the signature and only then reads the document.
    pub fn open<T: Document>(&self, signed: &Signed) -> Result<(T, Arc<Identity>), TrustError> {
        let signer = self.identify(&signed.certificate)?;
        if !signer.is(T::SIGNED_BY) {
            let signer = signer.to_string();
            return Err(TrustError::WrongSigner { purpose: T::PURPOSE, signer, wanted: T::SIGNED_BY });
        }
        signer.may(T::TAKES)?;
        let message = message::<T>(&signed.body, &signed.certificate);
        let pair = pair(message, signed);
        if self.signatures.lock().get(&pair).is_none() {
            if !signed_by(&signer.key, message.as_bytes(), &signed.signature) {
                return Err(TrustError::Forged(T::PURPOSE));
            }
            self.signatures.lock().put(pair, ());
        }
        let document = serde_json::from_slice(&signed.body).map_err(|error| TrustError::Unknown(T::PURPOSE, error))?;
        Ok((document, signer))
    }
}

fn signed_by(key: &VerifyingKey, message: &[u8], signature: &[u8]) -> bool {
    Costs::note(|costs| costs.verifications += 1);
    Signature::from_slice(signature).is_ok_and(|signature| key.verify_strict(message, &signature).is_ok())
}
