//! The probes that run on this host: starting them, switching them, and what they have seen.

use std::{collections::VecDeque, sync::Arc};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use wvm_gauges::{Gauge, Probe, Signal};
use wvm_protocol::ProbeStatus;
use wvm_types::{Event, Name, Time};

use super::{EngineParts, sampler::Sampler};
use crate::{deployments::Deployed, env::OwnedTask};

const ASKS: usize = 16;

pub(super) type Ask = oneshot::Sender<Result<Vec<Signal>, String>>;

/// A probe's state and its latest samples, which are not worth a write each.
#[derive(Default)]
pub(super) struct Readings {
    pub status: ProbeStatus,
    pub samples: VecDeque<Vec<u8>>,
}

/// A probe that is running.
pub struct RunningProbe {
    readings: Arc<Mutex<Readings>>,
    on_until: watch::Sender<Time>,
    asks: mpsc::Sender<Ask>,
    _task: OwnedTask,
}

impl RunningProbe {
    pub fn start_all(parts: &Arc<EngineParts>, deployed: &Arc<Deployed>) -> Vec<Self> {
        let (warming, modules) = (parts.clone(), deployed.modules.clone());
        parts.env.spawn("fetching a gauge's modules", async move { warming.modules.prefetch(&modules, &[]).await });
        let start = |(gauge, index): (&Arc<Gauge>, usize)| {
            let (readings, (on_until, switch), (asks, asked)) =
                (Arc::<Mutex<Readings>>::default(), watch::channel(Time::default()), mpsc::channel(ASKS));
            let (parts, deployed, gauge, shared) = (parts.clone(), deployed.clone(), gauge.clone(), readings.clone());
            let task = parts.clone().env.spawn_owned("a probe", async move {
                let (probe, gauge) = (&gauge.probes[index], &gauge.name);
                Sampler::new(&parts, &deployed, gauge, probe, &shared).run(switch, asked).await;
            });
            Self { readings, on_until, asks, _task: task }
        };
        deployed
            .gauge
            .iter()
            .flat_map(|gauge| (0..gauge.probes.len()).map(move |index| (gauge, index)))
            .map(start)
            .collect()
    }

    pub fn keep_on(&self, until: Time) {
        self.on_until.send_if_modified(|known| std::mem::replace(known, until) != until);
    }

    pub fn status(&self, gauge: &Name, probe: &Probe, now: Time) -> ProbeStatus {
        let types = [format!("{gauge}.{}", probe.id)].into_iter().chain(probe.emits.clone()).collect();
        let active = now < *self.on_until.borrow();
        ProbeStatus { active, switched_off: probe.is_active && !active, types, ..self.readings.lock().status.clone() }
    }

    pub fn samples(&self) -> Vec<Event> {
        self.readings.lock().samples.iter().filter_map(|json| serde_json::from_slice(json).ok()).collect()
    }

    /// Takes a sample now, whether the probe is on or not.
    pub fn ask(&self) -> impl Future<Output = Result<Vec<Signal>>> + use<> {
        let (reply, answer) = oneshot::channel();
        let asked = self.asks.try_send(reply).ok();
        async move {
            asked.and(answer.await.ok()).context("the probe is busy, or was replaced")?.map_err(anyhow::Error::msg)
        }
    }
}
