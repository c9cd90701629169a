//! The certificates of a made-up fleet. The same names and date always give the same ones.

use std::sync::Arc;

use anyhow::Result;
use wvm_fleet::{Authority, Enrolment};
use wvm_types::{Digest, Signer, Time, Trust};

pub struct Identities {
    authority: Authority,
    issued: Time,
}

impl Identities {
    pub fn new(issued: Time) -> Result<Self> {
        Ok(Self { authority: Authority::with_key(Digest::of(b"authority").as_bytes().into(), issued)?, issued })
    }

    pub fn trust(&self) -> &Arc<Trust> {
        self.authority.trust()
    }

    pub fn enrol(&self, who: &Enrolment) -> Result<Signer> {
        let key = Digest::of(format!("{} {}", who.kind, who.name).as_bytes());
        Ok(self.authority.enrol(who, key.as_bytes().into(), self.issued)?.signer)
    }
}
