//! Prometheus metrics, in the text format.

use std::{collections::BTreeMap, fmt::Write as _};

use parking_lot::Mutex;
use wvm_node::Node;
use wvm_types::{Time, text::join};
use wvm_worklet::Record;

use super::Monitoring;

/// A metric's name, labels and help. The metric is a counter if its name ends in `_total`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Family(&'static str, &'static [&'static str], &'static str);

pub(super) const RUNS: Family = Family("runs_total", &["status"], "Runs that began on this host and have ended.");
const STEPS: Family = Family("steps_total", &["outcome"], "Visits that this host has signed for.");
const CHANGES: Family = Family("changes_total", &["adapter"], "Changes that steps have begun on this host.");
const EVENTS: Family = Family("events_total", &[], "Events that have arisen on this host, but for samples.");
const DEAD_LETTERS: Family = Family("dead_letters_total", &[], "Times that an event was found dead.");
const REFUSALS: Family = Family("refusals_total", &["reason"], "Worklets that this host has refused.");
const SHED: Family = Family("requests_shed_total", &[], "Requests that were answered with 503.");
const SPANS_DROPPED: Family = Family("spans_dropped_total", &[], "Spans that no collector took.");
const OF_A_PROBE: &[&str] = &["gauge", "probe"];
const PROBE_LAG: Family = Family("probe_lag_bytes", OF_A_PROBE, "Bytes of logs that wait to be read.");
const PROBE_LOSSES: Family = Family("probe_losses_total", OF_A_PROBE, "Gaps in logs, and lines that were cut or lost.");
const PROBE_LOST_BYTES: Family =
    Family("probe_lost_bytes_total", OF_A_PROBE, "Bytes of logs that are known to be lost.");
const PROBE_SKIPPED: Family = Family("probe_skipped_files", OF_A_PROBE, "Files that match and cannot be read.");
const SET_ASIDE: Family = Family("events_set_aside_total", &["gauge", "part"], "Events that a part could not use.");
const DROPPED: Family =
    Family("events_dropped_total", &["gauge", "part"], "Events and keys that a part had no room for.");
const LINK_WAITING: Family = Family("link_waiting_events", &["to"], "Events that wait to go to another host.");
const LINK_DROPPED: Family = Family("link_dropped_total", &["to"], "Events for another host that were dropped.");
const LISTENER_DROPPED: Family =
    Family("listener_dropped_total", &["listener"], "Datagrams that the kernel dropped while the host was behind.");
const STEP_SECONDS: [f64; 8] = [0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 600.0];

type Series = BTreeMap<&'static Family, BTreeMap<Vec<String>, f64>>;

pub struct Metrics {
    counters: Mutex<Series>,
    /// How many steps took at most each of [`STEP_SECONDS`] and any time, and how long all took.
    durations: Mutex<([u64; STEP_SECONDS.len() + 1], f64)>,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self { counters: Mutex::default(), durations: Mutex::default() };
        [&EVENTS, &DEAD_LETTERS, &SHED, &SPANS_DROPPED].into_iter().for_each(|family| metrics.add(family, &[], 0.0));
        // An alert on `increase()` misses the first of a series that was not there before.
        for status in ["succeeded", "failed", "rolled-back", "undo-failed", "cancelled", "expired"] {
            metrics.add(&RUNS, &[status], 0.0);
        }
        metrics
    }
}

fn add(series: &mut Series, family: &'static Family, labels: &[&str], amount: f64) {
    *series.entry(family).or_default().entry(labels.iter().map(|it| it.to_string()).collect()).or_default() += amount;
}

impl Metrics {
    pub(super) fn add(&self, family: &'static Family, labels: &[&str], amount: f64) {
        add(&mut self.counters.lock(), family, labels, amount);
    }

    pub(super) fn count_step(&self, record: &Record) {
        self.add(&STEPS, &[&record.outcome.to_string()], 1.0);
        let (seconds, (counts, sum)) =
            (record.ended.since(record.started).duration().as_secs_f64(), &mut *self.durations.lock());
        counts[STEP_SECONDS.partition_point(|bound| *bound < seconds)..].iter_mut().for_each(|count| *count += 1);
        *sum += seconds;
    }

    pub fn count_change(&self, adapter: &str) {
        self.add(&CHANGES, &[adapter], 1.0);
    }

    pub fn count_events(&self, events: usize, dead: usize) {
        self.add(&EVENTS, &[], events as f64);
        self.add(&DEAD_LETTERS, &[], dead as f64);
    }

    pub fn count_refusal(&self, reason: wvm_worklet::Reason) {
        self.add(&REFUSALS, &[serde_json::json!(reason).as_str().unwrap_or_default()], 1.0);
    }

    pub fn count_shed(&self) {
        self.add(&SHED, &[], 1.0);
    }

    pub(super) fn count_dropped_spans(&self, count: usize) {
        self.add(&SPANS_DROPPED, &[], count as f64);
    }
}

