//! What people do meanwhile, through the hosts' routes: launch, decide, cancel, resolve, reroute, move, restore, bind,
//! drain and freeze.

use anyhow::Result;
use rand::seq::IndexedRandom as _;
use serde_json::json;
use wvm_adapters::daemon::tuples::Tuple;
use wvm_fleet::{Author, Binding, Meaning};
use wvm_gauges::{Deployment, Directive};
use wvm_protocol::{Binary, Cancellation, Drain, RunQuery, WaitQuery, routes};
use wvm_testfleet::CallError;
use wvm_types::{Digest, Effect, Object, RunId, Signed, Span, Time, to_json};
use wvm_worklet::{
    Amendment, Charter, Decision, Mandate, PlacementOrder, Resolution, Run,
    custody::{Arrival, Order, Verb},
};

use crate::{
    cast::{START, name},
    sim::Sim,
    workload,
};

/// What the simulated junctions are fetched as.
const MODULE: &[u8] = b"a module";

impl Sim {
    /// What is done before the storm: choosing the worklet, binding its name, and for some seeds applying the gauge.
    pub async fn prepare(&self) -> Result<()> {
        let (manifest, features) = workload::compose(&mut *self.dice.lock(), self.cast.hosts.len(), self.is_program);
        for feature in features {
            self.count(feature);
        }
        tracing::info!("{manifest}");
        self.ledger.lock().manifest = manifest;
        self.insist(routes::BIND.json(&self.sign_primary(1, START - Span::minutes(60)))).await?;
        if self.chance(0.4) {
            self.upload(0).await?;
            self.call(0, routes::APPLY.json(&self.sign_gauge()?)).await?;
            self.ledger.lock().has_gauge = true;
        }
        Ok(())
    }

    pub fn plan_operators(&self) {
        let has_gauge = self.ledger.lock().has_gauge;
        for _ in 0..self.roll(usize::from(!has_gauge)..=3) {
            self.within(Span::seconds(3), async |sim| sim.launch().await);
        }
        for _ in 0..self.roll(0..40) {
            let span = if self.chance(0.5) { Span::seconds(10) } else { self.storm };
            self.within(span, async |sim| Box::pin(sim.meddle()).await);
        }
        for _ in 0..if has_gauge { self.roll(5..40) } else { 0 } {
            self.within(Span::of(self.storm.duration().mul_f32(0.99)), async |sim| sim.trouble().await);
        }
    }

    async fn upload(&self, host: usize) -> Result<(), CallError> {
        self.call(host, routes::UPLOAD_MODULE.at(Digest::of(MODULE)).bytes(MODULE)).await.map(drop)
    }

    pub fn sign_charter(&self, params: Object, issued: Time, mandate: Mandate) -> Signed {
        let plan = workload::plan(&self.ledger.lock().manifest).expect("it was composed to be valid");
        let modules = plan.modules().into_iter().map(|key| (key, Digest::of(MODULE))).collect();
        self.cast.operators[0].sign(&Charter { manifest: plan.manifest, modules, params, issued, mandate, rerun: None })
    }

    /// Has `/services/db` lead to a host.
    fn sign_primary(&self, host: usize, at: Time) -> Vec<Signed> {
        let target = format!("/hosts/{}", self.name(host)).parse().expect("it is a query");
        let name = "/services/db".parse().expect("it is a name");
        let meaning = Some(Meaning::Alias(vec![target]));
        vec![self.cast.operators[0].sign(&Binding { name, at, until: None, author: Author::Operator, meaning })]
    }

    /// The time on a host's clock, which an operator who works there signs with.
    fn time_on(&self, host: usize) -> Time {
        self.fleet.node(self.name(host)).map_or(self.now(), |node| node.env().now())
    }

