//! A gauge's file: as written, and checked and compiled.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Identity, Name, Problems, Selector, Span, is_default, limits};
use wvm_worklet::Action;

use crate::{
    Launch, Probe, Rule, Source, Stream,
    operators::Design,
    probe::ProbeSpec,
    rule::RuleSpec,
    source::{Reach, Upstream},
    stream::StreamSpec,
};

const DEFAULT_LIFETIME: Span = Span::days(365);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GaugeSpec {
    #[serde(skip_serializing_if = "is_default")]
    version: Option<u32>,
    name: Name,
    #[serde(skip_serializing_if = "is_default")]
    description: Option<String>,
    on: Selector,
    #[serde(skip_serializing_if = "is_default")]
    hub: Option<Selector>,
    #[serde(skip_serializing_if = "is_default")]
    expires: Option<Span>,
    #[serde(default)]
    probe: Vec<ProbeSpec>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stream: Vec<StreamSpec>,
    #[serde(default)]
    rule: Vec<RuleSpec>,
}

#[derive(Debug)]
pub struct Gauge {
    pub name: Name,
    pub on: Selector,
    /// The hosts of which one runs the parts with `scope = "fleet"`, if there are any.
    pub hub: Option<Selector>,
    /// How long its templates may be launched.
    pub lifetime: Span,
    pub probes: Vec<Probe>,
    pub streams: Vec<Stream>,
    pub rules: Vec<Rule>,
}

impl Gauge {
    /// Compiles what it can and notes each mistake. The gauge is only sound if none was noted.
    pub fn compile(spec: &GaugeSpec, problems: &mut Problems) -> Self {
        problems.check_version(spec.version);
        let (name, lifetime) = (spec.name.clone(), spec.expires.unwrap_or(DEFAULT_LIFETIME));
        let (probes, streams, rules) = Default::default();
        let mut gauge = Self { name, on: spec.on.clone(), hub: None, lifetime, probes, streams, rules };
        if !(1..=limits::GAUGE_PARTS).contains(&(spec.probe.len() + spec.stream.len() + spec.rule.len())) {
            problems.add("name", format!("a gauge has from 1 to {} probes, streams and rules", limits::GAUGE_PARTS));
            return gauge;
        }
        if lifetime == Span::ZERO {
            problems.add("expires", "a gauge that expires at once could never dispatch");
        }
        if spec.name.as_str().starts_with("wvm.") || spec.name.as_str() == "wvm" {
            problems.add("name", "that name is for the daemon's own events: choose another");
        }
        check_ids(spec, problems);
        let mut upstream = Upstream { gauge: &spec.name, parts: Vec::new() };
        for (index, probe) in spec.probe.iter().enumerate() {
            gauge.probes.extend(probe.compile(&format!("probe/{index}"), problems));
            upstream.parts.push((probe.id.clone(), Reach::Host));
        }
        for (index, stream) in spec.stream.iter().enumerate() {
            let stream = stream.compile(&upstream, &format!("stream/{index}"), problems);
            upstream.parts.push((stream.id.clone(), stream.reach));
            gauge.streams.push(stream);
        }
        for (index, rule) in spec.rule.iter().enumerate() {
            gauge.rules.push(rule.compile((&upstream, &gauge.probes), format!("rule/{index}"), problems));
        }
        let mut reaches = gauge.streams.iter().map(|it| it.reach).chain(gauge.rules.iter().map(|it| it.reach));
        gauge.hub = reaches.any(|reach| reach == Reach::Fleet).then(|| spec.hub.clone().unwrap_or(spec.on.clone()));
        if spec.hub.is_some() && gauge.hub.is_none() {
            problems.add("hub", "`hub` is for streams and rules with scope = \"fleet\", and there is none");
        }
        gauge
    }

