//! Reads Prometheus's text format and OpenMetrics.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;
use wvm_types::{Pattern, Several, limits, text::clip};

type Labels = BTreeMap<String, String>;

/// The series that are wanted. A label that a series lacks counts as empty.
#[derive(Default)]
pub struct Selector {
    pub metrics: Several<String>,
    pub labels: BTreeMap<String, Several<String>>,
    pub label_patterns: BTreeMap<String, Pattern>,
}

impl Selector {
    fn admits(&self, labels: &Labels) -> bool {
        let value = |name: &String| labels.get(name).map_or("", String::as_str);
        self.labels.iter().all(|(name, values)| values.iter().any(|it| it == value(name)))
            && self.label_patterns.iter().all(|(name, pattern)| pattern.matches(value(name)))
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Scrape {
    /// One for each set of labels.
    series: Vec<Series>,
    /// How many values were NaN, and so were left out.
    pub nan_values: u64,
}

#[derive(Serialize, JsonSchema)]
struct Series {
    labels: Labels,
    /// The value of each metric that has these labels. JSON has no infinity, so that is the largest number.
    #[serde(flatten)]
    values: BTreeMap<String, f64>,
}

pub fn read(text: &str, selector: &Selector) -> Result<Scrape, String> {
    let metrics = &selector.metrics;
    let mut found = BTreeMap::<Labels, BTreeMap<String, f64>>::new();
    // Each metric that is there, and whether any of its series has the labels.
    let mut present = BTreeMap::<String, bool>::new();
    let mut nan_values = 0;
    for (index, line) in text.trim_start_matches('\u{feff}').lines().map(str::trim).enumerate() {
        let bare = line.split(['{', ' ', '\t']).next().unwrap_or_default();
        if line.is_empty() || !bare.is_empty() && metrics.iter().all(|metric| metric != bare) {
            continue;
        }
        let (name, labels, value) =
            sample(line).ok_or_else(|| format!("line {} is not a sample: {}", index + 1, clip(line, 120)))?;
        if !metrics.contains(&name) {
            continue;
        }
        let is_admitted = selector.admits(&labels);
        *present.entry(name.clone()).or_default() |= is_admitted;
        if is_admitted && value.is_nan() {
            nan_values += 1;
        } else if is_admitted {
            found.entry(labels).or_default().insert(name, value.clamp(f64::MIN, f64::MAX));
        }
        if found.len() > limits::PROBE_EVENTS {
            let most = limits::PROBE_EVENTS;
            return Err(format!("these metrics have over {most} sets of labels: choose some with `labels`"));
        }
    }
    for metric in metrics.iter() {
        match present.get(metric) {
            None => return Err(format!("it has no metric `{}`", clip(metric, 120))),
            Some(false) => return Err(format!("no series of `{}` has those labels", clip(metric, 120))),
            Some(true) => {}
        }
    }
    Ok(Scrape { series: found.into_iter().map(|(labels, values)| Series { labels, values }).collect(), nan_values })
}

/// A timestamp or an exemplar may follow the value. A sample is of now, so neither is used.
fn sample(line: &str) -> Option<(String, Labels, f64)> {
    let (bare, mut rest) = line.split_at(line.find(['{', ' ', '\t'])?);
    let (mut name, mut labels) = (bare.to_owned(), Labels::new());
    if let Some(inside) = rest.trim_start().strip_prefix('{') {
        rest = inside.trim_start();
        while !rest.starts_with('}') {
            let (label, after) = match rest.find(['=', ' ', '\t']) {
                _ if rest.starts_with('"') => quoted(rest)?,
                end => (rest[..end?].to_owned(), &rest[end?..]),
            };
            rest = match after.trim_start().strip_prefix('=') {
                Some(value) => {
                    let (value, after) = quoted(value.trim_start())?;
                    labels.insert(label, value);
                    after
                }
                None if name.is_empty() => {
                    name = label;
                    after
                }
                None => return None,
            };
            rest = rest.trim_start().trim_start_matches(',').trim_start();
        }
        rest = &rest[1..];
    }
    // A label with no value is the same as none.
    labels.retain(|_, value| !value.is_empty());
    Some((name, labels, rest.split_whitespace().next()?.parse().ok()?))
}

/// The text between quotes, and what follows it.
fn quoted(source: &str) -> Option<(String, &str)> {
    let (mut text, mut chars) = (String::new(), source.strip_prefix('"')?.chars());
    loop {
        match chars.next()? {
            '"' => return Some((text, chars.as_str())),
            '\\' => match chars.next()? {
                'n' => text.push('\n'),
                escaped @ ('"' | '\\') => text.push(escaped),
                // The format has no other escapes, and Prometheus keeps them as they stand.
                other => text.extend(['\\', other]),
            },
            other => text.push(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(text: &str, metrics: &[&str]) -> Result<Value, String> {
        let metrics = Vec::from_iter(metrics.iter().map(|it| it.to_string())).into();
        super::read(text, &Selector { metrics, ..Selector::default() }).map(|scrape| json!(scrape.series))
    }

    #[test]
    fn nan_is_no_value_and_an_unknown_escape_keeps_its_backslash() {
        let text = "a{x=\"\\foo\"} 1\na{x=\"b\"} NaN\nb NaN\n";
        assert_eq!(read(text, &["a", "b"]), Ok(json!([{"labels": {"x": "\\foo"}, "a": 1.0}])));
    }

    #[test]
    fn what_exporters_really_write_is_read() {
        let text = "# HELP a A } \"thing\"\r\n\
            a{path=\"x},#\\\"\\\\\\n\",} 1 1700000000000\r\n\
            b { path = \"x},#\\\"\\\\\\n\" }\t2.5e3 1700000000.5 # {trace=\"1\"} 9\n\
            a_total 7\n\
            {\"a.b\", \"la bel\"=\"é\"} +Inf\n\
            a{path=\"\"} NaN\n\
            b -Inf\n# EOF\n";
        assert_eq!(
            read(text, &["a", "b", "a.b"]),
            Ok(json!([
                {"labels": {}, "b": f64::MIN},
                {"labels": {"la bel": "é"}, "a.b": f64::MAX},
                {"labels": {"path": "x},#\"\\\n"}, "a": 1.0, "b": 2500.0},
            ]))
        );
    }

    #[test]
    fn a_metric_that_is_absent_or_cut_short_is_an_error_and_never_zero() {
        assert!(read("<html>a 1</html>", &["a"]).unwrap_err().contains("no metric `a`"));
        for line in ["a{x=\"1", "a{x=\"1\"}", "a{x} 1", "a one", "a", "a{"] {
            assert!(read(line, &["a"]).unwrap_err().contains("line 1"), "{line}");
        }
    }
}