    async fn launch(&self) -> Result<(), CallError> {
        let host = self.any_host();
        let id = Digest::of(&self.roll(0..u64::MAX).to_le_bytes()).into();
        let dry_run = self.chance(0.05);
        let params = Object::from_iter([("host".into(), json!(self.name(self.any_host())))]);
        let mandate = Mandate::Once { id, origin: self.name(host).clone(), dry_run };
        let charter = self.sign_charter(params, self.time_on(host), mandate);
        self.ledger.lock().dry.extend(dry_run.then_some(id));
        self.upload(host).await?;
        self.call(host, routes::LAUNCH.query(&RunQuery::default()).json(&charter)).await?;
        self.count("runs that operators launched");
        self.ledger.lock().launched.insert(id, host);
        Ok(())
    }

    /// Has each operator decide, sooner or later, if the run waits for that.
    pub fn ask_people(&self, run: &Run) {
        let Some(approval) = run.awaited_approval() else { return };
        if !self.ledger.lock().asked.insert(run.point()) {
            return;
        }
        let input = Object::from_iter(approval.input.names().map(|name| (name.to_string(), json!(1))));
        for operator in self.cast.operators.iter().filter(|_| self.chance(0.8)) {
            let approve = self.chance(0.9);
            let decision = Decision {
                run: run.id,
                point: run.point(),
                approve,
                input: input.clone(),
                reason: None,
                at: self.now(),
            };
            let signed = operator.sign(&decision);
            let approved = (run.id, run.due_step().unwrap_or_default().to_owned());
            self.within(Span::seconds(20), async move |sim| {
                sim.ledger.lock().approved.extend(approve.then_some(approved));
                sim.insist(routes::DECIDE.json(&signed)).await
            });
        }
    }

    /// A copy of a run that some host holds. It is a resident more often than by chance.
    pub fn choose_custody(&self) -> Option<(usize, Run)> {
        let ledger = self.ledger.lock();
        let all = Vec::from_iter(&ledger.held);
        let residents = Vec::from_iter(all.iter().copied().filter(|(_, run)| run.resident().is_some()));
        let among = if residents.is_empty() || self.chance(0.4) { all } else { residents };
        among.choose(&mut *self.dice.lock()).map(|((host, _), run)| (*host, (*run).clone()))
    }

    /// Does one thing to the fleet, or to a copy of a run.
    async fn meddle(&self) -> Result<()> {
        let Some((host, run)) = self.choose_custody() else { return Ok(()) };
        let other = self.any_host();
        match (self.roll(0..40), run.resident()) {
            (0, _) => {
                let signed = self.cast.operators[0].sign(&Cancellation { run: run.id });
                self.call(other, routes::CANCEL.json(&signed)).await?;
                self.count("cancellations");
                self.ledger.lock().cancelled.insert(run.id);
            }
            (1 | 2, _) => self.resolve(other, run.id).await?,
            (3..=5, _) => self.reroute(run.id, other).await?,
            (6 | 7, _) => drop(self.call(host, routes::BIND.json(&self.sign_primary(other, self.now()))).await?),
            (8, _) => _ = self.call(host, routes::DRAIN.json(&Drain { draining: true })).await?,
            (9, _) => self.freeze(host, other).await?,
            (10..=29, Some(id)) => self.order(host, id, other).await?,
            (roll, _) if roll % 4 == 3 => self.put_tuple(host).await?,
            (roll, _) => drop(self.emit(host, ["go", "go", "stop"][roll % 4], json!({"ok": roll % 3 > 0})).await),
        }
        Ok(())
    }

    async fn put_tuple(&self, host: usize) -> Result<()> {
        let Some(node) = self.fleet.node(self.name(host)) else { return Ok(()) };
        let tuple = Tuple { value: json!(self.now()), expires: None };
        node.tuple_stores()
            .perform(&name("jobs"), Effect::Change, Box::new(|store, _| store.set("job", Some(tuple))))
            .await
    }

    /// Freezes a host through another, and thaws it later.
    async fn freeze(&self, host: usize, through: usize) -> Result<(), CallError> {
        let request = |directive: Directive, issued: Time| {
            let deployment = Deployment::removal(directive.name(), issued);
            let deployment = Deployment { directive: Some(directive), ..deployment };
            routes::ISSUE_DIRECTIVE.json(&self.cast.operators[0].sign(&deployment))
        };
        let host = Some(self.name(host).clone());
        // Both are dated well before any host's clock, and in their order.
        let issued = self.now() - Span::minutes(30);
        let thaw = request(Directive::Thaw { host: host.clone() }, issued + Span::millis(1));
        self.within(Span::seconds(20), async |sim| sim.insist(thaw).await);
        self.call(through, request(Directive::Freeze { host, reason: None }, issued)).await.map(drop)
    }

