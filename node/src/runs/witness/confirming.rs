//! The custodian's side: it has a majority of the witnesses accept each effect first, and answers their questions.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt as _, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};
use tracing::warn;
use wvm_protocol::witness::{self, CustodyAnswer, CustodyQuestion, Proposal, with_header};
use wvm_store::{CustodySummary, RunUpdate};
use wvm_types::{Capability, Name, RunId, limits, text::join};
use wvm_worklet::{
    Reason, Situation,
    custody::{Input, Phase},
    topics,
    witness::majority,
};

use crate::{
    Bug, QUESTION,
    runs::{
        HeldRun, RunManager,
        moves::has_gone,
        sending::{local_outcome, outcome},
    },
};

/// The bounds on the pause between two rounds of asking.
const ASK_AGAIN: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
/// A run that has its next effect accepted sooner than this need not tell its witnesses of the hop before it.
const INFORM_DELAY: Duration = Duration::from_millis(20);

/// How long a request to a witness may take: that of a question, and a second more for each MiB.
pub(super) fn time_for(body: &[u8]) -> Duration {
    QUESTION + Duration::from_secs((body.len() / limits::MIB) as u64)
}

impl RunManager {
    /// Offers a subject to one witness, which may be this host.
    async fn offer_to_witness(self: Arc<Self>, host: Name, body: Bytes) -> Input {
        if host == self.name {
            let me = self.settings.get().signer.identity.clone();
            return local_outcome(self.accept(body, me).await);
        }
        let limit = time_for(&body);
        outcome(self.peers.request(&host, witness::ACCEPT.bytes(body), limit).await)
    }

    /// Tells the witnesses of a run's hops and results for as long as this is polled, so that they know whom to watch.
    pub(in crate::runs) async fn inform_witnesses(self: &Arc<Self>, id: RunId, witnesses: &[Name]) -> Infallible {
        let handle = self.active.handle(id);
        let mut latest = handle.update.subscribe();
        let mut pause = INFORM_DELAY;
        loop {
            sleep(pause).await;
            let update = latest.borrow_and_update().clone();
            if let Some(envelope) =
                update.as_ref().map(|it| it.envelope.whole()).filter(|it| handle.note_offered(it.trail.len()))
            {
                let began = Instant::now();
                let body = with_header(&Proposal { mark: None }, &envelope.encode());
                let offers = witnesses.iter().map(|host| {
                    self.env.run_apart("a word to a witness", self.clone().offer_to_witness(host.clone(), body.clone()))
                });
                // One witness that hangs must not keep the next result from the others.
                FuturesUnordered::from_iter(offers).take(majority(witnesses.len())).count().await;
                // The entries of a wave come thick and fast, and each offer has them all.
                pause = (4 * began.elapsed()).clamp(INFORM_DELAY, ASK_AGAIN[1]);
            }
            let _ = latest.changed().await;
        }
    }

    /// Answers [`witness::CUSTODY`].
    pub fn answer_for_custody(
        &self,
        CustodyQuestion { run, resident, epoch }: CustodyQuestion,
    ) -> Result<CustodyAnswer> {
        let mut answer =
            CustodyAnswer { rank: self.journal.read(|journal| journal.run_rank(run))?, ..Default::default() };
        // A host that cannot commit cannot move a run on.
        if self.epoch(resident.unwrap_or(run))? > epoch || self.journal.fault().is_some() {
            return Ok(answer);
        }
        let mut custodies = self.journal.read(|journal| journal.custodies_of(run))?;
        custodies.retain(|it| it.resident == resident && it.phase.is_sure_of_custody());

        if let Some(id) = resident {
            let placements = custodies.iter().filter_map(|it| it.phase.placement());
            for placement in placements.filter(|placement| placement.epoch == epoch) {
                answer.has_it |= !self.journal.read(|journal| has_gone(journal, id, placement.moves))?;
            }
            answer.has_it |=
                self.journal.read(|journal| journal.first_record(&topics::resident(id), topics::END))?.is_some();
            return Ok(answer);
        }
        for CustodySummary { branch, phase, .. } in custodies.into_iter().filter(|it| it.epoch == epoch) {
            match branch {
                Some(_) => answer.has_clone |= !matches!(phase, Phase::Reporting { .. }),
                None => {
                    answer.has_it = true;
                    answer.awaits_clones = matches!(phase, Phase::Joining { forked: true, .. });
                }
            }
        }
        // Fetching a run's modules may take longer than its `takeover_after`.
        if self.active.handle(run).is_arriving() {
            answer.has_it = true;
            answer.has_clone = true;
        }
        Ok(answer)
    }
}

