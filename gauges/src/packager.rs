//! The ways in which a line of text becomes fields: for streams, probes and listeners alike.

use std::fmt;

use regex::{Regex, RegexBuilder};
use serde_json::{Value, json};
use syslog_loose::{Protocol, Variant};
use wvm_types::{Event, Object, limits, text::clip};

#[derive(Clone, Debug)]
pub enum Packager {
    Json,
    Logfmt,
    Syslog,
    Regex(Regex),
    /// The line is a whole document, for a schema to read.
    Xml,
}

impl Packager {
    /// The value of `parse`.
    pub fn new(parse: &Value) -> Result<Self, String> {
        let pattern = parse["regex"].as_str().filter(|_| parse.as_object().is_some_and(|table| table.len() == 1));
        match (parse.as_str(), pattern) {
            (Some("json"), _) => Ok(Self::Json),
            (Some("logfmt"), _) => Ok(Self::Logfmt),
            (Some("syslog"), _) => Ok(Self::Syslog),
            (Some("xml"), _) => Ok(Self::Xml),
            (_, Some(pattern)) => {
                let regex = RegexBuilder::new(pattern).size_limit(limits::MIB).build().map_err(|why| why.to_string())?;
                let has_names = regex.capture_names().flatten().next().is_some();
                has_names.then_some(Self::Regex(regex)).ok_or("name each field that it is to give: (?<status>\\d+)".into())
            }
            _ => Err("write \"json\", \"logfmt\", \"syslog\", \"xml\", or { regex = '...' } with a named group for each field".into()),
        }
    }

    /// Nothing if it is a regex that does not match.
    pub fn fields(&self, line: &str) -> Result<Option<Object>, String> {
        let line = line.trim_start_matches('\u{feff}');
        let refuse = |what: &str, why: &dyn fmt::Display| format!("{:?} is not {what}: {why}", clip(line, 120));
        match self {
            Self::Json => serde_json::from_str(line).map(Some).map_err(|why| refuse("a JSON object", &why)),
            Self::Logfmt => logfmt(line).map(Some).map_err(|why| refuse("logfmt", &why)),
            Self::Syslog => {
                syslog(line).map(Some).ok_or_else(|| refuse("syslog", &"it has no `<priority>` and no time"))
            }
            Self::Regex(regex) => Ok(regex.captures(line).map(|found| {
                let field = |name: &str| (name.to_owned(), json!(found.name(name).map(|it| it.as_str())));
                regex.capture_names().flatten().map(field).collect()
            })),
            Self::Xml => Err("XML is for a schema to read".into()),
        }
    }

    /// Makes a line the whole of an event's payload. False if it is a regex that does not match.
    pub fn package(&self, line: &str, event: &mut Event) -> Result<bool, String> {
        if let Self::Xml = self {
            event.attributes.insert("datacontenttype".into(), "application/xml".into());
            event.data = line.into();
            return Ok(true);
        }
        Ok(self.fields(line)?.map(|fields| event.data = fields.into()).is_some())
    }
}

impl fmt::Display for Packager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Json => f.write_str("json"),
            Self::Logfmt => f.write_str("logfmt"),
            Self::Syslog => f.write_str("syslog"),
            Self::Regex(regex) => write!(f, "regex {regex}"),
            Self::Xml => f.write_str("xml"),
        }
    }
}

/// `key=value key="a value" flag`. Every value is a text, and a key without one is true.
fn logfmt(line: &str) -> Result<Object, &'static str> {
    let (mut fields, mut rest) = (Object::new(), line.trim());
    while !rest.is_empty() {
        let (key, after) = rest.split_at(rest.find(|c: char| c == '=' || c.is_whitespace()).unwrap_or(rest.len()));
        if key.is_empty() || key.contains('"') {
            return Err("a key is empty, or has a quote");
        }
        let (value, after) = match after.strip_prefix('=') {
            None => (true.into(), after),
            Some(after) if after.starts_with('"') => {
                let mut is_escaped = false;
                let closes = |c: char| (!is_escaped && c == '"', is_escaped = !is_escaped && c == '\\').0;
                let (quoted, after) = after.split_at(after[1..].find(closes).ok_or("a quote is never closed")? + 2);
                // Go also writes escapes that JSON lacks, and those are kept as they stand.
                (serde_json::from_str(quoted).unwrap_or_else(|_| quoted[1..quoted.len() - 1].into()), after)
            }
            Some(after) => {
                let (word, after) = after.split_at(after.find(char::is_whitespace).unwrap_or(after.len()));
                (word.into(), after)
            }
        };
        fields.insert(key.into(), value);
        rest = after.trim_start();
    }
    if fields.values().any(Value::is_string) { Ok(fields) } else { Err("it has no `key=value`") }
}

