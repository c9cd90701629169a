//! Applies `gauge.toml`, gives it trouble and events, and checks what its rules made of them.

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use wvm_gauges::{Deployment, Gauge};
use wvm_node::builtin::STD_DIGEST;
use wvm_protocol::{Emit, routes};
use wvm_types::{Event, Object, Problems, Signed, Span};
use wvm_worklet::{Bounds, Mandate, STD_MODULE};

use crate::{
    cast::START,
    ledger::{Breach, Check},
    sim::Sim,
};

/// Those of the rules `health-here` and `repair`.
pub const BUDGET: usize = 2;
pub const BREAKER: usize = 3;
const HUB: usize = 0;

impl Sim {
    pub fn sign_gauge(&self) -> Result<Signed> {
        let spec: Value = toml::from_str(include_str!("../gauge.toml"))?;
        let mut problems = Problems::default();
        let gauge = Gauge::compile(&serde_json::from_value(spec.clone())?, &mut problems);
        let gauge = problems.finish(gauge).map_err(|problems| anyhow!("{problems}"))?;
        // No host's clock is so far behind as to find it issued in the future.
        let issued = START - Span::minutes(60);
        let mut deployment = Deployment::removal(gauge.name.clone(), issued);
        for (rule, launch) in gauge.launches() {
            let bounds = Bounds {
                gauge: gauge.name.clone(),
                rule: rule.id.clone(),
                action: launch.action.clone(),
                launchers: gauge.launchers(rule).clone(),
                open: launch.open(),
                budget: rule.budget,
                breaker: rule.breaker,
                until: START + Span::days(1),
            };
            deployment
                .templates
                .insert(launch.template(), self.sign_charter(Object::new(), issued, Mandate::Template(bounds)));
        }
        deployment.gauge = Some(spec);
        deployment.modules.insert(STD_MODULE.into(), *STD_DIGEST);
        Ok(self.cast.operators[0].sign(&deployment))
    }

    pub async fn emit(&self, host: usize, kind: &str, data: Value) -> Option<Event> {
        let event = Emit { kind: kind.into(), data, schema: None, content_type: None };
        self.call(host, routes::EMIT.json(&event)).await.ok()
    }

    /// Does one thing that the gauge should notice. The trouble keeps to few hosts, so that budgets are reached.
    pub async fn trouble(&self) {
        let host = if self.chance(0.6) { 1 } else { self.any_host() };
        match self.roll(0..6) {
            0 => drop(self.emit(host, "broken", json!({"host": self.name(self.any_host())})).await),
            1 | 2 => {
                if let Some(event) = self.emit(host, "ping", Value::Null).await {
                    self.count("events acknowledged");
                    self.ledger.lock().pings.insert(event.id, host);
                }
            }
            _ => {
                let unhealthy = &mut self.ledger.lock().unhealthy;
                if !unhealthy.remove(&host) {
                    unhealthy.insert(host);
                }
            }
        }
    }

    /// The events on a host's disk, the oldest first.
    fn events(&self, host: usize) -> Result<Vec<Event>> {
        let mut events = self.fleet.disk(self.name(host))?.read(|journal| journal.latest_events(None, 10_000))?;
        events.reverse();
        Ok(events)
    }

    /// Each acknowledged event was kept, and counted once at the hub. Each trouble that a rule fired for has its recovery.
    pub fn find_lost_event(&self) -> Result<Option<Breach>> {
        if !self.ledger.lock().has_gauge {
            return Ok(None);
        }
        let at_hub = self.events(HUB)?;
        for host in 0..self.cast.hosts.len() {
            let events = self.events(host)?;
            for (id, _) in self.ledger.lock().pings.iter().filter(|(_, its)| **its == host) {
                let is_kept = events.iter().any(|event| event.id == *id);
                let counted = at_hub.iter().filter(|event| event.kind == "counted" && event.data["id"] == **id).count();
                if !is_kept || counted != 1 {
                    let why = format!("event {id} of h{host} is kept: {is_kept}, and was counted {counted} times");
                    return Ok(Some((Check::NoEventLost, why)));
                }
            }
            let here =
                Vec::from_iter(events.iter().map(|event| event.kind.as_str()).filter(|it| ["down", "up"].contains(it)));
            if here.iter().filter(|kind| **kind == "down").count() > BUDGET {
                return Ok(Some((Check::WithinBudget, format!("the rule on h{host} said {here:?}"))));
            }
            let about_it = at_hub.iter().filter(|event| event.data["host"] == self.name(host).as_str());
            let afar = Vec::from_iter(about_it.filter_map(|event| event.kind.strip_prefix("hub.")));
            if let Some(said) = [here, afar].iter().find(|said| said.chunks(2).any(|pair| pair != ["down", "up"])) {
                return Ok(Some((
                    Check::NoRecoveryLost,
                    format!("h{host} is well, and a rule has said {said:?} of it"),
                )));
            }
        }
        Ok(None)
    }
}
