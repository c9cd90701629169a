//! When each round of a step is due.

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Digest, Span, Time, limits, text::clip};

use crate::{Scope, Template, Zone};

/// What becomes of rounds whose time passed while they could not run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Missed {
    /// One round stands for them all.
    #[default]
    Once,
    Skip,
    All,
}

#[derive(Clone, Debug)]
pub(crate) enum Pace {
    Every(Span),
    Cron(Box<Cron>),
}

impl Pace {
    pub(crate) fn cron(pattern: &str) -> Result<Self, String> {
        let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
        let cron = parser.fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(pattern.trim()).map_err(|why| {
            format!("{:?} is not a cron pattern such as \"30 2 * * Mon-Fri\": {why}", clip(pattern, 80))
        })?;
        let pace = Self::Cron(Box::new(cron));
        pace.after(Time::default(), Time::default(), &Zone::default()).ok_or("no date fits this cron pattern")?;
        Ok(pace)
    }

    /// The first slot that is later than `time`. `slot` is any earlier one.
    fn after(&self, slot: Time, time: Time, zone: &Zone) -> Option<Time> {
        let time = time.max(slot).as_millis();
        Some(Time::from_millis(match self {
            Self::Every(period) => {
                let period = period.duration().as_millis() as i64;
                time + period - (time - slot.as_millis()) % period
            }
            Self::Cron(cron) => {
                let second = zone.local(Time::from_millis(time - time.rem_euclid(1000)))?;
                cron.find_next_occurrence(&second, false).ok()?.timestamp().as_millisecond()
            }
        }))
    }
}

#[derive(Clone, Debug)]
pub struct Schedule {
    pub(crate) at: Option<Template>,
    pub(crate) delay: Span,
    pub(crate) pace: Option<Pace>,
    pub(crate) zone: Zone,
    /// Nothing if there is no end to them.
    pub rounds: Option<u32>,
    pub(crate) jitter: Span,
    pub missed: Missed,
}

impl Schedule {
    pub fn repeats(&self) -> bool {
        self.rounds != Some(1)
    }

    /// Whether its rounds may still be due so long after the run has come.
    pub fn outlasts(&self, span: Span) -> bool {
        match (&self.pace, self.rounds) {
            (Some(Pace::Every(period)), Some(rounds)) => {
                period.duration().saturating_mul(rounds) + self.delay.duration() > span.duration()
            }
            (pace, _) => pace.is_some() || self.delay >= span,
        }
    }

    /// Whether the slot after this many rounds is a date, and not a length of time from an earlier moment.
    pub fn is_a_date(&self, rounds_ended: u32) -> bool {
        matches!(self.pace, Some(Pace::Cron(_))) || self.at.is_some() && rounds_ended == 0
    }

    /// Whether the clock has a say in it.
    pub fn is_timed(&self) -> bool {
        self.at.is_some() || self.pace.is_some() || self.delay > Span::ZERO || self.jitter > Span::ZERO
    }

    /// The slot of the first round, for a run that came at `arrival`.
    pub fn first(&self, arrival: Time, scope: &Scope<'_>) -> Result<Time, String> {
        let start = match self.at.as_ref().map(|at| at.expand(scope)).transpose()? {
            Some(value) => read_time(&value, &self.zone)?,
            None => arrival,
        } + self.delay;
        match &self.pace {
            Some(cron @ Pace::Cron(_)) => {
                let before = start - Span::millis(1);
                cron.after(before, before, &self.zone).ok_or_else(|| "no later date fits `cron`".into())
            }
            _ => Ok(start),
        }
    }

    /// The slot after the round of `slot`, which `began` and has ended `now`. `behind` rounds in a row were late.
    pub fn following(&self, slot: Time, (began, now): (Time, Time), behind: u32) -> Option<Time> {
        let Some(pace) = &self.pace else { return Some(now) };
        let covered = match self.missed {
            Missed::All if behind < limits::ROUNDS_MADE_UP => slot,
            Missed::All | Missed::Once => began,
            Missed::Skip => now,
        };
        pace.after(slot, covered, &self.zone)
    }

    /// The first slot still to come, for a round that was missed.
    pub fn skip(&self, slot: Time, now: Time) -> Option<Time> {
        self.pace.as_ref()?.after(slot, now, &self.zone)
    }