    /// Those of its probes and its custom operators.
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.probes.iter().map(|probe| &probe.action).chain(self.streams.iter().filter_map(Stream::action))
    }

    /// The worklets that its rules launch.
    pub fn launches(&self) -> impl Iterator<Item = (&Rule, &Launch)> {
        self.rules.iter().flat_map(|rule| rule.launches().map(move |launch| (rule, launch)))
    }

    /// The hosts that may launch a rule's worklets.
    pub fn launchers(&self, rule: &Rule) -> &Selector {
        self.hub.as_ref().filter(|_| rule.reach == Reach::Fleet).unwrap_or(&self.on)
    }

    /// Whether a host runs it, or could be its hub.
    pub fn may_run_on(&self, host: &Identity) -> bool {
        self.hub.iter().chain([&self.on]).any(|hosts| hosts.matches(host))
    }

    /// Those of its probes and its streams.
    pub fn source_ids(&self) -> impl Iterator<Item = &Name> {
        self.probes.iter().map(|it| &it.id).chain(self.streams.iter().map(|it| &it.id))
    }

    /// The probes and streams that each of its hosts has. Those on the hub have no name, so none can make a loop between hosts.
    pub fn named_parts(&self) -> impl Iterator<Item = &Name> {
        let streams = self.streams.iter().filter(|it| it.reach == Reach::Host).map(|it| &it.id);
        self.probes.iter().map(|it| &it.id).chain(streams)
    }

    pub fn reads_names(&self) -> bool {
        self.sources().any(|source| matches!(source, Source::Named(_)))
    }

    pub fn reads_lifecycle(&self) -> bool {
        self.sources().any(|source| *source == Source::Lifecycle)
    }

    /// Whether a lifecycle event of this type could make one of its rules fire or reach one of its streams.
    pub fn wants(&self, kind: &str) -> bool {
        self.streams.iter().any(|stream| stream.from.contains(&Source::Lifecycle))
            || self.rules.iter().any(|rule| rule.from.contains(&Source::Lifecycle) && rule.may_match(kind))
    }

    /// The rules on samples or alerts whose repair is not tried again if it fails.
    pub fn rules_that_repair_once(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(|rule| rule.repairs_once() && rule.from.iter().any(|source| self.repeats(source)))
    }

    /// Whether a source tells of the same trouble again and again.
    fn repeats(&self, source: &Source) -> bool {
        let Source::Part(None, id) = source else { return *source == Source::Alerts };
        let of_stream = |stream: &Stream| match &stream.operator {
            Some(recipe) => matches!(recipe.design, Design::Window(_) | Design::Hysteresis(_)),
            None => stream.from.iter().any(|source| self.repeats(source)),
        };
        self.probes.iter().any(|probe| probe.id == *id && probe.samples())
            || self.streams.iter().any(|stream| stream.id == *id && of_stream(stream))
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.streams.iter().flat_map(|stream| &stream.from).chain(self.rules.iter().flat_map(|rule| &rule.from))
    }

    /// The names under which its parts keep their state.
    pub fn parts(&self) -> Vec<String> {
        let patterns = self.rules.iter().filter_map(|rule| rule.pattern.as_ref());
        let operators = self.streams.iter().filter_map(|stream| stream.operator.as_ref()).chain(patterns);
        let own = self.probes.iter().map(|probe| probe.part.clone()).chain(self.rules.iter().map(Rule::part));
        own.chain(operators.map(|operator| operator.part.clone())).collect()
    }

    /// The one of these hosts that every other would choose for this gauge. Taking another away does not change it.
    pub fn elect<'a>(&self, hosts: impl IntoIterator<Item = &'a Name>) -> Option<&'a Name> {
        hosts.into_iter().max_by_key(|host| self.claim_of(host))
    }

    /// The host with the greatest claim is elected.
    pub fn claim_of(&self, host: &Name) -> Digest {
        Digest::of_parts(&[self.name.as_str().as_bytes(), host.as_str().as_bytes()])
    }
}

fn check_ids(spec: &GaugeSpec, problems: &mut Problems) {
    let probes = spec.probe.iter().enumerate().map(|(index, it)| (format!("probe/{index}/id"), &it.id));
    let streams = spec.stream.iter().enumerate().map(|(index, it)| (format!("stream/{index}/id"), &it.id));
    let (mut sources, mut rules) = (HashSet::new(), HashSet::new());
    for (path, id) in probes.chain(streams) {
        if !matches!(id.as_str().parse(), Ok(Source::Part(..))) {
            problems.add(path, format!("`{id}` is a built-in source: choose another name"));
        } else if !sources.insert(id) {
            problems.add(path, format!("an earlier probe or stream is also called `{id}`: rename one"));
        }
    }
    for (index, rule) in spec.rule.iter().enumerate().filter(|(_, rule)| !rules.insert(&rule.id)) {
        problems.add(format!("rule/{index}/id"), format!("an earlier rule is also called `{}`: rename one", rule.id));
    }
}
