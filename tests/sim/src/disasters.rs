//! Hosts that are lost for good, rebuilt with an empty disk, or restored from a backup, while runs with witnesses are at work.

use anyhow::Result;
use wvm_store::MemoryDisk;
use wvm_types::{Incarnation, Span};

use crate::sim::Sim;

/// What a host's disk is when the host next starts.
pub enum Replacement {
    Empty,
    Backup(MemoryDisk),
}

impl Sim {
    /// One disaster leaves every run its majority. A second may not, and such a run must still break no promise.
    pub fn plan_disasters(&self) {
        let ledger = self.ledger.lock();
        // The checkers of the gauge count on every event that a host has acknowledged.
        let is_spared = ledger.manifest["witnesses"].is_null() || ledger.has_gauge;
        drop(ledger);
        for _ in 0..if is_spared { 0 } else { [0, 1, 1, 1, 2][self.roll(0..5)] } {
            let span = if self.chance(0.7) { Span::seconds(5) } else { self.storm };
            self.within(span, async |sim| sim.strike_a_host());
        }
    }

    fn strike_a_host(&self) -> Result<()> {
        let host = match self.choose_custody() {
            Some((host, _)) if self.chance(0.7) => host,
            _ => self.any_host(),
        };
        match self.roll(0..4) {
            0 | 1 => self.lose(host),
            2 => self.replace_disk(host, Replacement::Empty),
            _ => {
                let backup = MemoryDisk::new()?;
                backup.copy_from(&self.fleet.disk(self.name(host))?)?;
                self.within(Span::seconds(5), async move |sim| sim.replace_disk(host, Replacement::Backup(backup)));
            }
        }
        Ok(())
    }

    /// Stops a host for good.
    pub fn lose(&self, host: usize) {
        tracing::info!("h{host} IS LOST");
        self.count("hosts lost for good");
        self.ledger.lock().lost.insert(host);
        self.fleet.crash(self.name(host));
        self.ledger.lock().forget_host(host);
    }

    fn replace_disk(&self, host: usize, replacement: Replacement) {
        self.replacements.lock().insert(host, replacement);
        self.fleet.crash(self.name(host));
    }

    /// Gives a host that is about to start the disk that a disaster has left it.
    pub fn prepare_disk(&self, host: usize) -> Result<()> {
        let Some(replacement) = self.replacements.lock().remove(&host) else { return Ok(()) };
        let disk = self.fleet.disk(self.name(host))?;
        tracing::info!("h{host} HAS A NEW DISK");
        match replacement {
            Replacement::Empty => {
                self.count("hosts rebuilt");
                disk.erase()?;
            }
            Replacement::Backup(backup) => {
                self.count("hosts restored");
                disk.copy_from(&backup)?;
            }
        }
        let incarnation = Incarnation(self.roll(1..u64::MAX));
        let mut ledger = self.ledger.lock();
        ledger.incarnations.insert(host, incarnation);
        ledger.forget_host(host);
        disk.reincarnate(incarnation)
    }
}
