//! Finds runs wherever in the fleet they are. No host has them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt as _, stream};
use http::StatusCode;
use tokio::time::{Instant, timeout_at};
use tracing::error;
use wvm_fleet::Member;
use wvm_protocol::{
    Binary, Cursor, PageQuery, Runs, Statuses,
    peer::{self, ListedRun},
    witness,
};
use wvm_store::{Ended, RunFilter, RunSummary, RunUpdate, Unfinished};
use wvm_types::{Name, RunId, limits, text::join};
use wvm_worklet::{Rank, Report, Run, Situation, Stage, Status, wire::Envelope};

use super::RunManager;
use crate::{Gathered, QUESTION};

/// How many hand-overs are followed one by one before every host is asked.
const FOLLOW: usize = 8;
/// How often a run that is being watched is looked for, in case no update of it comes here.
const LOOK_AGAIN: Duration = Duration::from_millis(400);
/// How many holders of a lock are named to a run that waits for it.
const HOLDERS_NAMED: usize = 3;

/// A verified run, and what its custodian last said.
pub struct Found {
    pub(super) run: Run,
    situation: Situation,
    /// Whether the host that had it last does not answer, or has lost it.
    pub(super) is_stranded: bool,
    /// Whether that host has said that it has lost it.
    pub(super) is_lost: bool,
}

impl Found {
    fn new(run: Run, situation: Situation) -> Self {
        Self { run, situation, is_stranded: false, is_lost: false }
    }

    /// Puts a run that has not ended in doubt, since no host that answers has it.
    fn strand(&mut self, waiting_for: String) {
        if self.run.verdict().is_none() {
            self.is_stranded = true;
            self.situation.in_doubt = true;
            self.situation.waiting_for = Some(waiting_for);
        }
    }

    fn strand_with_silent_custodian(&mut self) {
        let taker = if self.run.is_witnessed() { ", or for its witnesses to take it over" } else { "" };
        self.strand(format!("{}, which had it last and does not answer{taker}", self.situation.custodian));
    }

    /// Adds the holders to the lock that it waits for. They are not stored with it, or each change of holder would cost
    /// a commit for every run in the queue.
    fn name_holders(&mut self, holders: &BTreeSet<RunId>) {
        self.situation.waiting_for.get_or_insert_default().push_str(&holders_clause(holders));
    }

    pub(super) fn rank(&self) -> Rank {
        self.run.rank(&self.situation)
    }

    /// Whether it is a child that its parent may since have sent back to undo.
    fn is_revocable(&self) -> bool {
        self.run.parent().is_some() && self.run.verdict() == Some(Status::Succeeded)
    }

    pub fn update(&self) -> RunUpdate {
        RunUpdate::of(&self.run, &self.situation)
    }

    pub fn report(&self, with_receipt: bool) -> Report {
        let receipt = with_receipt.then(|| self.run.envelope().encode().into());
        Report { receipt, ..self.run.report(&self.situation) }
    }
}

/// What follows the name of a lock that a run waits for.
pub(super) fn holders_clause(holders: &BTreeSet<RunId>) -> String {
    let named = join(holders.iter().take(HOLDERS_NAMED), ", ");
    match holders.len() {
        0 => String::new(),
        1 => format!(", which run {named} holds"),
        2..=HOLDERS_NAMED => format!(", which runs {named} hold"),
        count => format!(", which runs {named} and {} more hold", count - HOLDERS_NAMED),
    }
}

/// Whether a query asks how runs stand or where they have been, which a host that has passed a run on cannot say.
fn is_by_state(query: &PageQuery) -> bool {
    query.unfinished || query.status.is_some() || query.host.is_some()
}

/// Of two that rank alike the second is taken, as the fresher word.
fn later(a: Option<Found>, b: Option<Found>) -> Option<Found> {
    a.into_iter().chain(b).max_by_key(Found::rank)
}

