use std::{
    fmt,
    ops::{Add, Sub},
    str::FromStr,
    time::Duration,
};

use jiff::{SpanRelativeTo, Timestamp};

use crate::{limits, text::clip};

/// A moment, to the millisecond. Written as RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(i64);

impl Time {
    pub const fn from_millis(since_epoch: i64) -> Self {
        Self(since_epoch)
    }

    pub const fn as_millis(self) -> i64 {
        self.0
    }

    /// As logs have it: ISO 8601 with an offset, the common log format, or seconds or milliseconds since 1970.
    pub fn of_log(text: &str) -> Result<Self, String> {
        /// In seconds it is three thousand years off, and in milliseconds 1973.
        const MILLISECONDS_FROM: f64 = 1e11;
        if let Some(number) = text.parse::<f64>().ok().filter(|it| it.is_finite()) {
            return Ok(Self(if number < MILLISECONDS_FROM { number * 1000.0 } else { number }.round() as i64));
        }
        let time = text.parse().or_else(|_| Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text));
        time.map(|time| Self(time.as_millisecond())).map_err(|_| {
            let forms = "\"2030-01-31T08:00:00Z\", \"31/Jan/2030:08:00:00 +0000\" or seconds since 1970";
            format!(
                "{:?} is not a time such as {forms}. If it only lacks its offset, add that: `... + 'Z'`",
                clip(text, 80)
            )
        })
    }

    /// The time from `earlier` until this moment, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Span {
        Span(self.0.saturating_sub(earlier.0).max(0))
    }
}

impl Add<Span> for Time {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add(span.0))
    }
}

impl Sub<Span> for Time {
    type Output = Self;

    fn sub(self, span: Span) -> Self {
        Self(self.0.saturating_sub(span.0))
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time: Timestamp =
            text.parse().map_err(|_| format!("{:?} is not a time such as \"2030-01-31T08:00:00Z\"", clip(text, 80)))?;
        Ok(Self(time.as_millisecond()))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", Timestamp::from_millisecond(self.0).unwrap_or(Timestamp::MAX))
    }
}

crate::serde_as_text!(Time, "an RFC 3339 time");

/// How far a wall clock has been set, in milliseconds. It is negative if the clock was set back.
///
/// A time that was reckoned from a length, such as "in 5 minutes", is moved by each step. A date is not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockStep(i64);

impl ClockStep {
    pub const NONE: Self = Self(0);

    pub const fn from_millis(millis: i64) -> Self {
        Self(millis)
    }

    pub const fn as_millis(self) -> i64 {
        self.0
    }

    /// Moves each of these times with the clock.
    pub fn shift<'a>(self, times: impl IntoIterator<Item = &'a mut Time>) {
        for time in times {
            *time = *time + self;
        }
    }
}

impl Sub for ClockStep {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self(self.0.saturating_sub(earlier.0))
    }
}

impl Add<ClockStep> for Time {
    type Output = Self;

    fn add(self, step: ClockStep) -> Self {
        Self(self.0.saturating_add(step.0))
    }
}

impl Sub<ClockStep> for Time {
    type Output = Self;

    fn sub(self, step: ClockStep) -> Self {
        Self(self.0.saturating_sub(step.0))
    }
}

/// A length of time, to the millisecond: `30s`, `5 min`, `1h30m`, `2 days`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(i64);

impl Span {
    pub const ZERO: Self = Self(0);

    pub const fn millis(count: u32) -> Self {
        Self(count as i64)
    }

    pub const fn seconds(count: u32) -> Self {
        Self(count as i64 * 1000)
    }

    pub const fn minutes(count: u32) -> Self {
        Self(count as i64 * 60_000)
    }

    pub const fn days(count: u32) -> Self {
        Self(count as i64 * 86_400_000)
    }

    /// A duration, to the millisecond below.
    pub fn of(duration: Duration) -> Self {
        Self(duration.as_millis().try_into().unwrap_or(i64::MAX))
    }

    pub const fn as_millis(self) -> i64 {
        self.0
    }

    pub const fn duration(self) -> Duration {
        Duration::from_millis(self.0.unsigned_abs())
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let shown = clip(text, 80);
        let length = (text.trim().to_lowercase().parse::<jiff::Span>())
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .map_err(|_| {
                format!("{shown:?} is not a duration: write a number and a unit, as in \"30s\", \"5m\" or \"2d\"")
            })?;
        match i64::try_from(length.as_millis()) {
            Ok(millis) if (0..=limits::LONGEST_SPAN.0).contains(&millis) => Ok(Self(millis)),
            _ => Err(format!("{shown:?} is out of range: a duration is from 0s to {}", limits::LONGEST_SPAN)),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        let mut rest = self.0;
        for (unit, millis) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)] {
            if rest >= millis {
                text += &format!("{}{unit}", rest / millis);
                rest %= millis;
            }
        }
        f.pad(if text.is_empty() { "0s" } else { &text })
    }
}

crate::serde_as_text!(Span, "a duration with its unit, such as \"30s\" or \"5m\"");

/// At most `count` in any stretch of `per`: `3/1h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u32,
    pub per: Span,
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (count, per) = text.split_once('/')?;
            // People write `3/h` for `3/1h`.
            let one = if per.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
            let per = format!("{one}{}", per.trim()).parse().ok()?;
            let count = count.trim().parse().ok()?;
            ((1..=limits::RATE_COUNT).contains(&count) && per > Span::ZERO).then_some(Self { count, per })
        };
        parse().ok_or_else(|| {
            let (shown, most) = (clip(text, 80), limits::RATE_COUNT);
            format!("{shown:?} is not a rate: write a count from 1 to {most} and a duration, as in \"3/1h\"")
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.count, self.per)
    }
}

crate::serde_as_text!(Rate, "a rate such as \"3/1h\"");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for text in ["5m", "5 min", " 5 Minutes ", "300s", "4m 60s", "PT5M"] {
            assert_eq!(text.parse(), Ok(Span::minutes(5)), "{text}");
        }
        assert_eq!("1.5s".parse(), Ok(Span::millis(1500)));
        assert_eq!("1 week".parse(), Ok(Span::days(7)));
        for text in ["5", "", "-5m", "1 month", "soon", "99999d"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_printed_duration_reads_back() {
        for span in [Span::ZERO, Span::millis(90_061_001), Span::days(400)] {
            assert_eq!(span.to_string().parse(), Ok(span));
        }
    }

    #[test]
    fn rates_take_a_bare_unit() {
        let hourly = Rate { count: 3, per: Span::minutes(60) };
        for text in ["3/1h", "3 / 1 hour", "3/h"] {
            assert_eq!(text.parse(), Ok(hourly));
        }
        for text in ["3", "0/1h", "3/0s", "3/"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_year_one_is_a_time() {
        assert!("0001-01-01T00:00:00Z".parse::<Time>().unwrap() < Time::default());
    }
}
