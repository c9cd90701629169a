//! Each decoder as a function of any bytes. It may refuse them, and must not panic, hang or contradict itself.

mod documents;
#[path = "../../../adapters/src/http/exposition.rs"]
mod exposition;

use std::{fmt::Display, str::FromStr};

use serde_json::{Value, json};
use wvm_gauges::{Gauge, GaugeSpec, Packager, ingest};
use wvm_jacket::{Calendar, Expression, Period, Scope, Template, Vocabulary, Zone};
use wvm_types::{
    Capability, CapabilityPattern, Name, Path, Problems, Query, Rate, Selector, Source, Span, Time, to_json,
};
use wvm_worklet::{
    Manifest, Plan,
    custody::Phase,
    wire::{Parcel, Snapshot},
};

pub type Decoder = fn(&[u8]);

pub const DECODERS: [(&str, Decoder); 7] = [
    ("messages", messages),
    ("words", |bytes| words(&String::from_utf8_lossy(bytes))),
    ("expression", |bytes| expression(&String::from_utf8_lossy(bytes))),
    ("manifest", manifest),
    ("gauge", gauge),
    ("xsd", documents::xsd),
    ("xslt", documents::xslt),
];

const NOW: Time = Time::from_millis(1_900_000_000_000);

fn host() -> Name {
    "a".parse().expect("it is a name")
}

/// What comes over a connection: envelopes, residents, alerts and CloudEvents.
fn messages(bytes: &[u8]) {
    if let Ok(Parcel::Whole(envelope)) = Parcel::decode(bytes) {
        assert!(matches!(Parcel::decode(&envelope.encode()), Ok(Parcel::Whole(again)) if again == envelope));
    }
    if let Ok(snapshot) = Snapshot::decode(bytes) {
        assert_eq!(Snapshot::decode(&snapshot.encode()), Ok(snapshot));
    }
    drop(serde_json::from_slice::<Phase>(bytes));
    let (head, body) = bytes.split_at(bytes.windows(2).position(|it| it == b"\n\n").map_or(0, |end| end + 2));
    let head = String::from_utf8_lossy(head);
    let headers: Vec<_> = head.lines().filter_map(|line| line.split_once(": ")).collect();
    let read = [ingest::alerts(body, &host(), NOW), ingest::cloud_events(&headers, body, (&host(), "1"), NOW)];
    for event in read.into_iter().flatten().flatten() {
        assert_eq!(event.check(), Ok(()));
        serde_json::from_slice::<wvm_types::Event>(&to_json(&event)).expect("an event that was taken can be read back");
    }
}

/// Signed documents hold these as text, so what is written must read back the same.
fn round_trip<T: FromStr<Err: Display> + Display>(text: &str) {
    if let Ok(written) = text.parse::<T>().map(|it| it.to_string()) {
        let again = written.parse::<T>().map(|it| it.to_string()).map_err(|why| why.to_string());
        assert_eq!(again, Ok(written), "{}", std::any::type_name::<T>());
    }
}

/// The small values of files, and the lines of logs and metrics.
fn words(text: &str) {
    let values = [
        round_trip::<Capability>,
        round_trip::<CapabilityPattern>,
        round_trip::<Name>,
        round_trip::<Path>,
        round_trip::<Period>,
        round_trip::<Query>,
        round_trip::<Rate>,
        round_trip::<Selector>,
        round_trip::<Span>,
        round_trip::<Time>,
        round_trip::<Zone>,
        round_trip::<wvm_gauges::Source>,
    ];
    values.iter().for_each(|check| check(text));
    drop(Time::of_log(text).map(|time| time.to_string()));
    if let Ok(calendar) = serde_json::from_value::<Calendar>(json!({"window": text, "timezone": "Europe/Berlin"})) {
        assert!(calendar.opening(NOW).is_none_or(|opening| opening >= NOW));
    }
    [Packager::Logfmt, Packager::Syslog, Packager::Json].iter().for_each(|packager| drop(packager.fields(text)));
    let metrics = vec!["a".into(), "b".into()].into();
    drop(exposition::read(text, &exposition::Selector { metrics, ..Default::default() }));
}

fn expression(text: &str) {
    let data =
        json!({"n": 3, "big": u64::MAX, "low": i64::MIN, "x": 2.5, "s": "é1", "ok": true, "no": null, "l": [1, "a"]});
    let (known, event) = (Vocabulary::default().with(&["event", "now"]), json!({"type": "t", "data": data}));
    let scope = Scope::at(NOW).with("event", &event);
    drop(Template::parse(&text.into(), &known).map(|template| template.expand(&scope)));
    let evaluate = |text: &str| Expression::parse(text, &known).map(|it| (it.extract(&scope), it.evaluate(&scope)).1);
    // Within `dyn()` it is the library that evaluates it, which the quick path must agree with.
    if let (Ok(Ok(quick)), Ok(slow)) = (evaluate(text), evaluate(&format!("[dyn({text}\n)][0]"))) {
        let is_ordered = !text.contains(['{', '(']);
        assert!(slow.as_ref().is_ok_and(|slow| !is_ordered || is_same(slow, &quick)), "{quick} and {slow:?}");
    }
}

fn is_same(a: &Value, b: &Value) -> bool {
    a == b || a.is_number() && a.as_f64() == b.as_f64()
}

fn source(bytes: &[u8]) -> Source {
    Source { name: "file.toml".into(), text: String::from_utf8_lossy(bytes).into() }
}

fn manifest(bytes: &[u8]) {
    if let Ok(plan) = source(bytes).load(|manifest: Manifest| Plan::new(manifest)) {
        let signed = serde_json::from_str(plan.manifest.get()).expect("a host can read what the operator signs");
        assert_eq!(Plan::new(signed).map(|again| again.manifest.to_string()).ok(), Some(plan.manifest.to_string()));
        drop(plan.bind(&Default::default()));
        for jacket in plan.steps.iter().map(|step| &step.jacket) {
            let first = jacket.schedule.first(NOW, &Scope::at(NOW)).unwrap_or(NOW);
            let _ = (jacket.schedule.following(first, (NOW, NOW), 0), jacket.schedule.skip(first, NOW));
            let _ = (jacket.schedule.start(first, b""), jacket.calendar.opening(NOW));
        }
    }
}

fn gauge(bytes: &[u8]) {
    let compile = |spec: GaugeSpec| {
        let mut problems = Problems::default();
        Gauge::compile(&spec, &mut problems).parts();
        problems.finish(to_json(&spec))
    };
    if let Ok(signed) = source(bytes).load(compile) {
        let spec = serde_json::from_slice(&signed).expect("a host can read what the operator signs");
        assert_eq!(compile(spec).map_err(|why| why.to_string()), Ok(signed));
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    #[test]
    fn each_decoder_takes_its_cases_and_all_that_fuzzing_has_found() {
        for (name, decode) in super::DECODERS {
            let cases = Vec::from_iter(fs::read_dir(Path::new("cases").join(name)).unwrap().flatten());
            assert!(!cases.is_empty(), "{name} has no cases");
            for case in cases {
                println!("{}", case.path().display());
                decode(&fs::read(case.path()).unwrap());
            }
        }
    }
}