impl RunManager {
    /// What this host knows of a run.
    pub fn known(&self, id: RunId) -> Result<Option<Found>> {
        let epoch = self.epoch(id)?;
        Ok(self.latest(id)?.filter(|found| found.run.epoch() >= epoch))
    }

    /// The latest that this host knows of a run, even if an operator has ended that epoch.
    fn latest(&self, id: RunId) -> Result<Option<Found>> {
        let shown = self.active.handle(id).latest();
        let open = |(situation, envelope): (Situation, Envelope)| {
            anyhow::Ok(Found::new(self.verifier.open_envelope(envelope)?, situation))
        };
        let is_final = shown.as_ref().is_some_and(|update| update.summary.is_final());
        let shown =
            shown.map(|update| open((update.situation.clone(), update.envelope.whole().clone()))).transpose()?;
        if is_final {
            return Ok(shown);
        }
        let mut found = later(self.journal.read(|journal| journal.run_update(id))?.map(open).transpose()?, shown);
        if let Some(found) = &mut found
            && found.situation.custodian == self.name
            && found.run.verdict().is_none()
        {
            if self.journal.read(|journal| journal.has_lost_custody(id))? {
                found.strand(format!("`wvm resolve`, since its record on {} was damaged", self.name));
            } else if let Some(lock) = found.run.awaited_lock(&found.situation) {
                found.name_holders(&self.locks.holders(&lock));
            }
        }
        Ok(found)
    }

    fn read_found(&self, id: RunId, framed: Result<Binary, String>) -> Option<Found> {
        let (run, situation) = self.open_update(&framed.ok()?.0).ok()?;
        (run.id == id).then(|| Found::new(run, situation))
    }

    pub(super) async fn known_to(&self, host: &Name, id: RunId) -> Option<Found> {
        if *host == self.name {
            return self.known(id).inspect_err(|why| error!(run = %id, "{why:#}")).ok()?;
        }
        self.read_found(id, self.peers.ask(host, peer::RUN.at(id), QUESTION).await)
    }

    /// What is known of a run apart from this host's own copy: by its origin, or if that is here by all the others.
    pub(super) async fn known_elsewhere(&self, Run { id, origin, .. }: &Run) -> Option<Found> {
        if *origin != self.name {
            return self.known_to(origin, *id).await;
        }
        self.known_to_others(*id).await
    }

    pub(super) async fn known_to_others(&self, id: RunId) -> Option<Found> {
        let answers = self.peers.ask_all(peer::RUN.at(id), QUESTION).await;
        answers.into_values().map(|framed| self.read_found(id, framed)).fold(None, later)
    }

    /// Puts a run in doubt if the host that took it answers, and knows nothing of it: that host's journal has lost it.
    async fn note_if_lost(&self, found: &mut Found) {
        let custodian = &found.situation.custodian;
        let id = found.run.id;
        let is_lost = match *custodian == self.name {
            _ if found.run.verdict().is_some() => false,
            true => matches!(self.known(id), Ok(None)),
            false => {
                let reply = self.peers.request(custodian, peer::RUN.at(id), QUESTION).await;
                reply.is_ok_and(|reply| reply.status == StatusCode::NOT_FOUND)
            }
        };
        if is_lost {
            found.strand(format!("`wvm resolve`, since {custodian} had it last and has lost it"));
            found.is_lost = true;
        }
    }

