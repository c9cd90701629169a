//! The adapter calls of steps and probes, and the daemon's side of those that act on the daemon.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt as _;
use serde_json::Value;
use wvm_adapters::{
    Caller, Prepared,
    daemon::{
        Daemon, Pending, Transaction,
        messages::{Message, Sent},
        runs::{Amended, Edits, RunPage},
    },
};
use wvm_gauges::Signal;
use wvm_protocol::PageQuery;
use wvm_types::{Capability, Effect, Fault, Found, Identity, Name, Query, RunId, Time};

use super::RunManager;

/// A step or a probe, as the maker of calls and events.
pub struct CallSource {
    pub runs: Arc<RunManager>,
    /// The operator who answers for it.
    pub signer: Arc<Identity>,
    /// The `source` of its events and messages.
    pub source: String,
    /// How many rules in a row have led to it.
    pub chain: u64,
    /// The name of a step's worklet.
    pub worklet: Option<Name>,
}

impl CallSource {
    /// Checks a call against this host's grants. `patience` is how soon a probe needs its answer.
    pub fn prepare(&self, call: &Capability, args: Value, patience: Option<Duration>) -> Result<Prepared, Fault> {
        self.runs.settings.get().machine.prepare(Caller { signer: &self.signer, daemon: self, patience }, call, args)
    }

    pub async fn emit(self, kind: &str, data: Value) -> Result<(), Fault> {
        let event = self.runs.events.event_for((&self.signer, self.source, self.chain), kind, data)?;
        self.runs.events.take_in(vec![event.into()]).await.map(drop).map_err(failed)
    }

    fn calling_worklet(&self) -> Result<Name, Fault> {
        self.worklet.clone().ok_or_else(|| failed("the adapter `runs` is for the steps of a worklet"))
    }
}

fn failed(why: impl std::fmt::Display) -> Fault {
    Fault::Failed(format!("{why:#}"))
}

impl Daemon for CallSource {
    fn now(&self) -> Time {
        self.runs.env.now()
    }

    fn list_names(&self, query: &Query) -> Result<Vec<Found>, String> {
        self.runs.names.list(query)
    }

    fn send_message(&self, message: Message) -> Pending<Sent> {
        let sending = self.runs.clone().send((self.signer.clone(), self.source.clone(), self.chain), message);
        sending.map(|sent| sent.map_err(Fault::Failed)).boxed()
    }

    fn launch_rule(
        &self,
        gauge: Name,
        rule: Name,
        data: Value,
    ) -> Result<Pending<Result<Option<RunId>, String>>, Fault> {
        let runs = self.runs.clone();
        let event = runs.events.new_event("wvm.launch", self.source.clone(), data).in_chain(self.chain);
        event.check().map_err(Fault::Failed)?;
        let firing = async move {
            let signal = Signal::arisen(event);
            let fired = runs.graph.act(move |engine| engine.graph.call((&gauge, &rule), &signal, &mut engine.host));
            fired.await.map_err(failed)
        };
        Ok(firing.boxed())
    }

    fn use_store(&self, store: Name, effect: Effect, transaction: Transaction) -> Pending<()> {
        let runs = self.runs.clone();
        async move { runs.tuple_stores.perform(&store, effect, transaction).await.map_err(|why| failed(why.root_cause())) }.boxed()
    }

    fn list_runs(&self, worklet: Name, before: Option<&str>) -> Result<Pending<RunPage>, Fault> {
        let runs = self.runs.clone();
        let caller = self.calling_worklet()?;
        let before = before.map(str::parse).transpose().map_err(Fault::Failed)?;
        let query = PageQuery { name: Some(worklet), before, unfinished: true, ..PageQuery::default() };
        let listing = async move {
            let page = runs.glimpses(query, Some(&caller)).await.map_err(failed)?;
            Ok(RunPage { runs: page.runs, unreachable: page.unreachable, next: page.next.map(|it| it.to_string()) })
        };
        Ok(listing.boxed())
    }

    fn edit_run(&self, worklet: Name, edits: Edits) -> Result<Pending<Amended>, Fault> {
        let signed = self.runs.sign_amendment(edits, Some(self.calling_worklet()?));
        Ok(self.runs.clone().amend(signed, Some(worklet), None).map(|amended| amended.map_err(failed)).boxed())
    }
}