    /// When the round of `slot` starts. The same `seed` gives the same time, so a restart does not draw again.
    pub fn start(&self, slot: Time, seed: &[u8]) -> Time {
        if self.jitter == Span::ZERO {
            return slot;
        }
        let draw = Digest::of_parts(&[seed, &slot.as_millis().to_le_bytes()]);
        let draw = u64::from_le_bytes(std::array::from_fn(|i| draw.as_bytes()[i]));
        Time::from_millis(slot.as_millis() + (u128::from(draw) % self.jitter.duration().as_millis()) as i64)
    }
}

/// A time with its offset, or else a reading of the clocks in `zone`.
pub(crate) fn read_time(value: &Value, zone: &Zone) -> Result<Time, String> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    text.parse().or_else(|why| text.parse().ok().and_then(|reading| zone.time(reading)).ok_or(why))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use wvm_types::Problems;

    use super::*;
    use crate::{JacketSpec, Vocabulary};

    fn schedule(jacket: Value) -> Schedule {
        let mut problems = Problems::default();
        let jacket = JacketSpec::deserialize(jacket).unwrap().compile(&Vocabulary::default(), "", &mut problems);
        problems.finish(jacket.schedule).unwrap()
    }

    fn slots(cron: &str, from: &str) -> Vec<String> {
        let schedule = schedule(json!({"cron": cron, "timezone": "America/New_York"}));
        let first = schedule.first(from.parse().unwrap(), &Scope::at(Time::default())).ok();
        let slots = std::iter::successors(first, |slot| schedule.following(*slot, (*slot, *slot), 0));
        slots.take(3).map(|slot| slot.to_string()[..16].to_owned()).collect()
    }

    #[test]
    fn a_time_that_the_clocks_skip_or_repeat_comes_once() {
        let spring = slots("30 2 * * *", "2027-03-13T00:00:00Z");
        assert_eq!(spring, ["2027-03-13T07:30", "2027-03-14T07:00", "2027-03-15T06:30"]);
        let autumn = slots("30 1 * * *", "2026-10-31T00:00:00Z");
        assert_eq!(autumn, ["2026-10-31T05:30", "2026-11-01T05:30", "2026-11-02T06:30"]);
        // Nor is it due for a run that arrives, or a daemon that starts, between the two readings.
        assert_eq!(slots("30 1 * * *", "2026-11-01T06:10:00Z")[0], "2026-11-02T06:30");
    }

    #[test]
    fn a_pattern_with_a_wildcard_or_a_step_goes_by_the_clock_as_it_reads() {
        let skipped = slots("30 */2 * * *", "2027-03-14T05:00:00Z");
        assert_eq!(skipped, ["2027-03-14T05:30", "2027-03-14T08:30", "2027-03-14T10:30"]);
        let repeated = slots("30 * * * *", "2026-11-01T05:00:00Z");
        assert_eq!(repeated, ["2026-11-01T05:30", "2026-11-01T06:30", "2026-11-01T07:30"]);
    }

    #[test]
    fn missed_rounds_follow_their_policy() {
        let second = |count: i64| Time::from_millis(count * 1000);
        let following = |missed: &str, behind: u32| {
            schedule(json!({"every": "10s", "missed": missed})).following(second(10), (second(45), second(52)), behind)
        };
        assert_eq!(following("all", 0), Some(second(20)));
        assert_eq!(following("all", limits::ROUNDS_MADE_UP), Some(second(50)));
        assert_eq!(following("once", 0), Some(second(50)));
        assert_eq!(following("skip", 0), Some(second(60)));
    }

    #[test]
    fn jitter_spreads_hosts_within_its_bound() {
        let schedule = schedule(json!({"jitter": "10s"}));
        let starts: Vec<i64> = (0..50_u8).map(|seed| schedule.start(Time::default(), &[seed]).as_millis()).collect();
        assert!(starts.iter().all(|start| (0..10_000).contains(start)));
        assert!(starts.iter().any(|start| *start < 2000) && starts.iter().any(|start| *start > 8000));
    }

    #[test]
    fn a_time_without_an_offset_is_in_the_zone() {
        let schedule = schedule(json!({"at": "2030-07-01 09:00", "timezone": "Europe/Berlin"}));
        assert_eq!(schedule.first(Time::default(), &Scope::at(Time::default())), "2030-07-01T07:00:00Z".parse());
    }
}
