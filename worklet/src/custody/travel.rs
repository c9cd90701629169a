//! Handing a run to the next host, and its report to the origin (promises 1, 3 and 4).

use serde::{Deserialize, Serialize};
use wvm_types::{Incarnation, Name, Outcome, Selector, Span, Time};

use super::{Custody, Ending, Input, Next, Phase, Work};
use crate::{Halt, Reason, Site, Stage, route::Stop, topics};

/// How long a host that labels chose is tried, unless the step says. A named host is awaited until expiry.
const REACH_A_MATCH: Span = Span::seconds(5);
/// How long a name that is no member's is given to appear: gossip about a new host may be on its way.
const REACH_A_STRANGER: Span = Span::seconds(3);
/// How long a report waits for its origin.
const REACH_HOME: Span = Span::days(30);
/// How long it waits for a host that has only asked to hear of it.
const REACH_AN_ONLOOKER: Span = Span::minutes(60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Travel {
    pub(super) since: Time,
    /// Committed before each sending, so that a crash leaves the run in doubt. It starts out true
    /// if the link is up, which spares a busy hop a second commit.
    pub(super) maybe_sent: bool,
    /// The incarnation of the receiver that it is sent to. Only that one can end a doubt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) addressee: Option<Incarnation>,
}

impl Phase {
    /// The incarnation that the run or the resident is being sent to.
    pub fn addressee(&self) -> Option<Incarnation> {
        match self {
            Self::Sending(travel) => travel.addressee,
            _ => self.placement()?.leaving.as_ref()?.addressee,
        }
    }
}

impl Custody {
    pub(super) fn send(&mut self, stop: &Stop, mut travel: Travel, input: Input, site: &dyn Site) -> Next {
        let Some(host) = stop.host.clone() else { return self.depart(site) };
        let now = site.now();
        let is_fetching = matches!(input, Input::Fetching(_));
        let problem = match input {
            Input::Acknowledged => {
                self.phase = Phase::Released;
                self.situation =
                    crate::Situation { stage: Stage::HandedOver, custodian: host, in_doubt: false, waiting_for: None };
                return Next::Release;
            }
            Input::Refused(refusal) => {
                let expired = refusal.reason == Reason::Expired && now >= self.run.deadline();
                let outcome = if expired { Outcome::Unreachable } else { Outcome::Denied };
                let ending = Ending::failure(outcome, format!("{host} refused the worklet: {refusal}"));
                let halt = self.halt(now).map(|(halt, _)| halt);
                return self.conclude(stop, Work::since(travel.since), Ending { halt, ..ending }, site);
            }
            Input::Connected => {
                self.note_sending(&host, &mut travel.maybe_sent, &mut travel.addressee, site);
                self.phase = Phase::Sending(travel);
                return Next::Send(host);
            }
            Input::Unanswered(why) => {
                self.in_doubt = true;
                why
            }
            Input::NotSent(why) => why,
            Input::Fetching(why) => {
                travel.since = now;
                why
            }
            _ if !self.in_doubt
                && let Some(next) = self.follow_restart(site) =>
            {
                return next;
            }
            _ => match self.halt(now).filter(|_| !self.in_doubt) {
                Some(halt) => return self.give_up(stop, &travel, Some(halt), site),
                None => return Next::Connect(host),
            },
        };

        self.situation.in_doubt = self.in_doubt;
        self.situation.waiting_for = Some(match self.in_doubt {
            true => format!("{host} to say whether it has the worklet: {problem}"),
            false if is_fetching => format!("{host}: {problem}"),
            false => format!("{host}, which cannot be reached: {problem}"),
        });
        if self.in_doubt {
            return Next::Sleep(retry_at(travel.since, now));
        }
        let lost_after = self.lost_after(stop, &host);
        let limit =
            lost_after.or(self.reach(stop, &host, site)).map_or(self.run.deadline(), |reach| travel.since + reach);
        let halt = self.halt(now);
        if now >= limit && halt.is_none() && lost_after.is_some() {
            let ending = Ending::failure(Outcome::Lost, format!("{host} was lost: {problem}"));
            return self.conclude(stop, Work::since(travel.since), ending, site);
        }
        if now >= limit || halt.is_some() {
            return self.give_up(stop, &travel, halt, site);
        }
        self.dirty |= std::mem::take(&mut travel.maybe_sent);
        let again = retry_at(travel.since, now).min(limit).min(self.run.deadline());
        self.phase = Phase::Sending(travel);
        Next::Sleep(again)
    }

    /// Notes that a hand-over is about to be sent. One that is in doubt keeps the addressee that it was first sent to.
    pub(super) fn note_sending(
        &mut self,
        host: &Name,
        maybe_sent: &mut bool,
        addressee: &mut Option<Incarnation>,
        site: &dyn Site,
    ) {
        let present = if self.in_doubt { *addressee } else { site.incarnation_of(host) };
        self.dirty |= !*maybe_sent || *addressee != present;
        *maybe_sent = true;
        *addressee = present;
    }

    /// How long to try a host, if not until the deadline.
    fn reach(&self, stop: &Stop, host: &Name, site: &dyn Site) -> Option<Span> {
        let step = &self.run.plan.steps[stop.step];
        let is_stranger = || site.members(&Selector::Host(host.clone())).is_empty();
        match &step.target {
            _ if stop.undoes.is_some() || stop.resident_call.is_some() => None,
            _ if stop.control.is_some() => is_stranger().then_some(REACH_A_STRANGER),
            _ if step.reach.is_some() => step.reach,
            target if target.is_looked_up() && self.run.route.edits.hosts_of(stop.step).is_none() => {
                Some(REACH_A_MATCH)
            }
            _ => is_stranger().then_some(REACH_A_STRANGER),
        }
    }

    fn give_up(&mut self, stop: &Stop, travel: &Travel, halt: Option<(Halt, String)>, site: &dyn Site) -> Next {
        let ending = match (halt, self.situation.waiting_for.take()) {
            (Some((halt, why)), None) => self.not_begun(halt, why),
            (Some((halt, why)), Some(awaited)) => Ending {
                halt: Some(halt),
                ..Ending::failure(Outcome::Unreachable, format!("{why} while waiting for {awaited}"))
            },
            (None, awaited) => {
                Ending::failure(Outcome::Unreachable, format!("gave up waiting for {}", awaited.unwrap_or_default()))
            }
        };
        self.conclude(stop, Work::since(travel.since), ending, site)
    }

    /// The hosts that must be told that the run, or this clone of it, has ended.
    pub(super) fn owed(&self, site: &dyn Site) -> Vec<Name> {
        let (run, me) = (&self.run, &site.signer().identity.name);
        if run.branch().is_some() {
            return vec![run.last_hop().clone()];
        }
        let keepers = run.plan.lock.iter().flat_map(|lock| lock.keepers.iter());
        let mut owed: Vec<Name> = keepers.filter(|keeper| run.lock_kept_by(keeper).is_some()).cloned().collect();
        // Releasing the run stores its report, which is all that telling this host would do unless a parent waits.
        if (run.origin != *me || run.parent().is_some()) && !owed.contains(&run.origin) {
            owed.push(run.origin.clone());
        }
        let mut awaiting =
            if run.is_dry() { Vec::new() } else { site.topic_records(&topics::awaited(&run.plan.name), "") };
        awaiting.retain(|(key, _)| owed.iter().all(|host| host.as_str() != key));
        owed.extend(awaiting.iter().filter_map(|(host, _)| host.parse().ok()));
        owed
    }

    /// Tells each host in turn, so that one that is down does not hold up the other.
    pub(super) fn report(&mut self, since: Time, mut owed: Vec<Name>, input: &Input, site: &dyn Site) -> Next {
        let run = &self.run;
        let is_vital = |host: &Name| run.branch().is_some() || *host == run.origin || run.lock_kept_by(host).is_some();
        let patience = if owed.first().is_some_and(is_vital) { REACH_HOME } else { REACH_AN_ONLOOKER };
        let failed = matches!(input, Input::NotSent(_) | Input::Unanswered(_)) && site.now() < since + patience;
        match input {
            Input::Wake => {}
            _ if failed => owed.rotate_left(1),
            _ => drop(owed.remove(0)),
        }
        let Some(host) = owed.first().cloned() else {
            self.phase = Phase::Released;
            return Next::Release;
        };
        self.phase = Phase::Reporting { since, owed };
        if failed { Next::Sleep(retry_at(since, site.now())) } else { Next::Report(host) }
    }
}

/// Tries grow apart with the length of the outage, so a return is noticed within an eighth of it.
pub(super) fn retry_at(since: Time, now: Time) -> Time {
    let eighth = u32::try_from(now.since(since).duration().as_millis() / 8).unwrap_or(u32::MAX);
    now + Span::millis(eighth.clamp(50, 15_000))
}
