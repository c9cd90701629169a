//! Hosts with one graph each, and a journal that is a map.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};
use wvm_gauges::{Audience, Crossing, Gauge, Graph, Host, Launch, NodeStatus, Placed, RunState, Signal, Tap};
use wvm_types::{Digest, Event, Identity, Kind, Name, Problems, RunId, Span, Time};
use wvm_worklet::Cause;

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn time(second: u32) -> Time {
    Time::default() + Span::seconds(second)
}

/// The gauge has a probe `p`, and its rules dispatch unless they say what else to do.
pub fn compile(gauge: &str, parts: &str) -> Result<Gauge, String> {
    let mut spec: Value = toml::from_str(parts).unwrap();
    (spec["name"], spec["on"], spec["probe"]) = (json!(gauge), json!("*"), json!([{"id": "p", "call": "host.facts"}]));
    let rules = spec.get_mut("rule").and_then(Value::as_array_mut).into_iter().flatten();
    for (index, rule) in rules.enumerate() {
        rule["id"] = json!(format!("r{index}"));
        if rule.get("emit").is_none() {
            rule["dispatch"] = json!("w");
        }
    }
    let mut problems = Problems::default();
    let gauge = Gauge::compile(&serde_json::from_value(spec).map_err(|why| why.to_string())?, &mut problems);
    problems.finish(gauge).map_err(|problems| problems.to_string())
}

#[derive(Default)]
pub struct Outside {
    pub now: Time,
    pub in_flight: bool,
    pub launched: Vec<(u32, Cause)>,
    pub raised: Vec<Event>,
    pub shown: Vec<Value>,
    /// How many times an event has gone from one host to another.
    pub crossed: usize,
    /// Whose turn it is.
    host: String,
    rows: BTreeMap<(String, Name, String), BTreeMap<String, Vec<u8>>>,
    crossings: Vec<(Name, Crossing)>,
}

impl Host for Outside {
    fn now(&self) -> Time {
        self.now
    }

    fn recall(&self, gauge: &Name, part: &str) -> Vec<(String, Vec<u8>)> {
        self.rows.get(&(self.host.clone(), gauge.clone(), part.into())).cloned().into_iter().flatten().collect()
    }

    fn run_state(&self, _: RunId) -> RunState {
        if self.in_flight { RunState::InFlight } else { RunState::Ended }
    }

    fn is_silenced(&self, _: &Name, _: &Name, _: &str) -> bool {
        false
    }

    fn may_read(&self, _: &Identity, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn launch(&mut self, _: &Name, _: &Launch, cause: Cause) -> Result<RunId, String> {
        self.launched.push(((self.now.as_millis() / 1000) as u32, cause));
        Ok(Digest::of(&self.launched.len().to_le_bytes()).into())
    }

    fn raise(&mut self, _: &Name, event: Event) -> Result<(), String> {
        self.raised.push(event);
        Ok(())
    }

    fn send(&mut self, to: &Name, crossing: Crossing) {
        self.crossed += 1;
        self.crossings.push((to.clone(), serde_json::from_value(json!(crossing)).unwrap()));
    }

    fn show(&mut self, _: &str, event: &Value) {
        self.shown.push(event.clone());
    }
}

pub struct Rig {
    pub outside: Outside,
    pub gauges: Vec<Arc<Gauge>>,
    pub taps: Vec<Tap>,
    /// With another than `a`, that host is down.
    pub hub: &'static str,
    /// Whether each graph is read back from its rows after every input, as if its daemon had restarted.
    pub forgetful: bool,
    pub graphs: BTreeMap<Name, Graph>,
    /// How many of the events that were raised have been fed back.
    fed: usize,
}

pub fn operator() -> Arc<Identity> {
    let (roles, labels, not_before, not_after, key, certificate) = Default::default();
    Arc::new(Identity {
        kind: Kind::Operator,
        name: name("sam"),
        invitation: false,
        is_for_many: false,
        ephemeral: None,
        roles,
        labels,
        not_before,
        not_after,
        key,
        certificate,
    })
}

impl Rig {
    /// The hosts are `a`, which is the hub, `b` and `c`.
    pub fn of(gauges: &[&str]) -> Self {
        let gauges =
            gauges.iter().enumerate().map(|(index, parts)| Arc::new(compile(&format!("g{index}"), parts).unwrap()));
        let graphs = ["a", "b", "c"].map(|host| (name(host), Graph::new(name(host)))).into();
        let mut rig = Self {
            outside: Outside::default(),
            gauges: gauges.collect(),
            taps: Vec::new(),
            hub: "a",
            forgetful: false,
            graphs,
            fed: 0,
        };
        rig.rebuild();
        rig
    }

    pub fn forgetful(gauge: &str) -> Self {
        Self { forgetful: true, ..Self::of(&[gauge]) }
    }

