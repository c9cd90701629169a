//! Reads the hosts' disks: after each commit, and once the storm is over.

use anyhow::{Context as _, Result};
use wvm_store::{MemoryDisk, StoredCustody};
use wvm_types::{RunId, Span};
use wvm_worklet::{Run, Status, custody::Phase, topics};

use crate::{
    cast::number,
    ledger::{Breach, Check, copy_of},
    sim::Sim,
};

impl Sim {
    /// Holds what a host has on disk under a custody's key against the ledger.
    pub fn observe(&self, host: usize, disk: &MemoryDisk, key: String) -> Result<()> {
        let stored = disk.read(|journal| journal.custody(&key))?.transpose()?.filter(|it| !it.is_restored);
        let Some(StoredCustody { envelope, branch, resident, phase, waiting_for, .. }) = stored else {
            // A run that ends on its origin is released with no commit between.
            if let Some((_, envelope)) = disk.read(|journal| {
                journal.run_update(key[..key.find('/').unwrap_or(0)].parse().map_err(anyhow::Error::msg)?)
            })? {
                self.ledger.lock().note_witnessed(&self.cast.verifier.open_envelope(envelope)?);
            }
            self.ledger.lock().release(&(host, key));
            return Ok(());
        };
        tracing::info!("has {key} with {} entries, waiting for {waiting_for:?}", envelope.trail.len());
        let known = self.ledger.lock().held.get(&(host, key.clone())).cloned();
        let run = match known.filter(|run| run.envelope().trail == envelope.trail) {
            Some(run) => run,
            None => {
                let run = self.cast.verifier.open_envelope(envelope)?;
                resident.into_iter().fold(branch.into_iter().fold(run, Run::into_clone), Run::into_resident)
            }
        };
        {
            let mut ledger = self.ledger.lock();
            ledger.note_story(&(self.now(), host, &key, run.point()));
            ledger.hold((host, key), &run, &phase);
        }
        self.ask_people(&run);
        if matches!(phase, Phase::Sending(_)) && run.resident().is_none() {
            self.lie(host, &run);
            self.forge_step(host, &run);
        }
        Ok(())
    }

    /// What has yet to come right. Once nothing has, it also judges the final reports.
    pub fn audit(&self) -> Result<Option<Breach>> {
        let unsettled = [
            Self::find_unended,
            Self::find_lost_run,
            Self::find_open_record,
            Self::find_lost_event,
            Self::find_stale_map,
        ];
        for find in unsettled {
            if let Some(breach) = find(self)? {
                return Ok(Some(breach));
            }
        }
        if let Some(breach) = self.find_disagreement() {
            return Ok(Some(breach));
        }
        self.check_reports().map(|()| None)
    }

    /// Each run has ended, or never expires and says what it waits for.
    fn find_unended(&self) -> Result<Option<Breach>> {
        let ledger = self.ledger.lock();
        for ((host, key), run) in &ledger.held {
            let stored = self.fleet.disk(self.name(*host))?.read(|journal| journal.custody(key))?;
            let StoredCustody { waiting_for, phase, .. } = stored.context("a custody has vanished")??;
            // A report waits long for a host that is lost, and an effect for a majority that is. What a run has left
            // behind then waits for it, and a run whose resolution was forced is not taken over.
            let is_reporting = matches!(phase, Phase::Reporting { .. });
            let is_blocked = is_reporting || !ledger.has_majority(run.witnesses()) || !ledger.forced.is_empty();
            if ledger.has_had_a_disaster() && is_blocked {
                continue;
            }
            // One that never expires is given as long as the others to end.
            let is_endless =
                run.last_moment() > self.now() + Span::days(1) && self.now() > run.launched + Span::minutes(2);
            if !is_endless || waiting_for.is_none() {
                let why = format!("{} is still on h{host}, waiting for {waiting_for:?}", copy_of(run));
                return Ok(Some((Check::EndsOrExplains, why)));
            }
        }
        Ok(None)
    }

