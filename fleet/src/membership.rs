//! The table of hosts that this one knows of. It is a hint for routing and never a permission.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::RwLock;
use tokio::sync::watch;
use wvm_types::{Digest, Name, Revocations, Selector, Signed, limits};

use crate::Member;

/// In bytes. They are taken from the member records' signatures, which are as good as random.
const CHECKSUM: usize = 4;

pub struct Membership {
    revocations: Arc<Revocations>,
    members: RwLock<BTreeMap<Name, Member>>,
    /// The members that have missed a probe, and are not yet taken to be down. It is for people, and routes nothing.
    suspects: RwLock<BTreeSet<Name>>,
    changes: watch::Sender<()>,
}

impl Membership {
    pub fn new(revocations: Arc<Revocations>) -> Self {
        Self { revocations, members: RwLock::default(), suspects: RwLock::default(), changes: watch::Sender::default() }
    }

    pub fn drop_revoked(&self) {
        self.members.write().retain(|_, member| self.revocations.check(&member.identity).is_ok());
        self.changes.send_replace(());
    }

    /// Drops a member that is down. It is learnt again if it comes back.
    pub fn forget(&self, name: &Name) {
        self.members.write().retain(|known, member| known != name || member.alive);
        self.changes.send_replace(());
    }

    pub fn get(&self, name: &Name) -> Option<Member> {
        self.members.read().get(name).cloned()
    }

    /// All of them, this host included, by name.
    pub fn all(&self) -> Vec<Member> {
        self.members.read().values().cloned().collect()
    }

    /// The member that has this name. If `is_address`, the text may also be its address, or have a domain, a port or a scheme.
    pub fn find(&self, text: &str, is_address: bool) -> Option<Name> {
        fn host_of(address: &str) -> &str {
            let address = address.split_once("://").map_or(address, |(_, rest)| rest);
            let address = address.split('/').next().unwrap_or(address);
            address.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(address, |(host, _)| host)
        }
        let members = self.members.read();
        let named = |text: &str| text.parse().ok().filter(|name| members.contains_key(name));
        if !is_address {
            return named(text);
        }
        let host = host_of(text);
        let mut at_address = members.values().filter(|member| host_of(&member.address) == host);
        let only_one_there = at_address.next().filter(|_| at_address.next().is_none());
        named(host).or_else(|| named(host.split('.').next()?)).or(only_one_there.map(|it| it.identity.name.clone()))
    }

    pub fn is_suspect(&self, name: &Name) -> bool {
        self.suspects.read().contains(name)
    }

    pub(crate) fn set_suspects(&self, suspects: BTreeSet<Name>) {
        *self.suspects.write() = suspects;
    }

    pub fn count(&self) -> usize {
        self.members.read().len()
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

    /// Takes news of a member, unless a later member record of it is known.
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
        let parts = members.values().flat_map(|it| [&it.record.signature[..], if it.alive { b"+" } else { b"-" }]);
        Digest::of_parts(&parts.collect::<Vec<_>>())
    }

    /// A checksum of each part of the table, by which two hosts find where theirs differ.
    pub fn checksums(&self) -> Vec<u8> {
        let mut parts = [[0; CHECKSUM]; 1 << u8::BITS];
        for member in self.members.read().values() {
            let share = member.record.signature.iter().skip(usize::from(member.alive) * CHECKSUM);
            parts[part_of(member)].iter_mut().zip(share).for_each(|(sum, byte)| *sum ^= byte);
        }
        parts.concat()
    }

    /// The member records for a host whose table has this `summary`: all, unless its `checksums` narrow them down.
    pub fn records_for(&self, summary: Digest, checksums: &[u8]) -> Vec<(Signed, bool)> {
        if summary == self.summary() {
            return Vec::new();
        }
        let mine = self.checksums();
        let differs = |part| mine.chunks(CHECKSUM).nth(part) != checksums.chunks(CHECKSUM).nth(part);
        let members = self.members.read();
        members.values().filter(|it| differs(part_of(it))).map(|it| (it.record.clone(), it.alive)).collect()
    }
}

fn part_of(member: &Member) -> usize {
    member.identity.key.as_bytes()[0].into()
}

#[cfg(test)]
mod tests {
    use wvm_types::Labels;

    use super::*;
    use crate::{Authority, Enrolment, MemberFlags, clock, new_key};

    fn members(count: usize) -> impl Iterator<Item = Member> {
        let authority = Authority::new(clock::now()).unwrap();
        (0..count).map(move |number| {
            let host = Enrolment::host(format!("host-{number}").parse().unwrap(), Labels::new());
            let signer = authority.enrol(&host, new_key(), clock::now()).unwrap().signer;
            Member::first(&signer, String::new(), MemberFlags::default(), clock::now())
        })
    }

    #[test]
    #[ignore = "xtask/limits runs it"]
    fn members_past_the_limits_are_not_learnt_and_news_of_the_others_is() {
        let table = Membership::new(Arc::default());
        members(3 * limits::MEMBERS).for_each(|member| table.update(member));
        table.update(Member { alive: false, ..table.all().remove(0) });
        assert_eq!((table.all().len(), table.all()[0].alive), (limits::MEMBERS, false));
    }

    #[test]
    fn only_the_part_of_a_table_that_differs_is_sent() {
        let [one, other] = [(); 2].map(|()| Membership::new(Arc::default()));
        members(300).for_each(|member| [&one, &other].into_iter().for_each(|table| table.update(member.clone())));
        assert_eq!(one.records_for(other.summary(), &[]), []);

        let down = Member { alive: false, ..one.all().remove(7) };
        one.update(down.clone());
        let sent = one.records_for(other.summary(), &other.checksums());
        assert!(sent.contains(&(down.record, false)) && sent.len() < 30, "{} cards were sent", sent.len());
        assert_eq!(one.records_for(other.summary(), &[]).len(), 300, "an earlier release sends no checksums");
    }
}
