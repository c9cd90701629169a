//! A rule on the source `lifecycle`.
//!
//! A gauge's hub is given each event, and a host that becomes the hub is given the recent ones and those still in force once
//! more. The incident says what this rule has done about each, so it acts once, and repeats only a notice that was lost.

use wvm_types::{RunId, Span};

use super::{Actions, Decision, Firing, Occasion, memory::Episode};
use crate::Signal;

/// How soon a state that a silence or a limit has held back is looked at again, since its event does not come twice.
pub(super) const LOOK_AGAIN: Span = Span::seconds(15);

/// What any host has done about one lifecycle event for one rule.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Progress {
    #[default]
    Nothing,
    /// It has acted, and the notice of this run is not known to have got through.
    Unsent(RunId),
    /// It has sent its notice of a state's end, and a host that was away has since sent that of the state's start.
    Overtaken,
    Done,
}

impl Firing<'_> {
    pub(super) fn observe_lifecycle(&mut self, signal: &Signal, holds: bool) {
        let rule = self.rule;
        if let Some(state) = signal.ends() {
            let was_acted_on = self.key.episodes.remove(state).is_some_and(|it| it.dispatched && !it.resolved);
            if let Some(actions) = &rule.on_recovery
                && !self.has_acted(actions, signal)
                && was_acted_on
            {
                self.key.recovery = Some(signal.clone());
                self.recover();
            }
        }
        if !holds {
            return;
        }
        let has_acted = self.has_acted(&rule.actions, signal);
        match signal.begins().filter(|_| rule.is_episodic()) {
            Some(state) => {
                let since = signal.event["time"].as_str().and_then(|time| time.parse().ok()).unwrap_or(self.host.now());
                let new = Episode { since, seen: None, dispatched: false, resolved: false, held: None };
                let mut episode = self.key.episodes.remove(state).filter(|it| !it.resolved).unwrap_or(new);
                episode.dispatched |= has_acted;
                if !episode.dispatched {
                    self.consider(&mut episode, signal, false);
                }
                self.key.episodes.insert(state.to_owned(), episode);
            }
            None if has_acted => {}
            None => self.occur(signal),
        }
    }

    /// Says whether some host has taken these actions for the event. If their notice was lost, it is sent again.
    fn has_acted(&mut self, actions: &Actions, signal: &Signal) -> bool {
        let progress = self.host.progress(self.case(signal), actions.occasion == Occasion::Recovered);
        let is_lost = match progress {
            Progress::Unsent(notice) => !self.host.run_state(notice).is_in_flight(),
            Progress::Overtaken => actions.notifies(),
            Progress::Nothing | Progress::Done => false,
        };
        if is_lost {
            match self.notify_again(actions, signal) {
                Ok(act) => self.decide(signal, Decision::Acted(act)),
                Err(why) => drop(self.refuse(why, signal)),
            }
        }
        progress != Progress::Nothing
    }
}
