//! The taker's side: it gathers the promises of a majority, adopts the latest that they have, and begins the new epoch.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt as _, stream::FuturesUnordered};
use tracing::warn;
use wvm_protocol::{
    Binary,
    witness::{self, Ballot, Vote, split_header, with_header},
};
use wvm_types::{Name, Signed, text::join};
use wvm_worklet::{
    Reason, Resolution, Run,
    witness::{Subject, WitnessRecord, majority},
};

use super::{confirming::time_for, watching::Attempts};
use crate::runs::{HeldRun, NotTaken, RunManager};

/// What the witnesses have answered to one ballot.
pub(super) struct Votes {
    /// The latest copy of the subject that any of them has, or else the taker's own, and its bytes.
    pub subject: Subject,
    pub bytes: Vec<u8>,
    pub promises: Vec<Signed>,
    needed: usize,
    least_epoch: i64,
    is_closed: bool,
    /// Why each of the others did not promise.
    problems: Vec<String>,
}

impl Votes {
    fn shortfall(&self) -> Option<String> {
        let count = self.promises.len();
        let problems = join(&self.problems, "; ");
        (count < self.needed)
            .then(|| format!("it takes {} of its witnesses, and {count} have agreed ({problems})", self.needed))
    }
}

impl RunManager {
    async fn ask_for_promise(self: &Arc<Self>, host: &Name, body: Bytes) -> Result<Bytes, String> {
        if *host == self.name {
            let me = self.settings.get().signer.identity.clone();
            return self.clone().promise(body, me).await.map_err(|why| why.to_string());
        }
        let limit = time_for(&body);
        self.peers.ask(host, witness::PROMISE.bytes(body), limit).await.map(|Binary(answer)| answer)
    }

    fn count_vote(&self, votes: &mut Votes, host: &Name, answer: &[u8]) -> Result<(), String> {
        let (vote, theirs) = split_header(answer).map_err(|why| why.message)?;
        if !theirs.is_empty() {
            let subject = self.verifier.open_subject(theirs).map_err(|why| why.message)?;
            if subject.id() == votes.subject.id() && subject.position() > votes.subject.position() {
                votes.subject = subject;
                votes.bytes = theirs.to_vec();
            }
        }
        match vote {
            Vote::Promised(signed) => match self.verifier.promise(votes.subject.run(), &signed) {
                Ok((_, witness)) if witness == *host => {
                    votes.promises.push(signed);
                    Ok(())
                }
                Ok((_, witness)) => Err(format!("it answered with the promise of {witness}")),
                Err(why) => Err(why.message),
            },
            Vote::TooLow(least) => {
                votes.least_epoch = votes.least_epoch.max(least);
                Err("it has promised a later epoch".into())
            }
            Vote::Held => Err("it still hears from the custodian".into()),
            Vote::Closed => {
                votes.is_closed = true;
                Err("it has seen the end".into())
            }
        }
    }

    /// Asks the witnesses for an epoch. This host votes last, so that a witness which is cut off promises nothing.
    async fn gather_votes(self: &Arc<Self>, subject: Subject, bytes: Vec<u8>, ballot: Ballot) -> Votes {
        let body = with_header(&ballot, &bytes);
        let witnesses = subject.run().witnesses().to_vec();
        let needed = majority(witnesses.len());
        let own = usize::from(witnesses.contains(&self.as_witness()));
        let mut votes = Votes {
            subject,
            bytes,
            needed,
            promises: Vec::new(),
            least_epoch: 0,
            is_closed: false,
            problems: Vec::new(),
        };
        let count = |votes: &mut Votes, host: &Name, answer: Result<Bytes, String>| {
            if let Err(why) = answer.and_then(|answer| self.count_vote(votes, host, &answer)) {
                votes.problems.push(format!("{host}: {why}"));
            }
        };

        let others = witnesses.iter().map(|witness| witness.host.clone()).filter(|host| *host != self.name);
        let ask = |host: Name| {
            let body = body.clone();
            async move { (self.ask_for_promise(&host, body).await, host) }
        };
        let mut answers: FuturesUnordered<_> = others.map(ask).collect();
        while votes.promises.len() + own < needed
            && let Some((answer, host)) = answers.next().await
        {
            count(&mut votes, &host, answer);
        }
        if own > 0 && votes.promises.len() + own >= needed {
            count(&mut votes, &self.name, self.ask_for_promise(&self.name, body.clone()).await);
        }
        votes.problems.sort();
        votes
    }

