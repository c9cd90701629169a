//! Lists the fleet's residents, and gets an operator's order to the host that has one.

use std::sync::Arc;

use anyhow::Result;
use tracing::info;
use wvm_protocol::{Resident, ResidentQuery, Residents, peer};
use wvm_store::ResidentRow;
use wvm_types::{Signed, limits, text::join, to_json};
use wvm_worklet::{
    Reason, Refusal, Run,
    custody::{Order, Verb},
    topics::TopicRecord,
};

use super::{NotTaken, RunManager, moves::has_gone};
use crate::{Gathered, QUESTION};

const GOING: usize = 16;

impl RunManager {
    fn describe(&self, stored: ResidentRow) -> Result<Resident> {
        let ResidentRow { id, run, worklet, step, waiting_for, phase, profile, .. } = stored;
        let (rounds, last) = phase.rounds();
        let world = self.world();
        let (paused, _) = Order::standing(id, &world);
        world.check_reads()?;
        let (placement, work) = (phase.placement().cloned().unwrap_or_default(), phase.work());
        Ok(Resident {
            host: self.name.clone(),
            last: last.cloned(),
            name: profile.export.map(|(name, ..)| name),
            may_move: profile.may_move,
            follow: profile.follow,
            moves: placement.moves,
            heeded: placement.heeded,
            error: placement.error,
            messages: self.journal.read(|journal| journal.count_messages(id))?,
            tuple_bytes: work.map_or(0, |work| work.tuple_bytes),
            id,
            run,
            worklet,
            step,
            paused,
            waiting_for,
            rounds,
        })
    }

    /// This host's part of a page, and one more to show whether there is another.
    pub async fn residents_here(&self, query: &ResidentQuery) -> Result<Vec<Resident>> {
        let (run, from, count) = (query.run, query.from, query.count() + 1);
        let stored = self
            .journal
            .scan(move |journal| {
                let mut here = Vec::new();
                // A resident that has gone keeps its row for a moment, so a few more rows are read to fill the page.
                for it in journal.residents(run, from, count + GOING)? {
                    if here.len() < count
                        && !has_gone(journal, it.id, it.phase.placement().map_or(0, |placement| placement.moves))?
                    {
                        here.push(it);
                    }
                }
                Ok(here)
            })
            .await?;
        let mut residents = stored.into_iter().map(|stored| self.describe(stored)).collect::<Result<Vec<_>>>()?;
        for last in residents.iter_mut().filter_map(|resident| resident.last.as_mut()) {
            if to_json(&last.output).len() > limits::PAGE_BYTES / limits::PAGE / 2 {
                last.output = "(too large to list)".into();
            }
        }
        Ok(residents)
    }

    pub async fn residents(&self, query: &ResidentQuery) -> Result<Residents> {
        let Gathered { answers, unreachable } = self.peers.gather(peer::RESIDENTS.query(query), QUESTION).await;
        let mut residents = self.residents_here(query).await?;
        residents.extend(answers.into_values().flatten());
        // Until a host hears that its resident has arrived, it has it too.
        residents.sort_by_key(|resident| (resident.id, std::cmp::Reverse(resident.moves)));
        residents.dedup_by_key(|resident| resident.id);
        let next = residents.get(query.count()).map(|resident| resident.id);
        residents.truncate(query.count());
        Ok(Residents { residents, unreachable, next })
    }

    /// Ends the residents and the children that an earlier epoch left here, if the new one will not come back for them.
    pub(super) async fn dismiss_strays(&self, run: &Run) -> Result<()> {
        if let Some(record) = run.disowning() {
            self.journal.post(record).await?;
        }
        let (id, wanted) = (run.id, run.residents_to_collect());
        let here = self.journal.scan(move |journal| journal.residents(Some(id), None, limits::VISITS)).await?;
        for stray in here.into_iter().filter(|resident| !wanted.contains(&resident.id)) {
            let its = self.journal.read(|journal| journal.custody(&stray.custody_key))?.and_then(Result::ok);
            if its
                .and_then(|it| self.verifier.open_envelope(it.envelope).ok())
                .is_some_and(|it| it.epoch() < run.epoch())
            {
                let order = Order { resident: stray.id, verb: Verb::Cancel, at: self.env.now() };
                self.journal.post(order.topic_record(&self.name, stray.last_moment)).await?;
            }
        }
        Ok(())
    }

    /// Commits an order, if its resident is on this host.
    pub async fn order_here(&self, signed: &Signed) -> Result<Option<Resident>, NotTaken> {
        let (order, signer) = self.trust.open::<Order>(signed).map_err(Refusal::from)?;
        signer.valid_at(self.env.now()).map_err(Refusal::from)?;
        let first = self.journal.read(|journal| journal.residents(None, Some(order.resident), 1))?.pop();
        let Some(stored) = first.filter(|stored| stored.id == order.resident) else { return Ok(None) };
        let TopicRecord { key, body, .. } = order.topic_record(&signer.name, stored.last_moment);
        if !self.write_to(order.resident, None, vec![(key, body)]).await? {
            return Ok(None);
        }
        info!(resident = %order.resident, by = %signer.name, "order: {:?}", order.verb);
        Ok(Some(self.describe(stored)?))
    }

    pub async fn order(self: Arc<Self>, signed: Signed) -> Result<Resident, NotTaken> {
        if let Some(resident) = self.order_here(&signed).await? {
            return Ok(resident);
        }
        let Gathered { answers, unreachable: silent } =
            self.peers.gather(peer::ORDER_RESIDENT.json(&signed), QUESTION).await;
        if let Some(resident) = answers.into_values().flatten().next() {
            return Ok(resident);
        }
        Err(match &silent[..] {
            [] => Reason::Unauthorized.because("no host has that resident: `wvm residents` lists them").into(),
            _ => NotTaken::Busy(format!("no host that answers has that resident, and {} did not", join(silent, ", "))),
        })
    }
}
