use std::{fmt, str::FromStr};

/// Tells one state of a host from every other under the same name. A restart keeps it. It is new when the host's journal
/// is made anew, is restored or has gone backwards, since the host has then forgotten what it had promised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Incarnation(pub u64);

impl FromStr for Incarnation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        u64::from_str_radix(text, 16).map(Self).map_err(|why| format!("this is no incarnation: {why}"))
    }
}

impl fmt::Display for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

crate::serde_as_text!(Incarnation, "16 hexadecimal digits");
