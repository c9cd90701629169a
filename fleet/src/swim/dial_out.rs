//! Membership as a host that dials out has it. It probes nobody, and believes what its relay says of the others.

use tracing::warn;
use wvm_types::Span;

use super::{Outgoing, Swim};
use crate::Member;

/// It has nothing to do this often, but a daemon that is never woken could not tell that it had been paused.
pub(super) const TICK: Span = Span::seconds(1);
const ASK_UNANSWERED: Span = Span::seconds(3);
/// Its relays say when there is news, so this only makes up for a word that was lost.
const ASK_SETTLED: Span = Span::minutes(2);
/// After this long without a relay or an answer, it takes all the others to be down, and so does its own work.
const CUT_OFF: Span = Span::seconds(10);

impl Swim {
    pub(super) fn note_contact(&mut self) {
        if !self.me.relays().is_empty() {
            self.last_contact = self.now.steady;
        }
    }

    /// It also sets the time to ask again, and notices if this host is cut off.
    pub(super) fn choose_relay_to_ask(&mut self) -> Option<String> {
        self.seek_at = self.now.steady + ASK_UNANSWERED;
        let relay = self.me.relays().first().map(ToString::to_string);
        if relay.is_none() && self.now.steady > self.last_contact + CUT_OFF && self.take_to_be_down(|_| true) > 0 {
            warn!("this host is cut off from the fleet, and goes on alone");
        }
        relay
    }

    /// Gives how many of the other members that changed.
    pub(super) fn take_to_be_down(&self, is_chosen: impl Fn(&Member) -> bool) -> usize {
        let mut members = self.table.all();
        members.retain(|it| it.alive && it.identity.name != self.me.identity.name && is_chosen(it));
        let count = members.len();
        for member in members {
            self.table.update(Member { alive: false, ..member });
        }
        count
    }

    /// Takes the answer to a swap.
    pub(super) fn believe(&mut self, members: Vec<Member>) {
        let has_relay = !self.me.relays().is_empty();
        self.last_contact = self.now.steady;
        if has_relay {
            self.seek_at = self.now.steady + ASK_SETTLED;
        }
        for member in members {
            if member.identity.name != self.me.identity.name {
                let is_forgotten =
                    || member.identity.ephemeral.is_some() && self.table.get(&member.identity.name).is_none();
                if member.alive || !is_forgotten() {
                    self.table.update(member);
                }
                continue;
            }
            let is_later = member.is_later_than(&self.me);
            if is_later {
                self.outgoing.push(Outgoing::OtherAddress(member.address.clone()));
            }
            let is_believed_down = member.generation == self.me.generation && !member.alive;
            if has_relay
                && (is_later || is_believed_down)
                && member.generation.certified == self.me.generation.certified
            {
                self.renew(member.generation);
                self.seek();
            }
        }
    }
}