    /// Each run is in some host's custody, or its origin has its final report.
    fn find_lost_run(&self) -> Result<Option<Breach>> {
        let ledger = self.ledger.lock();
        let is_held = |id: &RunId| ledger.held.values().any(|run| run.id == *id && run.is_whole());
        let is_out_of_reach =
            |id: &RunId| ledger.has_had_a_disaster() && (ledger.forced.contains(id) || !ledger.can_end(*id));
        for (id, origin) in &ledger.launched {
            if is_held(id) || ledger.is_destroyed(*origin) || is_out_of_reach(id) {
                continue;
            }
            let update = self.fleet.disk(self.name(*origin))?.read(|journal| journal.run_update(*id))?;
            let run = update.map(|(_, envelope)| self.cast.verifier.open_envelope(envelope)).transpose()?;
            if run.is_none_or(|run| run.verdict().is_none()) {
                return Ok(Some((Check::NothingLost, format!("no host has run {id}, and its origin has no report"))));
            }
        }
        Ok(None)
    }

    fn check_reports(&self) -> Result<()> {
        let mut ledger = self.ledger.lock();
        for host in 0..self.cast.hosts.len() {
            let disk = self.fleet.disk(self.name(host))?;
            for summary in disk.read(|journal| journal.runs(&wvm_store::RunFilter::default(), None, 1000))? {
                let Some((situation, envelope)) = disk.read(|journal| journal.run_update(summary.id))? else {
                    continue;
                };
                let run = self.cast.verifier.open_envelope(envelope)?;
                ledger.note_witnessed(&run);
                if number(&run.origin) != Some(host) && !run.is_witnessed() || run.verdict().is_none() {
                    continue;
                }
                let report = run.report(&situation);
                let is_at_home = run.parent().is_none() && number(&run.origin) == Some(host);
                ledger.counts.note_if(is_at_home, &format!("runs that ended as {}", report.status));
                if report.status != Status::Succeeded && !ledger.resolved.contains(&run.id) {
                    ledger.check_report(&run, &report);
                }
            }
        }
        ledger.check_fleet_lock();
        Ok(())
    }

    /// Every host has each cancellation that was acknowledged, and the same deployments, bindings and broadcasts.
    fn find_stale_map(&self) -> Result<Option<Breach>> {
        let mut first = None;
        for host in 0..self.cast.hosts.len() {
            let Some(node) = self.fleet.node(self.name(host)) else { continue };
            // A cancellation goes with the only host that had it.
            let ledger = self.ledger.lock();
            for run in ledger.cancelled.iter().filter(|_| !ledger.has_had_a_disaster()) {
                if node.journal().read(|journal| journal.first_record(&topics::run(*run), topics::CANCEL))?.is_none() {
                    return Ok(Some((Check::MapsAgree, format!("h{host} lacks the cancellation of {run}"))));
                }
            }
            let summaries = node.replicated_map().summaries()?;
            let expected = first.get_or_insert_with(|| summaries.clone());
            if let Some((collection, _)) = summaries.iter().find(|(name, digest)| expected[*name] != **digest) {
                return Ok(Some((Check::MapsAgree, format!("h0 and h{host} have different {collection}"))));
            }
        }
        Ok(None)
    }

    /// Every host has each other's latest record, and believes it to be up if and only if it is, and has no doubt of that.
    pub fn find_disagreement(&self) -> Option<Breach> {
        let lost = self.ledger.lock().lost.clone();
        let nodes = Vec::from_iter((0..self.cast.hosts.len()).map(|host| self.fleet.node(self.name(host))));
        let own_record = |host: usize| Some(nodes[host].as_ref()?.members().table().get(self.name(host))?.record);
        let records = Vec::from_iter((0..nodes.len()).map(own_record));
        for (host, node) in nodes.iter().enumerate().filter(|(host, _)| !lost.contains(host)) {
            let Some(node) = node else { return Some((Check::MembersAgree, format!("h{host} has not come back"))) };
            for (other, record) in records.iter().enumerate() {
                let believed = node.members().table().get(self.name(other));
                if node.members().table().is_suspect(self.name(other)) {
                    return Some((Check::MembersAgree, format!("h{host} still suspects h{other}")));
                }
                let (is_right, truth) = match record {
                    Some(record) => {
                        (believed.is_some_and(|it| it.alive && it.record == *record), "up, by its latest record")
                    }
                    None => (believed.is_none_or(|it| !it.alive), "down"),
                };
                if !is_right {
                    return Some((Check::MembersAgree, format!("h{host} does not know that h{other} is {truth}")));
                }
            }
        }
        None
    }
}
