//! The envelope's bytes: `WVM`, a version byte, then bincode. Nothing else may know of bincode.
//!
//! The frame holds only signed documents and the state, each as the bytes that were signed, so the
//! documents can gain fields without a new version of the frame. A [`TrailDelta`] starts with `WVS`, and [`Snapshot`] with `WVR`.

use bincode::config::{self, Config};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use wvm_types::{Blob, Digest, Name, RunId, Signed, limits};

use crate::{Reason, Refusal};

const MAGIC: &[u8] = b"WVM";
const SEQUEL_MAGIC: &[u8] = b"WVS";
const SNAPSHOT_MAGIC: &[u8] = b"WVR";
const VERSION: u8 = 1;
/// A trail of this many entries is long enough to be sent in parts.
pub const PAGE: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub charter: Signed,
    pub launch: Signed,
    pub trail: Vec<Signed>,
    /// JSON. The last entry of the trail has its digest.
    pub state: Blob,
}

/// The later part of an envelope, for a reader that has the earlier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrailDelta {
    /// The digest of the launch and the entries that are left out.
    pub after: Digest,
    pub trail: Vec<Signed>,
    pub state: Blob,
}

/// A whole resident: as it moves, and as a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// That of its run when it was left, and the host of the clone that left it, if one did.
    pub envelope: Envelope,
    pub branch: Option<Name>,
    pub id: RunId,
    /// JSON: its state, its timers and its moves.
    pub work: Blob,
    /// The key, the last moment in milliseconds and the body of each of its [belongings](crate::topics::MOVING_PREFIXES).
    pub topic_records: Vec<(String, i64, Blob)>,
}

impl Snapshot {
    /// Whether these bytes claim to be a snapshot, and not an envelope.
    pub(crate) fn is_one(bytes: &[u8]) -> bool {
        bytes.starts_with(SNAPSHOT_MAGIC)
    }

    pub fn encode(&self) -> Vec<u8> {
        let topic_records: usize = self.topic_records.iter().map(|(key, _, body)| key.len() + body.len() + 32).sum();
        encode(SNAPSHOT_MAGIC, self, 2 * self.envelope.size() + self.work.len() + topic_records)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        decode((SNAPSHOT_MAGIC, "resident", limits::SNAPSHOT_BYTES), bytes)
    }
}

pub enum Parcel {
    Whole(Envelope),
    TrailDelta(TrailDelta),
}

fn format() -> impl Config {
    config::standard().with_limit::<{ 2 * limits::SNAPSHOT_BYTES }>()
}

fn encode(magic: &[u8], value: &impl Serialize, capacity: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(capacity);
    bytes.extend(magic.iter().chain([&VERSION]));
    bincode::serde::encode_into_std_write(value, &mut bytes, format()).expect("a vector takes any write");
    bytes
}

fn decode<T: DeserializeOwned>((magic, what, limit): (&[u8], &str, usize), bytes: &[u8]) -> Result<T, Refusal> {
    limits::check_size(&format!("the {what}"), bytes.len(), limit).map_err(|why| Reason::TooLarge.because(why))?;
    let body = match bytes.strip_prefix(magic) {
        Some([VERSION, body @ ..]) => body,
        Some([version, ..]) => {
            let why = format!("the {what} is of version {version} and this host reads {VERSION}: upgrade its wvm");
            return Err(Reason::Version.because(why));
        }
        _ => return Err(Reason::Malformed.because(format!("this is no {what}"))),
    };
    // The borrowing decoder checks each length against the input before anything is allocated.
    match bincode::serde::borrow_decode_from_slice::<T, _>(body, format()) {
        Ok((value, used)) if used == body.len() => Ok(value),
        Ok((_, used)) => Err(Reason::Malformed.because(format!("{} bytes follow the {what}", body.len() - used))),
        Err(error) => Err(Reason::Malformed.because(format!("the {what} is truncated or damaged: {error}"))),
    }
}

impl Parcel {
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        match bytes.starts_with(SEQUEL_MAGIC) {
            true => decode((SEQUEL_MAGIC, "envelope", limits::ENVELOPE_BYTES), bytes).map(Self::TrailDelta),
            false => Envelope::decode(bytes).map(Self::Whole),
        }
    }

    /// The same for an envelope and for any delta of it. The last entry is chained to all that comes before.
    pub fn fingerprint(&self) -> Digest {
        let (last, state) = match self {
            Self::Whole(whole) => (whole.trail.last().unwrap_or(&whole.launch).digest(), &whole.state),
            Self::TrailDelta(delta) => (delta.trail.last().map_or(delta.after, Signed::digest), &delta.state),
        };
        Digest::of_parts(&[last.as_bytes(), state])
    }
}

impl TrailDelta {
    pub fn encode(&self) -> Vec<u8> {
        encode(SEQUEL_MAGIC, self, self.trail.iter().map(|it| it.size() + 16).sum::<usize>() + self.state.len() + 96)
    }
}

impl Envelope {
    pub fn encode(&self) -> Vec<u8> {
        encode(MAGIC, self, self.size() + 16 * (self.trail.len() + 3))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        decode((MAGIC, "envelope", limits::ENVELOPE_BYTES), bytes)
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
        let (after, Envelope { trail, state, .. }) = (Digest::of(b""), sample());
        let delta = TrailDelta { after, trail, state }.encode();
        assert_eq!(delta, format!("WVS\x01\x40{after}\x01\x01e\x01c\x01s\x02{{}}").as_bytes());
        assert_eq!(Parcel::decode(&delta).unwrap().fingerprint(), Parcel::Whole(sample()).fingerprint());
    }

    #[test]
    fn a_resident_of_version_one_keeps_its_bytes() {
        let (id, topic_records) = (Digest::of(b"").into(), vec![("k".into(), 1, b"b"[..].into())]);
        let snapshot =
            Snapshot { envelope: sample(), branch: "h".parse().ok(), id, work: b"w"[..].into(), topic_records };
        let golden = [b"WVR", &GOLDEN[3..], format!("\x01\x01h\x14{id}\x01w\x01\x01k\x02\x01b").as_bytes()].concat();
        assert_eq!((Snapshot::decode(&golden), snapshot.encode()), (Ok(snapshot), golden));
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