impl HeldRun {
    pub(in crate::runs) fn witness_names(&self) -> Vec<Name> {
        self.run().witnesses().iter().map(|witness| witness.host.clone()).collect()
    }

    /// Has the task release this copy, since it is of an epoch that is over. It never returns.
    async fn abandon<T>(&self, why: &str) -> T {
        warn!(run = %self.run().id, "dropped this copy of the run: {why}");
        self.abandoned.cancel();
        std::future::pending().await
    }

    /// Never returns if this host knows of a later epoch. A majority's answers may be old by the time they are acted on.
    pub(in crate::runs) async fn check_fence(&self) {
        if self.run().is_witnessed() && self.fence.is_past(self.custody.subject().1) {
            self.abandon("it has been taken over").await
        }
    }

    /// Ends once a majority of the witnesses has accepted the custody as it stands, with the `mark` if there is one. It
    /// never returns if the run has been taken over.
    pub(in crate::runs) async fn confirm(&mut self, mark: Option<Vec<Capability>>) {
        let bytes = match self.run().resident() {
            None => self.run().envelope().encode(),
            Some(_) => match self.retry_forever(|| self.next_snapshot()).await {
                Some(snapshot) => snapshot.encode(),
                // Another host has taken it, and speaks for it now.
                None => return,
            },
        };
        if mark.is_some() && self.manager.env.has(Bug::UnwitnessedMark) {
            return;
        }
        if self.run().is_whole() {
            self.handle.note_offered(self.run().trail.len());
        }
        let body = with_header(&Proposal { mark }, &bytes);
        tokio::select! {
            biased;
            () = self.fence.outgrown(self.custody.subject().1) => self.abandon("it has been taken over").await,
            () = self.await_majority(body) => {}
        }
        self.custody.note_confirmed();
    }

    async fn await_majority(&self, body: Bytes) {
        let manager = &self.manager;
        let mut unheard = self.witness_names();
        let spare = unheard.len() - majority(unheard.len());
        let mut pause = ASK_AGAIN[0];
        loop {
            // Each offer goes on to its end, so that a slow witness has the subject too.
            let offer = |host: &Name| {
                let host = host.clone();
                let answer = manager
                    .env
                    .run_apart("an offer to a witness", manager.clone().offer_to_witness(host.clone(), body.clone()));
                async move { (host, answer.await.unwrap_or_else(|why| Input::NotSent(why.to_string()))) }
            };
            let mut answers: FuturesUnordered<_> = unheard.iter().map(offer).collect();
            let mut problems = BTreeMap::new();
            let mut refusal = None;
            while let Some((host, answer)) = answers.next().await {
                match answer {
                    Input::Acknowledged => unheard.retain(|other| *other != host),
                    Input::Refused(why) if matches!(why.reason, Reason::Superseded | Reason::Replayed) => {
                        refusal = Some(format!("its witness {host} refused it: {why}"));
                    }
                    Input::Refused(why) => drop(problems.insert(host, why.message)),
                    Input::NotSent(why) | Input::Unanswered(why) => drop(problems.insert(host, why)),
                    _ => {}
                }
                if unheard.len() <= spare {
                    if pause > ASK_AGAIN[0] {
                        self.show(self.update());
                    }
                    return;
                }
            }
            if let Some(why) = refusal {
                return self.abandon(&why).await;
            }

            let problems = join(problems.iter().map(|(host, why)| format!("{host}: {why}")), "; ");
            let waiting_for = Some(format!("a majority of its witnesses ({problems})"));
            self.show(RunUpdate::of(self.run(), &Situation { waiting_for, ..self.custody.situation().clone() }));
            sleep(pause).await;
            pause = ASK_AGAIN[1].min(2 * pause);
        }
    }
}