impl Monitoring {
    async fn readings(&self, node: &Node) -> Series {
        let (gauges, settings, mut series) =
            (node.gauges().status().await.unwrap_or_default(), node.settings(), self.metrics.counters.lock().clone());
        let mut set = |family, labels: &[&str], value: f64| add(&mut series, family, labels, value);
        let (flag, seconds) = (|is: bool| f64::from(u8::from(is)), |time: Time| time.as_millis() as f64 / 1000.0);
        set(&Family("build_info", &["version"], "Always 1."), &[env!("CARGO_PKG_VERSION")], 1.0);
        set(
            &Family("start_time_seconds", &[], "When the daemon started."),
            &[],
            seconds(wvm_worklet::Site::started(&node.runs().world())),
        );
        set(&Family("ready", &[], "Whether it can take work."), &[], flag(node.unready().is_none()));
        set(
            &Family("frozen", &[], "Whether changes are frozen here."),
            &[],
            flag(node.deployments().freeze().is_some()),
        );
        let is_reloaded = self.refused_reload.read().is_none();
        set(&Family("last_reload_successful", &[], "Whether the last SIGHUP was taken."), &[], flag(is_reloaded));
        let until = settings.signer.identity.not_after;
        set(&Family("certificate_expiry_time_seconds", &[], "When its certificate ends."), &[], seconds(until));
        if let Ok(runs) = node.runs().census() {
            let family = &Family(
                "runs_held",
                &["state"],
                "Runs in its custody, and in doubt those that it sent to a host that is gone.",
            );
            for (state, count) in [("active", runs.active), ("in-doubt", runs.in_doubt.len()), ("parked", runs.parked)]
            {
                set(family, &[state], count as f64);
            }
        }
        if let Ok(open) = node.incidents().summary_of_open().await {
            set(&Family("incidents_open", &[], "The fleet's incidents that have not closed."), &[], open.count as f64);
            let family = &Family("incidents_needing_person", &[], "Those of them that need a person.");
            set(family, &[], open.needing_person as f64);
        }
        if let Ok(losses) = node.count_journal_losses() {
            set(&Family("journal_losses", &[], "Losses of the journal in the past week."), &[], losses.into());
        }
        let members = node.members().table().all();
        for (state, is_up) in [("up", true), ("down", false)] {
            let count = members.iter().filter(|it| it.alive == is_up).count();
            set(&Family("members", &["state"], "Hosts, as this one believes them to be."), &[state], count as f64);
        }
        for (gauge, here) in gauges.iter().flat_map(|gauge| gauge.hosts.iter().map(|here| (gauge.name.as_str(), here)))
        {
            for (id, probe) in &here.probes {
                let family = &Family("probe_unknown", &["gauge", "probe"], "Whether a probe is failing.");
                set(family, &[gauge, id.as_str()], flag(probe.unknown.is_some()));
                let labels = &[gauge, id.as_str()];
                set(&PROBE_LAG, labels, probe.lag_bytes as f64);
                set(&PROBE_LOSSES, labels, probe.lost.count as f64);
                set(&PROBE_LOST_BYTES, labels, probe.lost.bytes as f64);
                set(&PROBE_SKIPPED, labels, probe.skipped_files as f64);
            }
            for loss in &here.losses {
                set(&SET_ASIDE, &[gauge, &loss.part], loss.set_aside as f64);
                set(&DROPPED, &[gauge, &loss.part], loss.dropped as f64);
            }
            for (id, rule) in &here.rules {
                let labels = &[gauge, id.as_str()];
                set(
                    &Family("rule_tripped_keys", &["gauge", "rule"], "Keys that are in trouble."),
                    labels,
                    rule.tripped as f64,
                );
                set(
                    &Family("rule_exhausted_keys", &["gauge", "rule"], "Keys whose budget is spent."),
                    labels,
                    rule.exhausted as f64,
                );
                set(
                    &Family("rule_firings_total", &["gauge", "rule"], "Times that a rule has fired."),
                    labels,
                    rule.dispatched as f64,
                );
            }
        }
        for (host, link) in node.outbox().status() {
            set(&LINK_WAITING, &[host.as_str()], link.waiting as f64);
            set(&LINK_DROPPED, &[host.as_str()], link.dropped as f64);
        }
        for dropped in self.dropped_datagrams.read(node.env().now()) {
            set(&LISTENER_DROPPED, &[&dropped.listener], dropped.count as f64);
        }
        series
    }

    /// Every label's value is a name or a word of ours, so none needs escaping.
    pub(super) async fn exposition(&self, node: &Node) -> String {
        let mut text = String::new();
        for (Family(name, labels, help), series) in self.readings(node).await {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(text, "# HELP wvm_{name} {help}\n# TYPE wvm_{name} {kind}");
            for (values, value) in series {
                let pairs = join(labels.iter().zip(values).map(|(label, value)| format!("{label}=\"{value}\"")), ",");
                let _ = writeln!(
                    text,
                    "wvm_{name}{} {value}",
                    if pairs.is_empty() { pairs } else { format!("{{{pairs}}}") }
                );
            }
        }
        let ((counts, sum), name) = (*self.metrics.durations.lock(), "wvm_step_duration_seconds");
        let _ = writeln!(text, "# HELP {name} How long visits took, their waits included.\n# TYPE {name} histogram");
        for (bound, count) in STEP_SECONDS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(counts) {
            let _ = writeln!(text, "{name}_bucket{{le=\"{bound}\"}} {count}");
        }
        text + &format!("{name}_sum {sum}\n{name}_count {}\n", counts[STEP_SECONDS.len()])
    }
}
