//! Operators who follow streams. Every host taps its graph for them, and the host that they talk to keeps what comes.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::{sync::Notify, time::Instant};
use wvm_fleet::{Found, Sort};
use wvm_gauges::{Source, Tap};
use wvm_jacket::{Expression, Vocabulary};
use wvm_protocol::{
    Delivery, Subscribe,
    peer::{self, ForOperator, Tapped, Tapping},
};
use wvm_types::{Identity, Name, Span, limits, text::hint, to_json};
use wvm_worklet::Reason;

use super::GraphQueue;
use crate::{Basics, Deployments, Env, Gathered, Names, Peers, QUESTION, runs::NotTaken};

/// A subscription lasts this long after its last request, and a tap after its last renewal.
const LEASE: Span = Span::seconds(15);
const RENEW: Duration = Duration::from_secs(5);

struct Subscriber {
    reader: Name,
    waiting: VecDeque<Vec<u8>>,
    bytes: usize,
    dropped: u64,
    problems: BTreeSet<String>,
    arrived: Arc<Notify>,
    asked: Instant,
}

pub struct Subscribers {
    env: Arc<Env>,
    /// This host.
    name: Name,
    peers: Arc<Peers>,
    graph: GraphQueue,
    deployments: Arc<Deployments>,
    names: Arc<Names>,
    by_id: Mutex<HashMap<String, Subscriber>>,
}

fn condition(wish: &Subscribe) -> Result<Option<Expression>, NotTaken> {
    let when = wish.when.as_ref().map(|when| Expression::parse(when, &Vocabulary::default().with(&["event", "now"])));
    Ok(when.transpose().map_err(|why| Reason::Malformed.because(why))?)
}

