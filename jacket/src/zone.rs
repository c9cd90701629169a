//! A time zone by its name. The zones are built in, so that every host reads a schedule alike.

use std::{fmt, str::FromStr};

use jiff::{Timestamp, ZonedDateTime, civil::DateTime, tz::TimeZone};
use wvm_types::{Time, text::clip};

#[derive(Clone, Debug, PartialEq)]
pub struct Zone(TimeZone);

impl Zone {
    pub(crate) fn local(&self, time: Time) -> Option<ZonedDateTime> {
        Some(ZonedDateTime::new(Timestamp::from_millisecond(time.as_millis()).ok()?, self.0.clone()))
    }

    /// A reading that the clocks skip is taken as that much later, and one that they repeat as the first.
    pub(crate) fn time(&self, reading: DateTime) -> Option<Time> {
        Some(Time::from_millis(self.0.to_timestamp(reading).ok()?.as_millisecond()))
    }
}

impl Default for Zone {
    fn default() -> Self {
        Self(TimeZone::UTC)
    }
}

impl FromStr for Zone {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        TimeZone::get(name.trim()).map(Self).map_err(|_| {
            format!("there is no time zone {:?}: write a name such as \"Europe/Berlin\" or \"UTC\"", clip(name, 80))
        })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

wvm_types::serde_as_text!(Zone, "a time zone such as \"Europe/Berlin\"");