    /// The promises of a majority for a new epoch on `taker`. There are none if the subject turns out to be over.
    pub(super) async fn win_epoch(
        self: &Arc<Self>,
        record: &WitnessRecord,
        (subject, bytes): (Subject, Vec<u8>),
        taker: Name,
        attempts: &mut Attempts,
    ) -> Result<Option<Votes>, NotTaken> {
        let epoch = record.next_epoch().max(attempts.least_epoch).max(self.epoch(subject.id())? + 2);
        let votes = self.gather_votes(subject, bytes, Ballot { epoch, taker, resolution: None }).await;
        attempts.least_epoch = votes.least_epoch.max(epoch + 2);
        if votes.is_closed {
            return self.close(&record.summary, Vec::new()).await.map(|_| None);
        }
        // Only a resident's own host can say where it is.
        let has_moved =
            matches!(votes.subject, Subject::Run(_)) && self.learn(&votes.subject, &votes.bytes, &self.name).await?;
        match votes.shortfall() {
            _ if votes.subject.run().verdict().is_some() => Ok(None),
            Some(_) if has_moved => Ok(None),
            Some(why) => Err(NotTaken::Busy(why)),
            None => Ok(Some(votes)),
        }
    }

    pub(super) async fn take_run_over(
        self: &Arc<Self>,
        record: &WitnessRecord,
        subject: Subject,
        bytes: Vec<u8>,
        silent: Vec<Name>,
        attempts: &mut Attempts,
    ) -> Result<(), NotTaken> {
        subject.run().check_takeovers()?;
        let votes = self.win_epoch(record, (subject, bytes), self.name.clone(), attempts).await?;
        let Some(Votes { subject: Subject::Run(run), promises, .. }) = votes else { return Ok(()) };
        let run = self.verifier.take_over(*run, promises, silent, &self.certified_world().await)?;
        let held = HeldRun::take_regardless(self, run)?;
        warn!(run = %held.run().id, worklet = %held.run().plan.name, "took the run over, as its witness");
        let broadcast = self.begin_epoch(held).await?;
        self.witnessed.note_confirmed(record.summary.id);
        let manager = self.clone();
        self.env.spawn("telling of a takeover", async move { manager.push(&broadcast).await });
        Ok(())
    }

    /// The promises for an operator's resolution of a run with witnesses, and the latest trail that those have.
    pub(in crate::runs) async fn promises_for(
        self: &Arc<Self>,
        run: Run,
        resolution: &Resolution,
        signed: &Signed,
    ) -> Result<(Run, Vec<Signed>), NotTaken> {
        self.verifier.resolution(&run, signed, &self.name, self.env.now())?;
        let ballot =
            Ballot { epoch: resolution.at.as_millis(), taker: self.name.clone(), resolution: Some(signed.clone()) };
        let bytes = run.envelope().encode();
        let votes = self.gather_votes(Subject::Run(run.into()), bytes, ballot).await;
        match votes.shortfall() {
            None => Ok((votes.subject.run().clone(), votes.promises)),
            Some(why) => Err(Reason::Unauthorized
                .because(format!(
                    "{why}. With --force the run goes on without its witnesses: the host that had it is then not fenced \
                     off, so a change may be made twice, the run may end in two ways, and nothing takes it over again"
                ))
                .into()),
        }
    }
}
