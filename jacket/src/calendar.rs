//! Maintenance windows and blackouts: a step's own, and its host's.

use std::{fmt, str::FromStr};

use jiff::{
    SignedDuration,
    civil::{Date, DateTime},
};
use schemars::JsonSchema;
use serde::Deserialize;
use wvm_types::{Several, Time, text::clip};

use crate::Zone;

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const DAY: SignedDuration = SignedDuration::from_hours(24);
/// How many windows and blackouts are stepped over in search of an opening: more than a year of daily ones.
const SEARCH: usize = 1000;

/// `Mon-Fri 22:00-02:00`, `Sat,Sun`, `01:00-05:00` or `2030-12-24..2031-01-01`.
#[derive(Clone, Debug, PartialEq)]
pub struct Period {
    text: String,
    shape: Shape,
}

#[derive(Clone, Debug, PartialEq)]
enum Shape {
    /// It starts on these days, and both ends count from their midnight.
    Weekly([bool; 7], SignedDuration, SignedDuration),
    Once(DateTime, DateTime),
}

fn days(text: &str) -> Option<[bool; 7]> {
    let day = |name: &str| DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(name));
    let mut chosen = [text.is_empty(); 7];
    for range in text.split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        (0..=(last + 7 - first) % 7).for_each(|offset| chosen[(first + offset) % 7] = true);
    }
    Some(chosen)
}

fn since_midnight(text: &str) -> Option<SignedDuration> {
    let (hours, minutes) = text.split_once(':').filter(|(_, minutes)| minutes.len() == 2)?;
    let (hours, minutes): (u8, u8) = (hours.parse().ok()?, minutes.parse().ok().filter(|minutes| *minutes < 60)?);
    Some(SignedDuration::from_mins(i64::from(hours) * 60 + i64::from(minutes))).filter(|time| *time <= DAY)
}

impl Shape {
    fn weekly(text: &str) -> Option<Self> {
        let text = text.split_whitespace().collect::<String>().to_lowercase();
        let (on, hours) = text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or(text.len()));
        let (from, to) = if hours.is_empty() && !on.is_empty() { ("0:00", "24:00") } else { hours.split_once('-')? };
        let (from, to) = (since_midnight(from)?, since_midnight(to)?);
        (from != to && from < DAY).then_some(Self::Weekly(days(on)?, from, if to < from { to + DAY } else { to }))
    }

    fn once(text: &str) -> Option<Self> {
        let (from, to) = text.split_once("..").map_or((text, text), |(from, to)| (from.trim(), to.trim()));
        // The library would read an offset and then ignore it.
        let read = |end: &str| end.parse::<DateTime>().ok().filter(|_| end.parse::<jiff::Timestamp>().is_err());
        let whole_day = if to.contains(':') { SignedDuration::ZERO } else { DAY };
        let (from, to) = (read(from)?, read(to)?.checked_add(whole_day).ok()?);
        (from < to).then_some(Self::Once(from, to))
    }
}

impl Period {
    /// The start and the end of its first stretch that is not over at `time`.
    fn next(&self, time: Time, zone: &Zone) -> Option<(Time, Time)> {
        let stretch = |from, to| Some((zone.time(from)?, zone.time(to)?)).filter(|(from, to)| *from.max(&time) < *to);
        match &self.shape {
            Shape::Once(from, to) => stretch(*from, *to),
            Shape::Weekly(days, from, to) => {
                let yesterday = zone.local(time)?.date().yesterday().ok()?;
                let dates = std::iter::successors(Some(yesterday), |date: &Date| date.tomorrow().ok()).take(16);
                dates.filter(|date| days[date.weekday().to_monday_zero_offset() as usize]).find_map(|date| {
                    let midnight = DateTime::from(date);
                    stretch(midnight.checked_add(*from).ok()?, midnight.checked_add(*to).ok()?)
                })
            }
        }
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let shape = Shape::once(text).or_else(|| Shape::weekly(text)).ok_or_else(|| {
            format!(
                "{:?} is not a period: write days, hours or both, as in \"Mon-Fri 22:00-02:00\", or local dates, as in \
                 \"2030-12-24..2031-01-01\"",
                clip(text, 80)
            )
        })?;
        Ok(Self { text: text.to_owned(), shape })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

wvm_types::serde_as_text!(Period, "a period such as \"Mon-Fri 22:00-02:00\"");

/// Open within any window, or always if there is none, but never within a blackout.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Calendar {
    pub(crate) window: Several<Period>,
    pub(crate) blackout: Several<Period>,
    pub(crate) timezone: Zone,
}

impl Calendar {
    /// The first moment from `time` on at which it is open, if there is one.
    pub fn opening(&self, mut time: Time) -> Option<Time> {
        for _ in 0..SEARCH {
            let next = |period: &Period| period.next(time, &self.timezone);
            let window = match &self.window[..] {
                [] => time,
                windows => windows.iter().filter_map(next).map(|(start, _)| start).min()?,
            };
            let blackouts = self.blackout.iter().filter_map(next).filter(|(start, _)| *start <= time);
            let earliest = blackouts.map(|(_, end)| end).fold(window, Time::max);
            if earliest <= time {
                return Some(time);
            }
            time = earliest;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn opening(calendar: &Value, time: &str) -> Option<String> {
        let calendar = Calendar::deserialize(calendar).unwrap();
        calendar.opening(time.parse().unwrap()).map(|time| time.to_string()[..16].to_owned())
    }

    #[test]
    fn a_window_runs_past_midnight_in_its_zone() {
        let nights = json!({"window": "Mon-Fri 22:00-02:00", "timezone": "Europe/Berlin"});
        // 2027-01-08 is a Friday.
        assert_eq!(opening(&nights, "2027-01-08T12:00:00Z").unwrap(), "2027-01-08T21:00");
        assert_eq!(opening(&nights, "2027-01-09T00:59:00Z").unwrap(), "2027-01-09T00:59");
        assert_eq!(opening(&nights, "2027-01-09T01:00:00Z").unwrap(), "2027-01-11T21:00");
    }

    #[test]
    fn a_blackout_overrules_a_window_and_includes_its_last_day() {
        let holidays = json!({"window": ["Sat,Sun", "03:00-04:00"], "blackout": "2026-12-24..2026-12-27"});
        assert_eq!(opening(&holidays, "2026-12-24T03:30:00Z").unwrap(), "2026-12-28T03:00");
        assert_eq!(opening(&json!({"blackout": "Mon-Sun"}), "2026-12-24T00:00:00Z"), None);
        assert_eq!(opening(&json!({"window": "2020-01-01"}), "2026-12-24T00:00:00Z"), None);
    }

    #[test]
    fn periods_are_read_as_people_type_them() {
        let shape = |text: &str| text.parse::<Period>().map(|period| period.shape);
        for text in [" friday - monday  9:00 - 17:00", "Fri,Sat, Sun,MON 09:00-17:00"] {
            assert_eq!(shape(text), shape("Fri-Mon 09:00-17:00"), "{text}");
        }
        let offset = "2030-01-01T00:00+02:00..2030-01-02";
        for text in ["", "9-17", "10:00-10:00", "25:00-26:00", "Mo", "2030-01-02..2030-01-01", offset] {
            assert!(shape(text).is_err(), "{text}");
        }
    }
}
