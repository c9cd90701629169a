//! A step that repeats: what is kept from one round to the next, and whether there is another.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Outcome, Time, is_default};

use super::{Custody, Ending, Holding, Next, Work};
use crate::{Rule, Site, route::Stop};

/// The present round, and what the earlier ones left. A step that does not repeat has one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Round {
    /// When it is due, before jitter.
    pub slot: Option<Time>,
    /// When its time had come and the calendars were open. `wait` counts from here.
    pub ready: Option<Time>,
    /// The event that woke it, and the position of the last one that has been looked at.
    pub event: Option<Value>,
    pub position: i64,
    /// The event's key in the mailbox, if it is a message.
    #[serde(skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// Whether an operator has called for it ahead of its time, and how many such calls have been heeded.
    pub is_forced: bool,
    pub forced: usize,
    pub attempts: Attempts,
    pub is_last: bool,
    /// How many rounds have ended, how many of them failed, and how many in a row ended after the next was due.
    pub ended: u32,
    pub failed: u32,
    behind: u32,
    pub last: Option<Past>,
    #[serde(skip_serializing_if = "is_default")]
    pub state: Option<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Attempts {
    pub began: Option<Time>,
    /// How many attempts came to a result, and how many the daemon died in.
    pub ended: u32,
    pub resumes: u32,
    pub retry_at: Option<Time>,
}

/// How the latest round ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Past {
    pub ended: Time,
    pub outcome: Outcome,
    pub output: Value,
    pub error: Option<String>,
}

impl Round {
    /// How the step ends if there is no other round: as the last one did, or as skipped.
    pub(super) fn so_far(&self) -> Ending {
        match self.last.clone() {
            Some(Past { outcome, output, error, .. }) => Ending { outcome, error, ..Ending::success(output) },
            None => Ending::skipped(),
        }
    }
}

impl Custody {
    /// Goes on to the next round, if the schedule has one and this ending allows it.
    pub(super) fn end_round(
        &mut self,
        stop: &Stop,
        work: &mut Work,
        ending: Ending,
        site: &dyn Site,
    ) -> Result<Next, Ending> {
        self.reply(work, &ending, site);
        let (step, round, now) = (&self.run.plan.steps[stop.step], &mut work.round, site.now());
        let schedule = &step.jacket.schedule;
        if !stop.is_action() || !schedule.repeats() {
            return Err(ending);
        }
        round.ended = round.ended.saturating_add(1);
        round.failed = round.failed.saturating_add(ending.outcome.is_failure().into());
        let is_fatal = ending.outcome.is_failure() && step.on_failure.rule(ending.outcome, false) != Rule::Continue;
        let is_last = round.is_last || schedule.rounds == Some(round.ended) || self.run.is_dry();
        let following = match round.slot {
            _ if is_last || is_fatal || ending.too_slow || ending.halt.is_some() => None,
            Some(slot) if round.is_forced && slot > now => Some(slot),
            slot => schedule.following(slot.unwrap_or(now), (round.attempts.began.unwrap_or(now), now), round.behind),
        };
        let Some(slot) = following else { return Err(ending) };
        *round = Round {
            slot: Some(slot),
            behind: if slot <= now { round.behind.saturating_add(1) } else { 0 },
            last: Some(Past { ended: now, outcome: ending.outcome, output: ending.output, error: ending.error }),
            state: ending.state.or(round.state.take()),
            ready: None,
            event: None,
            message: None,
            is_forced: false,
            attempts: Attempts::default(),
            ..*round
        };
        (self.holding, self.dirty) = (Holding::No, true);
        self.revise(work);
        self.account_for_round(stop, work);
        Ok(Next::Sleep(now))
    }
}
