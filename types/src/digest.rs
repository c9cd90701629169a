use std::{fmt, str::FromStr};

use sha2::{Digest as _, Sha256};

use crate::{Costs, text::clip};

/// A SHA-256 digest, written as 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        note_hashed(bytes);
        Self(Sha256::digest(bytes).into())
    }

    /// The digest of a sequence. Lengths are hashed too, so parts cannot be regrouped.
    pub fn of_parts(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
            note_hashed(part);
        }
        Self(hash.finalize().into())
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Enough of it for a person to tell digests apart.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }
}

fn note_hashed(bytes: &[u8]) {
    Costs::note(|costs| costs.hashed_bytes += bytes.len());
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_hex(text, "a SHA-256 digest").map(Self)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

crate::serde_as_text!(Digest, "a SHA-256 digest");

/// The identity of one run of a worklet, written as 20 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId([u8; 10]);

impl From<Digest> for RunId {
    fn from(digest: Digest) -> Self {
        Self(std::array::from_fn(|i| digest.0[i]))
    }
}

impl FromStr for RunId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_hex(text, "a run's id").map(Self)
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

crate::serde_as_text!(RunId, "a run's id");

fn from_hex<const N: usize>(text: &str, what: &str) -> Result<[u8; N], String> {
    let mut bytes = [0; N];
    hex::decode_to_slice(text, &mut bytes)
        .map_err(|_| format!("{:?} is not {what}, which has {} hexadecimal digits", clip(text, 80), N * 2))?;
    Ok(bytes)
}