    /// Takes the run over from the latest that the hosts which answer know of it.
    async fn resolve(&self, host: usize, id: RunId) -> Result<()> {
        let report = self.call(host, routes::RUN.at(id).query(&RunQuery::default())).await?;
        let run = self.cast.verifier.open(&report.receipt.unwrap_or_default())?;
        let force = run.is_witnessed() && self.chance(0.2);
        let resolution = Resolution {
            run: id,
            point: run.point(),
            host: self.name(host).clone(),
            retry: self.chance(0.6),
            at: self.time_on(host),
            force,
        };
        self.ledger.lock().resolved.insert(id);
        self.ledger.lock().forced.extend(force.then_some(id));
        self.call(host, routes::RESOLVE.json(&self.cast.operators[0].sign(&resolution))).await?;
        self.count("resolutions");
        Ok(())
    }

    async fn reroute(&self, run: RunId, host: usize) -> Result<()> {
        let on = self.name(host);
        let edits = [
            json!({"insert": "spare", "on": on}),
            json!({"insert": "spare", "before": "s1"}),
            json!({"remove": "s1"}),
            json!({"replace": "s1", "with": "spare"}),
            json!({"redirect": "s1", "on": on}),
            json!({"set": {"note": 1}}),
        ];
        let edit = serde_json::from_value(edits[self.roll(0..edits.len())].clone())?;
        let signed = self.cast.operators[1].sign(&Amendment { run, edits: vec![edit], at: self.now() });
        self.call(host, routes::AMEND.query(&WaitQuery { wait: Some(Span::ZERO) }).json(&signed)).await?;
        Ok(())
    }

    /// A message, an order or a placement order for a resident.
    async fn order(&self, host: usize, resident: RunId, other: usize) -> Result<()> {
        let operator = &self.cast.operators[0];
        let place = async |at: usize, verb, to: Option<usize>, checkpoint: &[u8]| {
            let order = PlacementOrder {
                resident,
                verb,
                at: self.time_on(at),
                host: to.map(|to| self.name(to).clone()),
                checkpoint: (!checkpoint.is_empty()).then(|| Digest::of(checkpoint)),
            };
            let signed = operator.sign(&order);
            {
                let mut ledger = self.ledger.lock();
                let placed = if verb == Arrival::Copied { signed.digest().into() } else { resident };
                ledger.ordered.extend(to.map(|to| (placed, to)));
                ledger.copies.extend((verb == Arrival::Copied).then_some(placed));
                ledger.restored.extend((verb == Arrival::Restored).then_some(placed));
            }
            self.call(at, routes::PLACE_RESIDENT.bytes([&to_json(&signed), &b"\n"[..], checkpoint].concat())).await
        };
        let checkpoint = async || self.call(host, routes::CHECKPOINT.at(resident)).await.map(|Binary(bytes)| bytes);
        match self.roll(0..16) {
            0..=3 => _ = place(host, Arrival::Moved, Some(other), &[]).await?,
            4 => _ = place(other, Arrival::Copied, Some(other), &checkpoint().await?).await?,
            5 => _ = place(host, Arrival::Restored, None, &checkpoint().await?).await?,
            roll @ 6..=9 => {
                let verb = [Verb::Pause, Verb::Resume, Verb::Wake, Verb::Cancel][roll - 6];
                let order = operator.sign(&Order { resident, verb, at: self.now() });
                self.call(other, routes::ORDER_RESIDENT.json(&order)).await?;
            }
            _ => {
                let to = if self.chance(0.5) { "/services/x".into() } else { format!("/residents/{resident}") };
                let message = serde_json::from_value(json!({"to": to, "reply": false, "timeout": "2s"}))?;
                self.call(other, routes::SEND.json(&message)).await?;
            }
        }
        Ok(())
    }
}
