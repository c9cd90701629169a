//! Where a resident is to be, and how it gets there.
//!
//! It moves between rounds, and as a run does: it is this host's until the other has acknowledged it, and
//! if that is in doubt it neither works nor goes elsewhere. Its run then follows it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{
    Digest, Incarnation, Name, RunId, Selector, Signed, Span, Time, is_default, limits, text::clip, to_json,
};

use super::{Custody, Holding, Input, Next, Wait, Work, travel::retry_at};
use crate::{
    PlacementOrder, Record, Site,
    route::Stop,
    topics::{self, RecordChange, TopicRecord},
    wire::Snapshot,
};

/// How long a host that cannot be reached is tried, and how long after that a resident tries again unbidden.
const REACH: Span = Span::seconds(5);
/// How long a resident waits before it tries again a host that refused it.
const REST: Span = Span::minutes(1);

/// What a resident is told in its first round afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arrival {
    Moved,
    Copied,
    Restored,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Placement {
    pub moves: u32,
    /// When it came here, unless it was left here.
    pub since: Option<Time>,
    pub untold: Option<Arrival>,
    /// The other hosts that it has been on.
    pub earlier: Vec<Name>,
    /// When the latest placement order that it has seen to was signed, and why its latest move or restoration failed.
    pub heeded: Option<Time>,
    pub error: Option<String>,
    pub(crate) leaving: Option<Leaving>,
    /// The placement order that made it, if it is a copy, and the last two that have sent it somewhere.
    pub(crate) birth: Option<Signed>,
    pub(crate) warrants: Vec<Signed>,
    /// Where its junction has asked to go.
    pub(crate) wish: Option<Name>,
    /// The hosts that have failed to take it, and until when it does not try them again unbidden.
    pub(crate) shunned: Vec<Name>,
    pub(crate) rests: Option<Time>,
    /// The epoch in which its witnesses last started it again, and their promises.
    #[serde(skip_serializing_if = "is_default")]
    pub epoch: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub promises: Vec<Signed>,
    /// It rises with each change that its witnesses must have: a round, a pause, a restoration or its end.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) revision: usize,
    /// Whether its witnesses know it to be paused.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_paused: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Leaving {
    pub to: Name,
    /// It tells this try from others.
    pub since: Time,
    maybe_sent: bool,
    /// A host of release 0.1 refuses this key, and has no incarnation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addressee: Option<Incarnation>,
    /// When the placement order for it was signed.
    #[serde(rename = "summoned")]
    ordered_at: Option<Time>,
}

/// Where a resident has gone, and how many moves it has made with that.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Moved {
    pub host: Name,
    pub moves: u32,
}

impl Moved {
    pub(crate) fn of(record: &Record) -> Option<Self> {
        Self::deserialize(&record.output).ok().filter(|_| record.resident == Some(crate::Residence::Moved))
    }
}

impl Work {
    /// It has come from a host, or from a checkpoint. Positions among events and tuples are those of one host.
    pub(crate) fn settle(&mut self, arrival: Arrival, from: Option<&Name>, now: Time) {
        // A round that was under way when it was saved is begun again.
        self.marks.clear();
        let placement = &mut self.placement;
        placement.shunned.clear();
        placement.heeded = placement.leaving.take().and_then(|it| it.ordered_at).or(placement.heeded);
        (placement.since, placement.untold, placement.error, placement.rests, self.round.position) =
            (Some(now), Some(arrival), None, None, 0);
        if let Some(from) = from
            && !placement.earlier.contains(from)
            && placement.earlier.len() < limits::LIST_ITEMS
        {
            placement.earlier.push(from.clone());
        }
    }

    /// What tells one try at a move from every other.
    pub fn passage(&self) -> Option<String> {
        self.placement.leaving.as_ref().map(|it| format!("{}/{}", self.placement.moves, it.since.as_millis()))
    }
}

