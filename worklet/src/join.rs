//! A step's `join`: how many of its clones must succeed, and how long a wave is waited for.

use serde_json::Value;
use wvm_types::{Portion, Span, text::hint};

#[derive(Clone, Copy, Debug, Default)]
pub struct Join {
    need: Need,
    pub within: Option<Span>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Need {
    #[default]
    All,
    /// More than half.
    Quorum,
    Some(Portion),
}

impl Join {
    pub(crate) fn parse(join: &Value) -> Result<Self, String> {
        let need = match join {
            Value::Object(table) => {
                if let Some(key) = table.keys().find(|key| *key != "need" && *key != "within") {
                    return Err(format!("unknown key `{key}`: {}", hint(key, ["need", "within"])));
                }
                let need = table.get("need").filter(|need| !need.is_object()).map(Self::parse).transpose()?;
                let within =
                    serde::Deserialize::deserialize(&join["within"]).map_err(|why| format!("`within`: {why}"))?;
                return Ok(Self { within, ..need.unwrap_or_default() });
            }
            word if word == "all" => Need::All,
            word if word == "any" => Need::Some(Portion::Count(1)),
            word if word == "quorum" => Need::Quorum,
            count => Portion::try_from(count.clone()).ok().filter(|count| !count.is_zero()).map(Need::Some).ok_or(
                "a join needs \"all\", \"any\", \"quorum\", a number of hosts or a percentage such as \"75%\"",
            )?,
        };
        Ok(Self { need, within: None })
    }

    /// How many of `total` visits are enough, unless all are waited for.
    pub(crate) fn enough(self, total: usize) -> Option<usize> {
        match self.need {
            Need::All => None,
            Need::Quorum => Some(total / 2 + 1),
            Need::Some(Portion::Count(count)) => Some(count as usize),
            Need::Some(Portion::Percent(percent)) => Some((total * percent as usize).div_ceil(100)),
        }
    }

    pub(crate) fn needs_all(self) -> bool {
        self.need == Need::All
    }
}
