//! One entry of a window's `aggregate`, and its running figures.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_jacket::{Expression, Scope};
use wvm_types::{
    is_default,
    text::{clip, hint},
};

use crate::stream::about_an_event;

const FUNCTIONS: [&str; 10] = ["count", "rate", "sum", "min", "max", "mean", "last", "increase", "p50", "p99"];
/// A percentile is the middle of a bucket whose ends are in this ratio, so it is within 1% of a true value.
const BUCKET_RATIO: f64 = 1.02;
/// The buckets on each side of a magnitude of 1. They reach from about 1e-17 to 1e17.
const BUCKETS: f64 = 2000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Function {
    Count,
    Rate,
    Sum,
    Min,
    Max,
    Mean,
    Last,
    /// Of a counter, which may start again from zero.
    Increase,
    Percentile(f64),
}

#[derive(Debug)]
pub(super) struct Aggregate {
    function: Function,
    of: Option<Expression>,
}

/// What an aggregate has made of some events.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Figures(u64, f64, #[serde(default, skip_serializing_if = "is_default")] BTreeMap<i16, u64>);

impl Aggregate {
    pub fn parse(text: &str) -> Result<Self, String> {
        let call = text.trim().strip_suffix(')').and_then(|call| call.split_once('('));
        let (name, of) =
            call.ok_or("write a function and what it is of, as in \"count()\" or \"mean(event.data.seconds)\"")?;
        let percent =
            name.trim().strip_prefix('p').and_then(|it| it.parse().ok()).filter(|it| (0.0..=100.0).contains(it));
        let function = match name.trim() {
            "count" => Function::Count,
            "rate" => Function::Rate,
            "sum" => Function::Sum,
            "min" => Function::Min,
            "max" => Function::Max,
            "mean" => Function::Mean,
            "last" => Function::Last,
            "increase" => Function::Increase,
            _ if let Some(percent) = percent => Function::Percentile(percent),
            other => return Err(format!("there is no aggregate `{}`: {}", clip(other, 80), hint(other, FUNCTIONS))),
        };
        match (of.trim(), function) {
            ("", Function::Count | Function::Rate) => Ok(Self { function, of: None }),
            ("", _) => Err(format!("say what it is of, as in \"{name}(event.data.seconds)\"")),
            (of, _) => Ok(Self { function, of: Some(Expression::parse(of, &about_an_event())?) }),
        }
    }

    pub fn is_of_a_counter(&self) -> bool {
        self.function == Function::Increase
    }

    /// The number that an event adds, if any.
    pub fn read(&self, scope: &Scope<'_>) -> Result<Option<f64>, String> {
        let Some(of) = &self.of else { return Ok(Some(1.0)) };
        let (value, counts) = (of.value(scope)?, matches!(self.function, Function::Count | Function::Rate));
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|it: &f64| it.is_finite());
        match (&*value, number) {
            (Value::Null, _) => Ok(None),
            (Value::Bool(truth), _) if counts => Ok(truth.then_some(1.0)),
            _ if counts => Err(format!("`{of}` is not true or false. For numbers there are `sum` and `increase`")),
            (_, None) => Err(format!("`{of}` gave {}, which is not a number", clip(&value.to_string(), 80))),
            (_, number) => Ok(number),
        }
    }

    /// `previous` is the number that the key's last event gave, which only a counter keeps.
    pub fn add(&self, figures: &mut Figures, number: f64, previous: &mut Option<f64>) {
        let number = match self.function {
            Function::Increase => match previous.replace(number) {
                Some(previous) if previous <= number => number - previous,
                Some(_) => number,
                None => return,
            },
            Function::Percentile(_) => {
                let bucket = (number.abs().log(BUCKET_RATIO).ceil() + BUCKETS).clamp(0.0, 2.0 * BUCKETS);
                *figures.2.entry(bucket.copysign(number) as i16).or_default() += 1;
                0.0
            }
            _ => number,
        };
        self.fold(figures, (1, number));
    }

    fn fold(&self, Figures(count, total, _): &mut Figures, (more, number): (u64, f64)) {
        *total = match self.function {
            _ if more == 0 => return,
            Function::Min if *count > 0 => total.min(number),
            Function::Max if *count > 0 => total.max(number),
            Function::Last => number,
            _ => (*total + number).clamp(f64::MIN, f64::MAX),
        };
        *count += more;
    }

    /// Over these figures, the oldest first. It is always a float, so that one can be divided by another.
    pub fn result<'a>(&self, panes: impl Iterator<Item = &'a Figures>, seconds: f64) -> Option<f64> {
        let mut all = Figures::default();
        for Figures(count, total, buckets) in panes {
            self.fold(&mut all, (*count, *total));
            buckets.iter().for_each(|(bucket, count)| *all.2.entry(*bucket).or_default() += count);
        }
        let Figures(count, total, buckets) = all;
        match self.function {
            Function::Count | Function::Sum => Some(total),
            Function::Rate => Some(total / seconds),
            _ if count == 0 => None,
            Function::Mean => Some(total / count as f64),
            Function::Percentile(percent) => {
                let (rank, mut below) = ((percent * count as f64 / 100.0).ceil() as u64, 0);
                let (bucket, _) = buckets.into_iter().find(|(_, count)| (below += count, below >= rank).1)?;
                let top = BUCKET_RATIO.powf(f64::from(bucket.abs()) - BUCKETS);
                Some(f64::from(bucket.signum()) * 2.0 * top / (1.0 + BUCKET_RATIO))
            }
            _ => Some(total),
        }
    }
}
