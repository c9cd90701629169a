//! Outsiders' edits to a run. Every host is told, since any may have the run next, and its custodian judges them.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::time::Instant;
use wvm_adapters::daemon::runs::{Edits, Glimpse};
use wvm_protocol::{Amended, Fate, PageQuery, Runs};
use wvm_store::Write;
use wvm_types::{Name, Outcome, Signed, limits, to_json};
use wvm_worklet::{
    Amendment, Editor, HostAmendment, Reason, Run,
    topics::{self, REMEMBER, TopicRecord},
};

use super::{Broadcast, NotTaken, RunManager, search::Found};

/// How long an editor waits to hear what became of its edits, unless it says.
const PATIENCE: Duration = Duration::from_secs(10);

impl RunManager {
    /// Verifies an amendment. Gives its key as a broadcast, and the writes that keep it for the run, here or to come.
    pub(super) fn admit_amendment(&self, signed: &Signed) -> Result<(String, Vec<Write>), NotTaken> {
        let Amendment { run, at, .. } = self.verifier.proposal(signed)?.amendment;
        let key = format!("{}{:020}/{}", topics::AMENDMENTS, at.as_millis(), signed.digest());
        let topic_record =
            TopicRecord { topic: topics::run(run), key, body: to_json(signed), keep_until: self.env.now() + REMEMBER };
        let earlier = self.journal.read(|journal| journal.records(&topic_record.topic, topics::AMENDMENTS))?;
        if earlier.len() >= limits::AMENDMENTS && earlier.iter().all(|(key, _)| *key != topic_record.key) {
            return Err(Reason::TooLarge
                .because(format!("a run is sent at most {} amendments", limits::AMENDMENTS))
                .into());
        }
        Ok((format!("amendment/{}", signed.digest()), vec![Write::Optional(vec![Write::AddRecord(topic_record)])]))
    }

    /// Spreads an amendment and waits for the run to record it. With `only`, the run must be of that worklet.
    pub async fn amend(
        self: Arc<Self>,
        signed: Signed,
        only: Option<Name>,
        wait: Option<Duration>,
    ) -> Result<Amended, NotTaken> {
        let (id, until) = (self.verifier.proposal(&signed)?.amendment.run, Instant::now() + wait.unwrap_or(PATIENCE));
        let unknown = || Reason::Unauthorized.because(format!("no host that answers knows of a run {id}"));
        let mut found = self.find(id).await?.ok_or_else(unknown)?;
        if let Some(name) = only.filter(|name| *name != found.run.plan.name) {
            return Err(Reason::Unauthorized.because(format!("run {id} is not one of {name}")).into());
        }
        let mut unreachable = Vec::new();
        if fate(&found.run, &signed).is_none() {
            let broadcast = Broadcast::Amendment(signed.clone());
            self.take_broadcast(&broadcast).await?;
            unreachable = self.push(&broadcast).await;
        }
        while fate(&found.run, &signed).is_none() && Instant::now() < until {
            found = self.watch(id, Some(found.run.visits().count()), until).await?.ok_or_else(unknown)?;
        }
        let (outcome, error) = fate(&found.run, &signed).unwrap_or((Fate::Pending, None));
        Ok(Amended { run: id, outcome, error, unreachable })
    }

    /// Signs edits for a worklet that runs here, or else for this host's application.
    pub fn sign_amendment(&self, Edits { run, edits }: Edits, worklet: Option<Name>) -> Signed {
        let amendment = Amendment { run, edits, at: self.env.now() };
        self.settings.get().signer.sign(&HostAmendment { amendment, worklet })
    }

    /// The runs in flight that such an outsider may edit.
    pub async fn glimpses(&self, query: PageQuery, worklet: Option<&Name>) -> Result<Runs<Glimpse>> {
        let me = self.settings.get().signer.identity.clone();
        let editor = worklet.map_or(Editor::App(&me), |name| Editor::Worklet(name, &me));
        self.page(&PageQuery { unfinished: true, ..query }, |found: &Found| found.run.glimpse(editor)).await
    }
}

/// What the run made of an amendment. It is `None` while the run has yet to see it.
fn fate(run: &Run, signed: &Signed) -> Option<(Fate, Option<String>)> {
    match run.record_of(signed) {
        Some(record) if record.outcome == Outcome::Ok => Some((Fate::Made, None)),
        Some(record) => Some((Fate::Refused, record.error.clone())),
        None => run.closed_to_edits().map(|why| (Fate::Refused, Some(why))),
    }
}
