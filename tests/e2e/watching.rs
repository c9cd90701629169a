//! What the tests of gauges ask of a fleet.

use std::{
    fs::{self, File},
    io::Write as _,
};

use serde_json::Value;

use crate::harness::*;

impl TestFleet {
    /// Applies a gauge with this text. Its rules can dispatch `note`, which appends its `text` to `data/log` on host `a`.
    #[track_caller]
    pub fn apply(&self, gauge: &str) {
        let step = "[[step]]\nid = \"note\"\non = \"a\"\ncall = \"files.append:data/log\"\nwith = { text = \"${ params.text } \" }";
        self.write(
            "note/worklet.toml",
            &format!("name = \"note\"\nparams = {{ text = {{ type = \"string\" }} }}\n{step}"),
        );
        self.write("gauge.toml", gauge);
        self.wvm(&["apply", "gauge.toml"]).code(0);
    }

    /// Applies the gauge of an example, with shorter times in the place of its own.
    #[track_caller]
    pub fn apply_example(&self, name: &str, times: &[(&str, &str)]) {
        let dir = in_repository("agents/examples").join(name);
        let gauge = fs::read_to_string(dir.join("gauge.toml")).unwrap().replace("\".\"", &format!("{dir:?}"));
        self.apply(
            &times.iter().fold(gauge, |gauge, (its, ours)| gauge.replace(&format!("{its:?}"), &format!("{ours:?}"))),
        );
    }

    /// How the first gauge stands on a host.
    pub fn gauge_on(&self, host: &str) -> Option<Value> {
        let listed = self.wvm(&["gauges", "--json"]).json();
        listed["gauges"][0]["hosts"].as_array()?.iter().find(|it| it["host"] == host).cloned()
    }

    pub fn hubs(&self) -> Vec<String> {
        let listed = self.wvm(&["gauges", "--json"]).json();
        let hubs = listed["gauges"][0]["hosts"].as_array().unwrap().iter().filter(|it| it["hub"] == true);
        hubs.map(|it| it["host"].as_str().unwrap().to_owned()).collect()
    }

    pub fn graph(&self, host: &str) -> Value {
        self.wvm(&["graph", "--json", "--host", host]).code(0).json()["hosts"][0].take()
    }

    /// The first node on a host whose label starts so.
    pub fn node(&self, host: &str, label: &str) -> Option<Value> {
        self.graph(host)["nodes"]
            .as_array()?
            .iter()
            .find(|it| it["operator"].as_str().unwrap().starts_with(label))
            .cloned()
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.wvm(&["events", "--json", "--limit=10000", "--type", kind]).code(0).json()["events"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// The data of the first key of a probe or a stream, as it stands.
    pub fn current(&self, source: &str) -> Value {
        self.wvm(&["events", "--json", "--once", "--from", source]).code(0).json()["events"][0]["data"].clone()
    }

    /// Waits for the probe `p` to take a sample that began after this call.
    pub fn await_samples(&self, host: &str) {
        let sampled = || self.gauge_on(host).map(|it| it["probes"]["p"]["sampled"].clone()).filter(Value::is_string);
        for _ in 0..2 {
            let last = sampled();
            wait_for("a sample", || sampled().is_some_and(|now| Some(now) != last));
        }
    }

    /// Takes a sample now, and gives the first host's `events` and `unknown`.
    pub fn sample(&self, probe: &str) -> Value {
        self.wvm(&["probes", "sample", probe, "--json"]).json()["hosts"][0].take()
    }

    pub fn append(&self, path: &str, text: &str) {
        File::options().append(true).create(true).open(self.path(path)).unwrap().write_all(text.as_bytes()).unwrap();
    }
}