impl Custody {
    /// Sees to a placement order, to its junction's wish, to `follow` and to a drain, if this is a moment between rounds.
    pub(super) fn relocate(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Option<Next> {
        let (id, now) = (self.run.resident().filter(|_| work.round.attempts.began.is_none())?, site.now());
        if self.dismissed(site).is_some() {
            return None;
        }
        let mut ordered_at = None;
        let goal = match site.first_topic_record(&topics::resident(id), topics::PLACEMENT_ORDER) {
            Some((_, json)) => {
                self.discard(id, topics::PLACEMENT_ORDER);
                let signed: Signed = serde_json::from_slice(&json).ok()?;
                let (placement_order, _) = site.verifier().trust.open::<PlacementOrder>(&signed).ok()?;
                ordered_at = Some(placement_order.at);
                match placement_order.host {
                    Some(host) => {
                        if site.verifier().warrant(&self.run, &signed).is_ok() {
                            // The one that names this host vouches for the sender.
                            let me = Some(&site.signer().identity.name);
                            work.placement.warrants.retain(|it| {
                                site.verifier().warrant(&self.run, it).is_ok_and(|it| it.host.as_ref() == me)
                            });
                            work.placement.warrants.truncate(1);
                            work.placement.warrants.push(signed);
                        }
                        Ok(Some(host))
                    }
                    None => self.restore(id, &signed, work, site).map(|()| None),
                }
            }
            None if work.placement.wish.is_some() => Ok(work.placement.wish.take()),
            None => {
                work.placement.shunned.retain(|_| work.placement.rests.is_some_and(|until| now < until));
                Ok(Some(self.better_host(id, stop, &work.placement.shunned, site)?))
            }
        };
        let tried = goal.clone().ok().flatten();
        let goal = goal.and_then(|goal| {
            goal.filter(|to| *to != site.signer().identity.name)
                .map(|to| self.check_move(to, stop, work, site))
                .transpose()
        });
        self.dirty = true;
        match goal {
            Ok(Some(to)) => {
                self.put(id, topics::LEAVING, Vec::new());
                (self.holding, self.situation.waiting_for) = (Holding::No, Some(format!("{to} to take it")));
                work.placement.leaving = Some(Leaving {
                    maybe_sent: site.is_linked(&to),
                    addressee: site.incarnation_of(&to),
                    to: to.clone(),
                    since: now,
                    ordered_at,
                });
                return Some(Next::Connect(to));
            }
            Ok(None) => (work.placement.heeded, work.placement.error) = (ordered_at.or(work.placement.heeded), None),
            Err(why) => work.placement.stay((ordered_at, tried), why, now + REST),
        }
        Some(Next::Sleep(now))
    }

    /// A host that the name it follows has gone to, or that can take it from a host that is being drained.
    fn better_host(&self, id: RunId, stop: &Stop, shunned: &[Name], site: &dyn Site) -> Option<Name> {
        let (step, me) = (&self.run.plan.steps[stop.step], &site.signer().identity.name);
        let range = step.range()?;
        let member = |host: &Name| site.members(&Selector::Host(host.clone())).pop();
        let is_welcome = site.first_topic_record(topics::DRAIN, topics::DRAIN).is_none();
        let hosts = match step.jacket.follow.as_ref().map(|name| site.locate(name).unwrap_or_default()) {
            Some(hosts) if is_welcome && hosts.contains(me) => return None,
            Some(hosts) => hosts,
            None if is_welcome => return None,
            None => site.members(&range).iter().map(|it| it.identity.name.clone()).collect(),
        };
        // A host out of range is tried last, so that the resident says why it stays. The hosts of its `on` come first.
        let found = step.look_up(&self.run.params, site).unwrap_or_default();
        let rank =
            |host: &Name| (site.has(host, &range), found.contains(host), Digest::of(format!("{id}/{host}").as_bytes()));
        hosts
            .into_iter()
            .filter(|host| host != me && !shunned.contains(host) && member(host).is_some_and(|it| it.is_available))
            .max_by_key(rank)
    }

    fn check_move(&self, to: Name, stop: &Stop, work: &Work, site: &dyn Site) -> Result<Name, String> {
        let member = site
            .members(&Selector::Host(to.clone()))
            .pop()
            .ok_or_else(|| format!("the fleet has no host called {to}"))?;
        site.verifier().check_placement(&self.run, &work.placement, &member.identity).map_err(|why| why.message)?;
        match self.asleep_for(stop, site) {
            Some(step) => Err(format!("it stays where its run will wake it, once step `{step}` has finished")),
            None if work.placement.moves >= limits::MOVES => {
                Err(format!("it has made its limit of {} moves", limits::MOVES))
            }
            None => Ok(to),
        }
    }

    fn restore(&mut self, id: RunId, signed: &Signed, work: &mut Work, site: &dyn Site) -> Result<(), String> {
        let (_, bytes) =
            site.first_topic_record(&topics::resident(id), topics::CHECKPOINT).ok_or("the checkpoint is missing")?;
        self.discard(id, topics::CHECKPOINT);
        let placement_order = site.verifier().warrant(&self.run, signed).map_err(|why| why.message)?;
        let saved =
            Snapshot::decode(&bytes).and_then(|it| site.verifier().open_snapshot(it)).map_err(|why| why.message)?;
        if placement_order.checkpoint != Some(Digest::of(&bytes)) || saved.run.resident() != Some(id) {
            return Err("the checkpoint is that of another resident".into());
        }
        topics::SAVED.iter().for_each(|prefix| self.discard(id, prefix));
        self.record_changes
            .extend(saved.topic_records.into_iter().filter(TopicRecord::is_saved).map(RecordChange::Put));
        let (has_stayed, position) = (saved.work.placement.moves == work.placement.moves, work.round.position);
        *work = Work {
            placement: Placement { untold: Some(Arrival::Restored), ..std::mem::take(&mut work.placement) },
            // What it has done to its hosts since the checkpoint stays done, and must be undone or reported.
            calls: std::mem::take(&mut work.calls),
            attempts: work.attempts,
            ..saved.work
        };
        work.marks.clear();
        self.revise(work);
        work.round.position = if has_stayed { work.round.position } else { position };
        Ok(())
    }

    /// Adds to a wait whatever may call for a move.
    pub(super) fn ready_to_move(&self, stop: &Stop, work: &Work, mut wait: Wait, now: Time) -> Wait {
        let step = &self.run.plan.steps[stop.step];
        if self.run.resident().is_some() && step.range().is_some() {
            wait.topics.push(if step.jacket.follow.is_some() { topics::NAMES } else { topics::DRAIN }.into());
            wait.until =
                work.placement.rests.filter(|until| now < *until).map_or(wait.until, |until| until.min(wait.until));
        }
        wait
    }

    pub(super) fn send_resident(
        &mut self,
        mut leaving: Leaving,
        work: &mut Work,
        input: Input,
        site: &dyn Site,
    ) -> Next {
        let (Some(id), to, now) = (self.run.resident(), leaving.to.clone(), site.now()) else { return Next::Release };
        // `since` tells this try from others, and so cannot follow a clock that is set back.
        let trying_for = now.since(leaving.since).max(leaving.since.since(now));
        let (why, rest) = match input {
            Input::Acknowledged => {
                topics::MOVING_PREFIXES.iter().for_each(|prefix| self.discard(id, prefix));
                self.put(
                    id,
                    &topics::moved(work.placement.moves),
                    to_json(&Moved { host: to, moves: work.placement.moves + 1 }),
                );
                return Next::Sleep(now);
            }
            Input::Connected => {
                self.note_sending(&to, &mut leaving.maybe_sent, &mut leaving.addressee, site);
                work.placement.leaving = Some(leaving);
                return Next::Send(to);
            }
            Input::Refused(refusal) => (format!("{to} refused it: {refusal}"), REST),
            Input::NotSent(why) if !self.in_doubt && trying_for >= REACH => {
                (format!("{to} could not take it: {why}"), REACH)
            }
            Input::NotSent(_) | Input::Fetching(_) | Input::Unanswered(_) => {
                self.in_doubt |= matches!(input, Input::Unanswered(_));
                self.dirty |= std::mem::replace(&mut leaving.maybe_sent, self.in_doubt) != self.in_doubt;
                let (again, to_do) =
                    (retry_at(now - trying_for, now), if self.in_doubt { "say whether it has it" } else { "take it" });
                (self.situation.waiting_for, work.placement.leaving) =
                    (Some(format!("{to} to {to_do}")), Some(leaving));
                return Next::Sleep(again);
            }
            _ if now >= self.run.last_moment() => return Next::Release,
            _ => return Next::Connect(to),
        };
        self.discard(id, topics::LEAVING);
        self.in_doubt = false;
        work.placement.stay((leaving.ordered_at, Some(to)), why, now + rest);
        Next::Sleep(now)
    }
}

impl Placement {
    fn stay(&mut self, (ordered_at, tried): (Option<Time>, Option<Name>), why: String, until: Time) {
        self.shunned.extend(tried.filter(|host| !self.shunned.contains(host)));
        self.shunned.drain(..self.shunned.len().saturating_sub(limits::LIST_ITEMS));
        (self.leaving, self.heeded, self.error, self.rests) =
            (None, ordered_at.or(self.heeded), Some(clip(&why, limits::ERROR_BYTES)), Some(until));
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.leaving.as_ref().is_some_and(|it| it.maybe_sent)
    }
}