    /// The latest that any host which answers knows of a run.
    pub async fn find(&self, id: RunId) -> Result<Option<Found>> {
        let mut best = self.known(id)?;
        for _ in 0..FOLLOW {
            if let Some(origin) = best.as_ref().filter(|it| it.is_revocable()).map(|it| it.run.origin.clone()) {
                best = later(best, self.known_to(&origin, id).await);
            }
            let Some(found) = &best else { break };
            if found.run.verdict().is_some() {
                return Ok(best);
            }
            let custodian = found.situation.custodian.clone();
            let Some(theirs) = self.known_to(&custodian, id).await else { break };
            let is_there = theirs.situation.custodian == custodian;
            best = later(best, Some(theirs));
            if is_there {
                return Ok(best);
            }
        }
        let answers = self.peers.ask_all(peer::RUN.at(id), QUESTION).await;
        let mut silent = Vec::new();
        for (host, framed) in answers {
            silent.extend(framed.is_err().then_some(host));
            best = later(best, self.read_found(id, framed));
        }
        if let Some(found) = best.as_mut().filter(|it| silent.contains(&it.situation.custodian)) {
            found.strand_with_silent_custodian();
        }
        // A host that hangs would cost a second timeout, so only one that has just answered is asked again.
        let is_asked_again = |host: &Name| *host == self.name || self.peers.is_live(host);
        if let Some(found) = best.as_mut().filter(|it| is_asked_again(&it.situation.custodian)) {
            self.note_if_lost(found).await;
        }
        Ok(best)
    }

    /// Answers [`witness::COPY`].
    pub fn known_as_witness(&self, id: RunId) -> Result<Option<Found>> {
        let Some(run) = self.witnessed_run(id)? else { return Ok(None) };
        // With the earliest stage, the word of any host that has held the same trail outranks this one.
        let custodian = run.last_hop().clone();
        let situation = Situation { stage: Stage::Leaving, custodian, in_doubt: false, waiting_for: None };
        Ok(Some(Found::new(run, situation)))
    }

    /// Looks for a run that [`RunManager::find`] has missed. Its witnesses list it only once they have noticed its loss.
    async fn find_at_witnesses(&self, id: RunId) -> Result<Option<Found>> {
        let gathered = self.peers.gather_from(|member| member.alive, witness::COPY.at(id), QUESTION).await;
        let copies = gathered.answers.into_values().map(|framed| self.read_found(id, Ok(framed)));
        let mut best = copies.fold(self.known_as_witness(id)?, later);
        if let Some(found) = &mut best {
            found.strand("its witnesses to take it over, since no other host that answers has it".into());
        }
        Ok(best)
    }

