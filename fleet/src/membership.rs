//! The table of hosts that this one knows of. It is a hint for routing and never a permission.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::RwLock;
use tokio::sync::watch;
use wvm_types::{Digest, Name, Revocations, Selector, Signed, limits};

use crate::Member;

pub struct Membership {
    revocations: Arc<Revocations>,
    members: RwLock<BTreeMap<Name, Member>>,
    changes: watch::Sender<()>,
}

impl Membership {
    pub fn new(revocations: Arc<Revocations>) -> Self {
        Self { revocations, members: RwLock::default(), changes: watch::Sender::default() }
    }

    pub fn drop_revoked(&self) {
        self.members.write().retain(|_, member| self.revocations.check(&member.identity).is_ok());
        self.changes.send_replace(());
    }

    pub fn get(&self, name: &Name) -> Option<Member> {
        self.members.read().get(name).cloned()
    }

    /// All of them, this host included, by name.
    pub fn all(&self) -> Vec<Member> {
        self.members.read().values().cloned().collect()
    }

    pub fn matching(&self, selector: &Selector) -> Vec<Member> {
        match selector {
            Selector::Host(name) => self.get(name).into_iter().collect(),
            Selector::Labels(_) => {
                self.members.read().values().filter(|it| selector.matches(&it.identity)).cloned().collect()
            }
        }
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Takes news of a member, unless a later card of it is known.
    pub fn update(&self, member: Member) {
        let mut members = self.members.write();
        let is_news = match members.get(&member.identity.name) {
            Some(known) if known.generation == member.generation => known.alive != member.alive,
            Some(known) => known.generation < member.generation,
            None => members.len() < limits::MEMBERS,
        };
        if is_news && self.revocations.check(&member.identity).is_ok() {
            members.insert(member.identity.name.clone(), member);
            self.changes.send_replace(());
        }
    }

    /// Equal on two hosts that know the same, so that they need not swap their tables.
    pub fn summary(&self) -> Digest {
        let members = self.members.read();
        let parts = members.values().flat_map(|it| [&it.card.signature[..], if it.alive { b"+" } else { b"-" }]);
        Digest::of_parts(&parts.collect::<Vec<_>>())
    }

    /// The cards for a host whose table has this `summary`.
    pub fn cards_for(&self, summary: Digest) -> Vec<(Signed, bool)> {
        let members = if summary == self.summary() { Vec::new() } else { self.all() };
        members.into_iter().map(|member| (member.card, member.alive)).collect()
    }
}
