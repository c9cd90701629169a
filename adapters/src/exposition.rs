//! Reads Prometheus's text format and OpenMetrics.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use wvm_types::{limits, text::clip};

type Labels = BTreeMap<String, String>;

/// One object for each set of labels, with `labels` and the value of each of these metrics that has that set.
///
/// JSON has no NaN, which is `null`, and no infinity, which is the largest number.
pub fn series(text: &str, metrics: &[String]) -> Result<Vec<Value>, String> {
    let mut found = BTreeMap::<Labels, Value>::new();
    for (index, line) in text.trim_start_matches('\u{feff}').lines().map(str::trim).enumerate() {
        let bare = line.split(['{', ' ', '\t']).next().unwrap_or_default();
        if line.is_empty() || !bare.is_empty() && metrics.iter().all(|metric| metric != bare) {
            continue;
        }
        let (name, labels, value) =
            sample(line).ok_or_else(|| format!("line {} is not a sample: {}", index + 1, clip(line, 120)))?;
        if metrics.contains(&name) {
            found.entry(labels).or_insert_with_key(|labels| json!({"labels": labels}))[&name] =
                json!(value.clamp(f64::MIN, f64::MAX));
        }
        if found.len() > limits::PROBE_EVENTS {
            return Err(format!("these metrics have over {} sets of labels", limits::PROBE_EVENTS));
        }
    }
    match metrics.iter().find(|metric| found.values().all(|series| series.get(metric).is_none())) {
        Some(absent) => Err(format!("it has no metric `{}`", clip(absent, 120))),
        None => Ok(found.into_values().collect()),
    }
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
                    quoted(value.trim_start()).map(|(value, after)| (labels.insert(label, value), after).1)?
                }
                None if name.is_empty() => (name = label, after).1,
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
            '\\' => text.push(chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?),
            other => text.push(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, metrics: &[&str]) -> Result<Value, String> {
        series(text, &metrics.iter().map(|it| it.to_string()).collect::<Vec<_>>()).map(Value::from)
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
                {"labels": {}, "a": null, "b": f64::MIN},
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
