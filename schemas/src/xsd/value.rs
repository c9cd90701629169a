//! The values of simple types: how each is written, compared, and given as JSON.

use std::{borrow::Cow, cmp::Ordering};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Primitive {
    Text,
    Boolean,
    Decimal,
    Integer,
    Float,
    /// A date, with or without a time. A pattern checks the rest of its form.
    Moment,
    Hex,
    Base64,
}

#[derive(Clone, Debug)]
pub(super) struct Atom<'a> {
    pub text: Cow<'a, str>,
    pub meaning: Meaning<'a>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Meaning<'a> {
    Text,
    Boolean(bool),
    Decimal { is_integer: bool },
    Float(f64),
    Moment,
    Octets(Vec<u8>),
    List(Vec<Atom<'a>>),
}

/// Whether it is below zero, and its digits before and after the point without the zeros that do not count.
fn digits(text: &str) -> Option<(bool, &str, &str)> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (whole, rest) = unsigned.split_at(unsigned.bytes().take_while(u8::is_ascii_digit).count());
    let fraction = if rest.is_empty() { rest } else { rest.strip_prefix('.')? };
    let is_sound = whole.len() + fraction.len() > 0 && fraction.bytes().all(|c| c.is_ascii_digit());
    let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    is_sound.then_some((text.starts_with('-') && whole.len() + fraction.len() > 0, whole, fraction))
}

/// Days since 1970 and what follows the date, if the calendar has that day.
fn date(text: &str) -> Option<(i64, &str)> {
    let year_end = text.get(1..)?.find('-')? + 1;
    let number = |from: usize| text.get(year_end + from..year_end + from + 2)?.parse::<i8>().ok();
    let year = text[..year_end].parse::<i64>().ok().filter(|year| *year != 0 && year.abs() < 1 << 32)?;
    // The calendar repeats every 400 years, and the library's ends at 9999.
    let day = jiff::civil::Date::new(year.rem_euclid(400) as i16, number(1)?, number(4)?).ok()?;
    let days = day.duration_since(jiff::civil::date(1970, 1, 1)).as_hours() / 24;
    Some((days + year.div_euclid(400) * 146_097, text.get(year_end + 6..)?))
}

/// One without an offset counts as in UTC.
fn seconds(text: &str) -> Option<f64> {
    let (days, rest) = date(text)?;
    let (time, offset) = rest.split_at(rest.find(['+', '-', 'Z']).unwrap_or(rest.len()));
    let clock = |text: &str| -> f64 {
        text.get(1..)
            .unwrap_or_default()
            .split(':')
            .zip([3600.0, 60.0, 1.0])
            .map(|(it, unit)| it.parse().unwrap_or(0.0) * unit)
            .sum()
    };
    Some(days as f64 * 86_400.0 + clock(time) + if offset.starts_with('-') { clock(offset) } else { -clock(offset) })
}

impl Primitive {
    pub fn read(self, text: &str) -> Option<Meaning<'static>> {
        Some(match (self, text) {
            (Self::Text, _) => Meaning::Text,
            (Self::Boolean, "true" | "1" | "false" | "0") => Meaning::Boolean(matches!(text, "true" | "1")),
            (Self::Boolean, _) => return None,
            (Self::Decimal, _) => digits(text).map(|_| Meaning::Decimal { is_integer: false })?,
            (Self::Integer, _) => digits(text)
                .filter(|_| text.bytes().all(|c| c != b'.'))
                .map(|_| Meaning::Decimal { is_integer: true })?,
            (Self::Float, "INF" | "-INF" | "NaN") => Meaning::Float(text.parse().ok()?),
            (Self::Float, _) => Meaning::Float(digits(text.split(['e', 'E']).next()?).and(text.parse().ok())?),
            (Self::Moment, _) => date(text).map(|_| Meaning::Moment)?,
            (Self::Hex, _) => Meaning::Octets(hex::decode(text).ok()?),
            (Self::Base64, _) => Meaning::Octets(BASE64_STANDARD.decode(text.replace(' ', "")).ok()?),
        })
    }
}

impl Atom<'_> {
    pub fn into_owned(self) -> Atom<'static> {
        let meaning = match self.meaning {
            Meaning::List(items) => Meaning::List(items.into_iter().map(Atom::into_owned).collect()),
            Meaning::Text => Meaning::Text,
            Meaning::Boolean(truth) => Meaning::Boolean(truth),
            Meaning::Decimal { is_integer } => Meaning::Decimal { is_integer },
            Meaning::Float(number) => Meaning::Float(number),
            Meaning::Moment => Meaning::Moment,
            Meaning::Octets(bytes) => Meaning::Octets(bytes),
        };
        Atom { text: self.text.into_owned().into(), meaning }
    }

    pub fn length(&self) -> usize {
        match &self.meaning {
            Meaning::List(items) => items.len(),
            Meaning::Octets(bytes) => bytes.len(),
            _ => self.text.chars().count(),
        }
    }

    /// How many it has in all, and after the point.
    pub fn digits(&self) -> (usize, usize) {
        digits(&self.text).map_or((0, 0), |(_, whole, fraction)| (whole.len() + fraction.len(), fraction.len()))
    }

    pub fn order(&self, other: &Atom<'_>) -> Option<Ordering> {
        match (&self.meaning, &other.meaning) {
            (Meaning::Float(a), Meaning::Float(b)) => a.partial_cmp(b),
            (Meaning::Moment, Meaning::Moment) => seconds(&self.text)?.partial_cmp(&seconds(&other.text)?),
            (Meaning::Decimal { .. }, Meaning::Decimal { .. }) => {
                let ((a_below, a, a_rest), (b_below, b, b_rest)) = (digits(&self.text)?, digits(&other.text)?);
                let size = (a.len(), a, a_rest).cmp(&(b.len(), b, b_rest));
                Some(b_below.cmp(&a_below).then(if a_below { size.reverse() } else { size }))
            }
            _ => None,
        }
    }

    /// A number that JSON cannot hold stays a text.
    pub fn into_json(self) -> Value {
        let number = match self.meaning {
            Meaning::List(items) => return items.into_iter().map(Atom::into_json).collect(),
            Meaning::Boolean(truth) => return truth.into(),
            Meaning::Decimal { is_integer: true } => self.text.parse().ok().and_then(serde_json::Number::from_i128),
            Meaning::Decimal { .. } if self.digits().0 <= f64::DIGITS as usize => {
                self.text.parse().ok().and_then(serde_json::Number::from_f64)
            }
            Meaning::Float(number) => serde_json::Number::from_f64(number),
            _ => None,
        };
        number.map_or_else(|| self.text.into(), Value::Number)
    }
}

impl PartialEq for Atom<'_> {
    fn eq(&self, other: &Self) -> bool {
        match (self.order(other), &self.meaning) {
            (Some(order), _) => order.is_eq(),
            (None, Meaning::Text | Meaning::Float(_)) => self.text == other.text,
            (None, _) => self.meaning == other.meaning,
        }
    }
}