impl Subscribers {
    pub(crate) fn new(basics: &Basics, deployments: Arc<Deployments>, names: Arc<Names>) -> Arc<Self> {
        Arc::new(Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            peers: basics.peers.clone(),
            graph: basics.graph.clone(),
            by_id: Mutex::default(),
            deployments,
            names,
        })
    }

    /// A subscriber that is slow loses its oldest events, and is told how many.
    pub(super) fn give(&self, id: &str, event: &Value) {
        let mut all = self.by_id.lock();
        let Some(it) = all.get_mut(id) else { return };
        let json = to_json(event);
        it.bytes += json.len();
        it.waiting.push_back(json);
        while it.bytes > limits::SUBSCRIBER_BYTES
            && let Some(oldest) = it.waiting.pop_front()
        {
            (it.bytes, it.dropped) = (it.bytes - oldest.len(), it.dropped + 1);
        }
        it.arrived.notify_one();
    }

    /// What has come, once something has or the wait is over.
    pub async fn collect(&self, id: &str, reader: &Name, wait: Duration) -> Option<Delivery> {
        let take = || {
            let mut all = self.by_id.lock();
            let it = all.get_mut(id).filter(|it| it.reader == *reader)?;
            let events = it.waiting.drain(..).filter_map(|json| serde_json::from_slice(&json).ok()).collect();
            (it.bytes, it.asked) = (0, Instant::now());
            Some((
                Delivery {
                    id: Some(id.into()),
                    events,
                    dropped: std::mem::take(&mut it.dropped),
                    problems: std::mem::take(&mut it.problems).into_iter().collect(),
                    unreachable: Vec::new(),
                },
                it.arrived.clone(),
            ))
        };
        let (delivery, arrived) = take()?;
        if !delivery.events.is_empty() || !delivery.problems.is_empty() {
            return Some(delivery);
        }
        drop(tokio::time::timeout(wait.min(2 * RENEW), arrived.notified()).await);
        take().map(|(delivery, _)| delivery)
    }

    pub async fn subscribe(self: Arc<Self>, reader: Arc<Identity>, mut wish: Subscribe) -> Result<Delivery, NotTaken> {
        if wish.from.is_empty() {
            wish.from = self.sources_for(condition(&wish)?).into();
        }
        wish.from
            .iter()
            .try_for_each(|source| self.check_source(source, wish.follow))
            .map_err(|why| Reason::Malformed.because(why))?;
        let (id, follows) = (self.env.new_id(), wish.follow);
        let tapping = Tapping { id: id.clone(), wish };
        if follows {
            let (waiting, problems, arrived) = Default::default();
            let subscriber = Subscriber {
                reader: reader.name.clone(),
                waiting,
                bytes: 0,
                dropped: 0,
                problems,
                arrived,
                asked: Instant::now(),
            };
            self.by_id.lock().insert(id.clone(), subscriber);
        }
        let here = self
            .tap(reader.clone(), tapping.clone(), self.name.clone())
            .await
            .inspect_err(|_| drop(self.by_id.lock().remove(&id)))?;
        let Gathered { answers, unreachable } =
            self.peers.gather(peer::TAP.json(&ForOperator::new(&reader, &tapping)), QUESTION).await;
        let current = [here].into_iter().chain(answers.into_values()).flat_map(|it| it.current);
        let events: Vec<_> = current.filter_map(|event| Deserialize::deserialize(&*event).ok()).collect();
        if follows {
            self.env.spawn(
                "a subscription",
                self.clone()
                    .keep_tapping(reader, Tapping { wish: Subscribe { current: false, ..tapping.wish }, ..tapping }),
            );
        }
        Ok(Delivery { id: follows.then_some(id), events, dropped: 0, problems: Vec::new(), unreachable })
    }

    /// Each probe and stream, with the type of its own events.
    fn parts(&self) -> Vec<(Source, String)> {
        let (deployed, mut parts) = (self.deployments.by_name(), Vec::new());
        for gauge in deployed.values().filter_map(|it| it.gauge.as_ref()) {
            let ids = gauge.source_ids();
            parts.extend(
                ids.map(|id| (Source::Part(Some(gauge.name.clone()), id.clone()), format!("{}.{id}", gauge.name))),
            );
        }
        parts
    }

    /// Where the events come from that a subscriber can mean who names no source.
    fn sources_for(&self, when: Option<Expression>) -> Vec<Source> {
        let kind = when.as_ref().and_then(|when| when.demands(&["event", "type"]));
        let parts = self.parts().into_iter().filter(|(_, its)| Some(its.as_str()) == kind);
        parts.map(|(source, _)| source).chain([Source::Alerts, Source::Events]).collect()
    }

    /// A name that finds nothing may yet, so it can be followed.
    fn check_source(&self, source: &Source, follows: bool) -> Result<(), String> {
        if let Source::Named(query) = source {
            let has_streams = |found: Vec<Found>| found.iter().any(|it| it.entry.kind == Sort::Stream).then_some(());
            let found = self.names.tree().find(query).and_then(|found| {
                has_streams(found).ok_or(format!("{query} finds no probe or stream: try `wvm ls {query}`"))
            });
            return found.or_else(|why| if follows { Ok(()) } else { Err(why) });
        }
        let parts = self.parts().into_iter().map(|(source, _)| source.to_string());
        let (known, wanted): (Vec<String>, _) =
            (parts.chain(["alerts".into(), "events".into(), "messages".into()]).collect(), source.to_string());
        known
            .contains(&wanted)
            .then_some(())
            .ok_or_else(|| format!("there is no source `{wanted}`: {}", hint(&wanted, &known)))
    }

    async fn keep_tapping(self: Arc<Self>, reader: Arc<Identity>, tapping: Tapping) {
        let mut known = BTreeSet::new();
        loop {
            tokio::time::sleep(RENEW).await;
            self.by_id.lock().retain(|_, it| it.asked.elapsed() < LEASE.duration());
            if !self.by_id.lock().contains_key(&tapping.id) {
                return;
            }
            let here = self.tap(reader.clone(), tapping.clone(), self.name.clone()).await;
            let Gathered { answers, unreachable } =
                self.peers.gather(peer::TAP.json(&ForOperator::new(&reader, &tapping)), QUESTION).await;
            let mut problems = BTreeSet::from_iter(unreachable.iter().map(|host| format!("{host} does not answer")));
            for Tapped { host, is_new, error, .. } in answers.into_values().chain(here) {
                problems.extend(
                    is_new.then(|| format!("{host} is heard from now on, and its events until now were missed")),
                );
                problems.extend(error.map(|why| format!("{host} sets events aside: {why}")));
            }
            if let Some(it) = self.by_id.lock().get_mut(&tapping.id) {
                it.problems.extend(problems.difference(&known).cloned());
                it.arrived.notify_one();
            }
            known = problems;
        }
    }

    /// Taps this host's graph for a subscriber of the host `via`, and gives how things stand if that is asked for.
    pub async fn tap(
        &self,
        reader: Arc<Identity>,
        Tapping { id, wish }: Tapping,
        via: Name,
    ) -> Result<Tapped, NotTaken> {
        let (when, host) = (condition(&wish)?, self.name.clone());
        let tap = Tap { id, via, reader, from: wish.from.to_vec(), when };
        let tapped = self.graph.act(move |engine| {
            let mut bytes = 0;
            let mut current = if wish.current { engine.graph.current(&tap, &engine.host) } else { Vec::new() };
            let overflows = |event| {
                bytes += to_json(event).len();
                bytes > limits::PAGE_BYTES
            };
            if current.iter().any(overflows) {
                return Err(Reason::TooLarge
                    .because(format!("that is over {}: narrow it with a condition", limits::size(limits::PAGE_BYTES)))
                    .into());
            }
            if wish.follow && engine.taps.len() >= limits::SUBSCRIBERS && !engine.taps.contains_key(&tap.id) {
                return Err(NotTaken::Busy(format!("the fleet has its limit of {} subscribers", limits::SUBSCRIBERS)));
            }
            let error = engine.graph.error_of(&tap);
            let is_new =
                wish.follow && engine.taps.insert(tap.id.clone(), (tap, engine.host.clock.now + LEASE)).is_none();
            if is_new {
                engine.rebuild();
            }
            current.sort_by(|a, b| a["id"].as_str().cmp(&b["id"].as_str()));
            Ok(Tapped { host, current, is_new, error })
        });
        tapped.await?
    }
}
