//! The identities of a simulated fleet. They are the same for every seed, and in every process.

use std::sync::Arc;

use wvm_fleet::Enrolment;
use wvm_store::MemoryDisk;
use wvm_testfleet::Identities;
use wvm_types::{Name, Signer, Span, Time, Trust};
use wvm_worklet::Verifier;

/// 2030-03-17 17:46:40 UTC.
pub const START: Time = Time::from_millis(1_900_000_000_000);

pub struct Cast {
    pub hosts: Vec<Signer>,
    /// One for each host. Each seed starts by erasing them.
    pub disks: Vec<MemoryDisk>,
    /// The first signs the charters.
    pub operators: Vec<Signer>,
    pub trust: Arc<Trust>,
    /// The checkers' own.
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
    pub fn new(count: usize) -> Arc<Self> {
        let identities = Identities::new(START - Span::days(1)).expect("a key makes an authority");
        let enrol = |who: Enrolment| identities.enrol(&who).expect("it can be enrolled");
        let host = |index: usize| {
            let role = if index.is_multiple_of(4) { "db" } else { "web" };
            let labels = [("role", role), ("zone", ["a", "b"][index % 2]), ("rack", &format!("r{}", index / 4))];
            let labels = labels.map(|(key, value)| (name(key), name(value)));
            enrol(Enrolment::host(name(&format!("h{index}")), labels.into()))
        };
        Arc::new(Self {
            hosts: (0..count).map(host).collect(),
            disks: (0..count).map(|_| MemoryDisk::new().expect("SQLite has memory")).collect(),
            operators: ["one", "two", "three"]
                .map(|it| enrol(Enrolment::operator(name(it), [name("ops"), name("admin")])))
                .into(),
            verifier: Verifier::new(identities.trust().clone()),
            trust: identities.trust().clone(),
        })
    }
}