    pub fn tap(&mut self, from: &str, when: Option<&str>) {
        let known = wvm_jacket::Vocabulary::default().with(&["event", "now"]);
        let when = when.map(|when| wvm_jacket::Expression::parse(when, &known).unwrap());
        self.taps.push(Tap {
            id: self.taps.len().to_string(),
            via: name("a"),
            reader: operator(),
            from: vec![from.parse().unwrap()],
            when,
        });
        self.rebuild();
    }

    pub fn rebuild(&mut self) {
        let place = |gauge: &Arc<Gauge>| Placed {
            gauge: gauge.clone(),
            signer: operator(),
            issued: Time::default(),
            runs_here: true,
            hub: gauge.hub.as_ref().map(|_| name(self.hub)),
            hosts: self.graphs.keys().cloned().collect(),
        };
        let placed: Vec<Placed> = self.gauges.iter().map(place).collect();
        for (host, graph) in self.graphs.iter_mut().filter(|(host, _)| self.hub == "a" || **host != name("a")) {
            self.outside.host = host.to_string();
            graph.rebuild(&placed, &self.taps, &mut self.outside);
        }
    }

    pub fn restart(&mut self) {
        self.graphs.values_mut().for_each(Graph::reset);
        self.rebuild();
    }

    pub fn settle(&mut self) {
        loop {
            if !self.outside.crossings.is_empty() {
                let (to, crossing) = self.outside.crossings.remove(0);
                self.graphs.get_mut(&to).unwrap().receive(crossing, &mut self.outside);
            } else if let Some(event) = self.outside.raised.get(self.fed).cloned() {
                self.fed += 1;
                self.graphs.get_mut(&event.host).unwrap().take(
                    Signal::arisen(event),
                    Audience::AllBut(&[]),
                    &mut self.outside,
                );
            } else {
                break;
            }
        }
        for (host, graph) in &mut self.graphs {
            for change in graph.changes() {
                let rows = self.outside.rows.entry((host.to_string(), change.gauge, change.part)).or_default();
                rows.remove(&change.row);
                rows.extend(change.json.map(|json| (change.row, json)));
            }
        }
        if self.forgetful {
            self.restart();
        }
    }

    pub fn until(&mut self, second: u32) -> &mut Self {
        while let Some(due) = self.graphs.values().filter_map(Graph::due).min().filter(|due| *due <= time(second)) {
            self.outside.now = due.max(self.outside.now);
            self.graphs.values_mut().for_each(|graph| graph.wake(&mut self.outside));
            let forgetful = std::mem::take(&mut self.forgetful);
            self.settle();
            self.forgetful = forgetful;
        }
        self.outside.now = time(second);
        self
    }

    /// An event of the second `happened` that comes now.
    pub fn give(&mut self, (host, kind): (&str, &str), happened: u32, data: Value) {
        let event =
            |data| Event::new(kind, "/test".into(), format!("{kind}@{happened}"), time(happened), name(host), data);
        let (graph, gauge) = (self.graphs.get_mut(&name(host)).unwrap(), &self.gauges[0]);
        match kind {
            "g0.p" => graph.sample(
                (&gauge.name, &name("p")),
                gauge.probes[0]
                    .signals(gauge.probes[0].events(data, event, &mut Vec::new()).unwrap(), &mut Vec::new())
                    .unwrap(),
                &mut self.outside,
            ),
            _ => graph.take(Signal::arisen(event(data)), Audience::AllBut(&[]), &mut self.outside),
        }
        self.settle();
    }

    pub fn event(&mut self, second: u32, kind: &str, data: Value) {
        self.until(second).give(("a", kind), second, data);
    }

    pub fn samples(&mut self, seconds: std::ops::Range<u32>, data: Value) {
        seconds.for_each(|second| self.event(second, "g0.p", data.clone()));
    }

    pub fn alert(&mut self, second: u32, fingerprint: &str, starts: u32, status: &str) {
        self.event(second, "wvm.alert", json!({"fingerprint": fingerprint, "startsAt": Time::from_millis(i64::from(starts) * 1000), "status": status}));
    }

    pub fn seconds(&self) -> Vec<u32> {
        self.outside.launched.iter().map(|(second, _)| *second).collect()
    }

    /// Each launch as `key@second`.
    pub fn launches(&self) -> Vec<String> {
        self.outside.launched.iter().map(|(second, cause)| format!("{}@{second}", cause.key)).collect()
    }

    /// One field of the data of each event of a type that rules have raised.
    pub fn raised(&self, kind: &str, field: &str) -> Vec<Value> {
        self.outside.raised.iter().filter(|it| it.kind == kind).map(|it| it.data[field].clone()).collect()
    }

    /// One field of the data of each event that subscribers were given.
    pub fn shown(&self, field: &str) -> Value {
        self.outside.shown.iter().map(|event| event["data"][field].clone()).collect()
    }

    pub fn nodes(&mut self, host: &str) -> Vec<NodeStatus> {
        self.graphs.get_mut(&name(host)).unwrap().status(self.outside.now)
    }

    /// The first on `a` whose label starts so.
    pub fn node(&mut self, label: &str) -> NodeStatus {
        self.nodes("a").into_iter().find(|node| node.operator.starts_with(label)).unwrap()
    }
}