/// RFC 5424 or 3164. The latter's time has no year and no zone, so it is left out.
fn syslog(line: &str) -> Option<Object> {
    const A_LEAP_YEAR: i32 = 2000;
    let parsed =
        syslog_loose::parse_message_with_year_exact_tz(line, |_| A_LEAP_YEAR, Some(chrono::Utc), Variant::Either);
    // A relay takes whatever follows a priority as the message, and so does this.
    let Ok(mut it) = parsed else {
        let (priority, message) = line.strip_prefix('<')?.split_once('>')?;
        let mut fields = syslog(&format!("<{}>1 - - - - - -", priority.parse::<u8>().ok()?))?;
        fields.insert("message".into(), message.trim().into());
        return Some(fields);
    };
    let after = |field: &str| line.get(field.as_ptr().addr().checked_sub(line.as_ptr().addr())? + field.len()..);
    // A local sender leaves its host out, and the library then takes `app:` for a host.
    if it.protocol == Protocol::RFC3164 && it.appname.is_none() {
        it.appname = it.hostname.take_if(|word| after(word).is_some_and(|rest| rest.starts_with(':')));
    }
    let structured = it.structured_data.iter().map(|element| {
        (element.id.to_owned(), element.params().map(|(name, value)| (name.to_string(), value)).collect::<Value>())
    });
    let time =
        it.timestamp.filter(|time| it.protocol != Protocol::RFC3164 || chrono::Datelike::year(time) != A_LEAP_YEAR);
    // In the older form the library takes a `-` or a `[...]` at the start of a message for structured data.
    let after_tag = it.appname.filter(|_| it.protocol == Protocol::RFC3164).and_then(|app| {
        let (pid, message) = after(app)?.split_once(':')?;
        (!pid.contains(' ')).then(|| message.trim())
    });
    let fields = [
        ("facility", json!(it.facility.map(|it| it.as_str()))),
        ("severity", json!(it.severity.map(|it| it.as_str()))),
        ("timestamp", json!(time.map(|time| time.to_rfc3339()))),
        ("hostname", json!(it.hostname)),
        ("app", json!(it.appname)),
        ("pid", json!(it.procid.as_ref().map(ToString::to_string))),
        ("msgid", json!(it.msgid)),
        ("structured", structured.filter(|_| after_tag.is_none()).collect()),
        ("message", after_tag.unwrap_or(it.msg).trim_start_matches('\u{feff}').into()),
    ];
    Some(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(packager: &Packager, line: &str) -> Value {
        packager.fields(line).unwrap().unwrap().into()
    }

    #[test]
    fn logfmt_has_quotes_escapes_flags_and_empty_values() {
        let line = r#" at=info msg="said \"hi\" \\" url=/a?b=c empty= slow go="\x00" "#;
        let expected =
            json!({"at": "info", "msg": "said \"hi\" \\", "url": "/a?b=c", "empty": "", "slow": true, "go": r"\x00"});
        assert_eq!(fields(&Packager::Logfmt, line), expected);
        for wrong in ["only words", "a=\"open", "=x", ""] {
            assert!(Packager::Logfmt.fields(wrong).unwrap_err().contains("is not logfmt"));
        }
    }

    #[test]
    fn syslog_is_read_in_both_forms_and_from_a_file() {
        let new = "<165>1 2030-10-11T22:14:15.003+02:00 db-1 api 7 ID47 [job@1 id=\"a\\\"b\"] \u{feff}it broke";
        assert_eq!(
            fields(&Packager::Syslog, new),
            json!({
                "facility": "local4", "severity": "notice", "timestamp": "2030-10-11T22:14:15.003+02:00", "hostname": "db-1",
                "app": "api", "pid": "7", "msgid": "ID47", "structured": {"job@1": {"id": "a\"b"}}, "message": "it broke",
            })
        );
        let some = |line| {
            Value::from_iter(
                ["severity", "app", "timestamp", "message"].map(|key| fields(&Packager::Syslog, line)[key].take()),
            )
        };
        assert_eq!(some("<34>Feb 29 22:14:15 db-1 su[3]: it broke"), json!(["crit", "su", null, "it broke"]));
        assert_eq!(some("Oct  1 22:14:15 db-1 su: [x] - y"), json!([null, "su", null, "[x] - y"]));
        for tag in ["myapp", "myapp[7]"] {
            let line = fields(&Packager::Syslog, &format!("<11>Dec 29 04:00:00 {tag}: [x] text: more"));
            assert_eq!(
                json!([line["hostname"], line["app"], line["message"]]),
                json!([null, "myapp", "[x] text: more"])
            );
        }
        assert_eq!(some("<11>it broke"), json!(["err", null, null, "it broke"]));
        assert!(Packager::Syslog.fields("it broke").is_err());
    }
}
