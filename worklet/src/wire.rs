//! The envelope's bytes: `WVM`, a version byte, then bincode. Nothing else may know of bincode.
//!
//! The frame holds only signed documents and the state, each as the bytes that were signed, so the
//! documents can gain fields without a new version of the frame.

use bincode::config::{self, Config};
use serde::{Deserialize, Serialize};
use wvm_types::{Blob, Signed, limits};

use crate::{Reason, Refusal};

const MAGIC: &[u8] = b"WVM";
const VERSION: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub charter: Signed,
    pub launch: Signed,
    pub trail: Vec<Signed>,
    /// JSON. The last entry of the trail has its digest.
    pub state: Blob,
}

fn format() -> impl Config {
    config::standard().with_limit::<{ 2 * limits::ENVELOPE_BYTES }>()
}

impl Envelope {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.size() + 16 * (self.trail.len() + 3));
        bytes.extend(MAGIC.iter().chain([&VERSION]));
        bincode::serde::encode_into_std_write(self, &mut bytes, format()).expect("a vector takes any write");
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        limits::check_size("the envelope", bytes.len(), limits::ENVELOPE_BYTES)
            .map_err(|why| Reason::TooLarge.because(why))?;
        let body = match bytes.strip_prefix(MAGIC) {
            Some([VERSION, body @ ..]) => body,
            Some([version, ..]) => {
                let why =
                    format!("the envelope is of version {version} and this host reads {VERSION}: upgrade its wvm");
                return Err(Reason::Version.because(why));
            }
            _ => return Err(Reason::Malformed.because("this is not an envelope")),
        };
        // The borrowing decoder checks each length against the input before anything is allocated.
        match bincode::serde::borrow_decode_from_slice::<Self, _>(body, format()) {
            Ok((envelope, _)) if envelope.trail.len() > 2 * limits::VISITS => {
                Err(Reason::TooLarge.because(format!("the trail is over the limit of {} visits", limits::VISITS)))
            }
            Ok((envelope, used)) if used == body.len() => Ok(envelope),
            Ok((_, used)) => Err(Reason::Malformed.because(format!("{} bytes follow the envelope", body.len() - used))),
            Err(error) => Err(Reason::Malformed.because(format!("the envelope is truncated or damaged: {error}"))),
        }
    }

    pub fn size(&self) -> usize {
        [&self.charter, &self.launch].into_iter().chain(&self.trail).map(Signed::size).sum::<usize>() + self.state.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &[u8] = b"WVM\x01\x01a\x01c\x01s\x01b\x01c\x01s\x01\x01e\x01c\x01s\x02{}";

    fn sample() -> Envelope {
        let signed =
            |body: &[u8]| Signed { body: body.into(), certificate: b"c"[..].into(), signature: b"s"[..].into() };
        Envelope { charter: signed(b"a"), launch: signed(b"b"), trail: vec![signed(b"e")], state: b"{}"[..].into() }
    }

    #[test]
    fn version_one_keeps_its_bytes() {
        assert_eq!(sample().encode(), GOLDEN);
        assert_eq!(Envelope::decode(GOLDEN), Ok(sample()));
    }

    #[test]
    fn only_a_whole_envelope_is_read() {
        let reason = |bytes: &[u8]| Envelope::decode(bytes).unwrap_err().reason;
        for length in 0..GOLDEN.len() {
            assert_eq!(reason(&GOLDEN[..length]), Reason::Malformed);
        }
        assert_eq!(reason(&[GOLDEN, b"x"].concat()), Reason::Malformed);
        assert_eq!(reason(b"WVM\x01\xfd\xff\xff\xff\xff\xff\xff\xff\x7f"), Reason::Malformed);
        assert_eq!(reason(b"WVM\x02"), Reason::Version);
    }
}