    /// A run once it has ended or its trail is longer than `after`, or else as it stands at `until`.
    pub async fn watch(&self, id: RunId, after: Option<usize>, until: Instant) -> Result<Option<Found>> {
        let handle = self.active.handle(id);
        let mut update = handle.update.subscribe();
        let is_awaited =
            |it: &Found| it.run.verdict().is_some() || after.is_some_and(|after| it.run.visits().count() > after);
        let mut found = self.known(id)?;
        loop {
            // Updates come to the origin by themselves, so there a quick run needs no search.
            if found.as_ref().is_some_and(|found| found.run.origin == self.name && !is_awaited(found)) {
                let look_at = until.min(Instant::now() + LOOK_AGAIN);
                while !found.as_ref().is_some_and(is_awaited) && timeout_at(look_at, update.changed()).await.is_ok() {
                    if after.is_some() || handle.latest().is_some_and(|update| update.summary.is_final()) {
                        found = self.known(id)?;
                    }
                }
            }
            if !found.as_ref().is_some_and(|it| is_awaited(it) && !it.is_revocable()) {
                found = later(found, self.find(id).await?);
            }
            if found.is_none() {
                found = self.find_at_witnesses(id).await?;
            }
            match &found {
                Some(it) if is_awaited(it) || Instant::now() >= until => return Ok(found),
                Some(it) if it.run.origin != self.name => {
                    drop(timeout_at(until.min(Instant::now() + LOOK_AGAIN), update.changed()).await)
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    /// This host's part of a page, and one more to show whether there is another.
    pub async fn summaries(&self, query: &PageQuery) -> Result<Vec<ListedRun>> {
        let before = query.before.map(|Cursor(time, id)| (time, id));
        let count = query.count() + 1;
        let statuses = query.status.clone().map_or(Status::ALL.to_vec(), |Statuses(wanted)| wanted);
        let mut filter = RunFilter {
            name: query.name.clone(),
            name_part: query.name_part.clone(),
            since: query.since,
            ..RunFilter::default()
        };
        if query.unfinished || is_by_state(query) && statuses.iter().any(|status| !status.is_final()) {
            filter.unfinished = Some(Unfinished { origin: self.name.clone(), others: self.stranded_runs()? });
        }
        if !query.unfinished && is_by_state(query) && statuses.iter().any(|status| status.is_final()) {
            filter.ended = Some(Ended { statuses, host: query.host.clone() });
        }
        let page = self.journal.scan(move |journal| journal.runs(&filter, before, count)).await?;
        let listed = |RunSummary { id, name, launched, rank, over }| ListedRun { id, name, launched, rank, over };
        Ok(page.into_iter().map(listed).collect())
    }

    /// A host of release 0.1 is asked without the filters that it lacks, so its part has runs that do not match.
    async fn summaries_of_others(&self, query: &PageQuery) -> Gathered<Vec<ListedRun>> {
        let is_released = |member: &Member| member.flags.incarnation.is_none();
        let (mut all, released) = tokio::join!(
            self.peers.gather_from(|member| !is_released(member), peer::RUNS.query(query), QUESTION),
            self.peers.gather_from(is_released, peer::RUNS.query(&query.as_released()), QUESTION),
        );
        all.answers.extend(released.answers);
        all.unreachable.extend(released.unreachable);
        all
    }

    /// A page of the whole fleet's runs, each from the host that knows the most of it.
    pub async fn page<T>(&self, query: &PageQuery, show: impl Fn(&Found) -> Option<T>) -> Result<Runs<T>> {
        let Gathered { answers, mut unreachable } = self.summaries_of_others(query).await;
        let mut best = BTreeMap::<RunId, (ListedRun, Name)>::new();
        for (host, summaries) in [(self.name.clone(), self.summaries(query).await?)].into_iter().chain(answers) {
            for summary in summaries {
                if best.get(&summary.id).is_none_or(|(known, _)| summary.rank > known.rank) {
                    best.insert(summary.id, (summary, host.clone()));
                }
            }
        }
        let mut listed: Vec<(Cursor, Name)> =
            best.into_values().map(|(it, host)| (Cursor(it.launched, it.id), host)).collect();
        listed.sort_by(|a, b| b.cmp(a));
        let total = listed.len();
        listed.truncate(query.count());
        let silent = &unreachable.clone();
        let fetch = |(cursor, host): (Cursor, Name)| async move {
            let mut found = self.known_to(&host, cursor.1).await;
            let is_hearsay = |it: &&mut Found| it.situation.custodian != host && it.run.verdict().is_none();
            match found.as_mut().filter(is_hearsay) {
                None => {}
                // A host that has passed a run on leaves it out of this list, and may know more than the origin does.
                Some(_) if is_by_state(query) => found = later(found, self.find(cursor.1).await?),
                Some(it) if silent.contains(&it.situation.custodian) => it.strand_with_silent_custodian(),
                Some(it) => self.note_if_lost(it).await,
            }
            anyhow::Ok((cursor, found, host))
        };
        let mut fetched = pin!(stream::iter(listed).map(fetch).buffered(16));
        let (mut runs, mut bytes, mut seen, mut last) = (Vec::new(), 0, 0, None);
        while bytes < limits::PAGE_BYTES
            && let Some((cursor, found, host)) = fetched.next().await.transpose()?
        {
            (seen, last) = (seen + 1, Some(cursor));
            match found {
                Some(found) => {
                    bytes += found.run.envelope().size();
                    runs.extend(show(&found).filter(|_| !query.unfinished || found.run.verdict().is_none()));
                }
                // This host has just found its own record of the run damaged, and reports that by itself.
                None if host == self.name && self.known(cursor.1).is_ok() => {}
                None if !unreachable.contains(&host) => unreachable.push(host),
                None => {}
            }
        }
        Ok(Runs { runs, unreachable, next: last.filter(|_| seen < total) })
    }
}
