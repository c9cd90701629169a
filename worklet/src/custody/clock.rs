//! Keeps lengths of time right when the host's wall clock is set. Dates, cron and a run's signed expiry stay as they are.

use std::time::Duration;

use wvm_types::{ClockStep, Span};

use super::{Custody, Phase};

impl Custody {
    /// How far the clock has been set back while this host has had the run. The times at which events arrived have been
    /// moved back by as much, and the run's launch, which is signed, has not. It is stored beside the phase.
    pub fn set_back(&self) -> Span {
        self.set_back
    }

    /// Gives a recovered custody the [`Custody::set_back`] that it was stored with.
    pub fn with_set_back(self, set_back: Span) -> Self {
        Self { set_back, ..self }
    }

    /// Moves every time that was reckoned from a length. Call it before [`Custody::handle`] sees the new time.
    pub fn follow_clock(&mut self, step: ClockStep) {
        if step == ClockStep::NONE {
            return;
        }
        let schedule = self.run.route.stop().and_then(|stop| self.run.plan.steps.get(stop.step));
        let schedule = schedule.map(|step| &step.jacket.schedule);
        match &mut self.phase {
            Phase::Working(work) => {
                let round = &mut work.round;
                if !schedule.is_some_and(|schedule| schedule.is_a_date(round.ended)) {
                    step.shift(&mut round.slot);
                }
                step.shift([&mut work.since]);
                step.shift(&mut round.ready);
                step.shift(&mut round.attempts.began);
                step.shift(&mut round.attempts.retry_at);
                step.shift(&mut work.placement.rests);
                step.shift(work.reboot.as_mut().and_then(|reboot| reboot.asked.as_mut()));
                // Events count from here, and their times of arrival follow the clock only backwards.
                if step.as_millis() < 0 {
                    step.shift(&mut work.placement.since);
                }
            }
            Phase::Sending(travel) => step.shift([&mut travel.since]),
            Phase::Asking { since } | Phase::Joining { since, .. } | Phase::Reporting { since, .. } => {
                step.shift([since]);
            }
            Phase::Released => {}
        }
        if step.as_millis() < 0 {
            self.set_back = Span::of(self.set_back.duration() + Duration::from_millis(step.as_millis().unsigned_abs()));
        }
        self.dirty = true;
    }
}
