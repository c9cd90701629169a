//! Asking a program's route function what comes next, and signing its answer into the trail.

use serde_json::Value;
use wvm_types::{Outcome, Span, Time, limits};

use super::{Custody, Ending, Input, Next, Work, travel::retry_at};
use crate::{ProgramTurn, Replayed, Site, Unproven, route::Stop};

/// How long a host tries to get a program's module before the run fails. Its cause may pass, as after a takeover.
const AWAIT_MODULE: Span = Span::minutes(1);

impl Custody {
    pub(super) fn follow_program(&mut self, stop: &Stop, since: Time, input: Input, site: &dyn Site) -> Next {
        let Input::Replayed(replayed) = input else { return Next::AskProgram };
        let (mut work, halt) = (Work::since(since), self.halt(site.now()));
        let turn = match replayed {
            Ok(Replayed { turn, logs }) => {
                work.logs = logs;
                turn
            }
            Err(Unproven::NoModule(why)) if halt.is_none() && site.now() < since + AWAIT_MODULE => {
                return self.await_module(&why, since, site);
            }
            Err(why) => ProgramTurn::Failed { error: why.to_string(), keeps_changes: false },
        };
        let output = turn.output();
        let ending = match (turn, halt) {
            // As with a manifest, a run whose last step has ended is not stopped any more.
            (ProgramTurn::Asked(_) | ProgramTurn::Failed { .. }, Some((halt, why))) => self.not_begun(halt, why),
            (ProgramTurn::Failed { error, .. }, None) => Ending { output, ..Ending::failure(Outcome::Failed, error) },
            _ => match self.run.plan.step_for(&output) {
                Ok(_) => Ending::success(output),
                Err(why) => {
                    let why = format!("the route function asked for a step that cannot be made: {why}");
                    Ending::failure(Outcome::Failed, why)
                }
            },
        };
        let is_excused = self.run.route.withheld && ending.outcome == Outcome::Failed;
        let ending = if is_excused { Ending { output: Value::Null, ..work.excuse(ending) } } else { ending };
        self.conclude(stop, work, ending, site)
    }

    fn await_module(&mut self, why: &str, since: Time, site: &dyn Site) -> Next {
        self.situation.waiting_for = Some(format!("its program: {why}"));
        self.dirty = true;
        Next::Sleep(retry_at(since, site.now()))
    }

    /// Signs the verdict of a run with witnesses. A host that has taken a program over at its end replays it first.
    pub(super) fn check_end(&mut self, stop: &Stop, since: Time, input: Input, site: &dyn Site) -> Next {
        let me = &site.signer().identity.name;
        if self.is_end_replayed || self.run.ender_of_program().is_none_or(|ender| ender == me) {
            return self.pronounce(stop, site);
        }
        match input {
            Input::Replayed(Ok(_)) => {
                self.is_end_replayed = true;
                self.pronounce(stop, site)
            }
            Input::Replayed(Err(Unproven::NoModule(why))) => self.await_module(&why, since, site),
            // A run has one verdict, which follows from the trail. So all that this host can do is to withhold that.
            Input::Replayed(Err(Unproven::Forged(why))) => {
                self.situation.waiting_for = Some(format!("a person, since {why}"));
                Next::Wait(self.wait(site.now() + limits::LONGEST_SPAN))
            }
            _ => Next::AskProgram,
        }
    }
}
