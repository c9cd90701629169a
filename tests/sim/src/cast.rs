//! The identities of a simulated fleet. They are the same for every seed, and in every process.

use std::sync::Arc;

use wvm_fleet::{Authority, Enrolment};
use wvm_types::{Digest, Identity, Name, Signer, Time};
use wvm_worklet::Verifier;

/// 2030-03-17 17:46:40 UTC.
pub const START: Time = Time::from_millis(1_900_000_000_000);

pub struct Cast {
    pub hosts: Vec<Signer>,
    /// Each host as a wrong table of members has it: with the other role.
    pub disguises: Vec<Arc<Identity>>,
    /// The first signs the charters.
    pub operators: Vec<Signer>,
    pub verifier: Verifier,
}

pub fn name(text: &str) -> Name {
    text.parse().expect("it is a name")
}

/// The place of a host in the fleet.
pub fn number(host: &Name) -> Option<usize> {
    host.as_str().strip_prefix('h')?.parse().ok()
}

impl Cast {
    pub fn new(count: usize) -> Self {
        let key = |text: &str| Digest::of(text.as_bytes()).as_bytes().into();
        let born = START - wvm_types::Span::days(1);
        let authority = Authority::with_key(key("authority"), born).expect("a key makes an authority");
        let enrol =
            |who: Enrolment| authority.enrol(&who, key(who.name.as_str()), born).expect("it can be enrolled").signer;
        let host = |index: usize, is_web: bool| {
            let (role, zone) = (if is_web { "web" } else { "db" }, ["a", "b"][index % 2]);
            let labels = [("role", role), ("zone", zone), ("rack", &format!("r{}", index / 4))];
            enrol(Enrolment::host(
                name(&format!("h{index}")),
                labels.map(|(key, value)| (name(key), name(value))).into(),
            ))
        };
        Self {
            hosts: (0..count).map(|index| host(index, index % 4 != 0)).collect(),
            disguises: (0..count).map(|index| host(index, index % 4 == 0).identity).collect(),
            operators: ["one", "two", "three"].map(|it| enrol(Enrolment::operator(name(it), [name("ops")]))).into(),
            verifier: Verifier::new(authority.trust().clone()),
        }
    }
}
