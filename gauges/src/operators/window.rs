//! Tumbling and sliding windows. A key keeps figures for each pane, and never its events.

use std::{
    collections::{BTreeMap, VecDeque, vec_deque::Iter},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::json;
use wvm_jacket::Expression;
use wvm_types::{Problems, Span, Time, limits};

use super::{
    Moment, Operator,
    aggregate::{Aggregate, Figures},
};
use crate::{
    Nature, Signal,
    store::{Keyed, Rows, Store},
};

#[derive(Debug)]
pub(crate) struct Windowing {
    pub length: Span,
    pub every: Span,
    aggregates: Vec<(String, Aggregate)>,
}

impl Windowing {
    pub fn compile(
        (length, every): (Span, Option<Span>),
        written: &BTreeMap<String, String>,
        path: &str,
        problems: &mut Problems,
    ) -> Self {
        let (every, shortest, panes) = (every.unwrap_or(length), limits::SHORTEST_PERIOD, limits::PANES);
        if every.min(length) < shortest {
            problems.add(format!("{path}/window"), format!("`window` and `every` are at least {shortest}"));
        } else if length.as_millis() % every.as_millis() != 0 || length.as_millis() / every.as_millis() > panes {
            problems.add(
                format!("{path}/every"),
                format!("`every` must go into `window` a whole number of times, at most {panes}"),
            );
        }
        if !(1..=limits::AGGREGATES).contains(&written.len()) || written.contains_key("key") {
            let why = format!(
                "give from 1 to {} figures other than `key`, as in aggregate = {{ n = \"count()\" }}",
                limits::AGGREGATES
            );
            problems.add(format!("{path}/aggregate"), why);
        }
        let parse = |(name, text): (&String, &String)| {
            Some((name.clone(), problems.take(format!("{path}/aggregate/{name}"), Aggregate::parse(text))?))
        };
        Self { length, every, aggregates: written.iter().filter_map(parse).collect() }
    }

    fn report(&self, key: &str, panes: Iter<'_, Pane>, time: Time, at: &mut Moment<'_>) {
        let (mut data, seconds) = (json!({"key": key}), self.length.duration().as_secs_f64());
        for (index, (name, aggregate)) in self.aggregates.iter().enumerate() {
            data[name] = json!(aggregate.result(panes.clone().map(|pane| &pane.figures[index]), seconds));
        }
        let chain = panes.clone().map(|pane| pane.chain).max().unwrap_or_default();
        at.out.push(at.maker.make(key, (time, chain), Nature::Sample, data));
    }
}

#[derive(Serialize, Deserialize)]
struct Pane {
    end: Time,
    chain: u64,
    figures: Vec<Figures>,
}

#[derive(Default, Serialize, Deserialize)]
struct Panes {
    panes: VecDeque<Pane>,
    /// When it is next reported. The last report is the first that finds it empty.
    due: Option<Time>,
    previous: Vec<Option<f64>>,
}

impl Keyed for Panes {
    fn is_blank(&self) -> bool {
        self.due.is_none()
    }

    fn due(&self) -> Option<Time> {
        self.due
    }
}

pub(super) struct Window {
    windowing: Arc<Windowing>,
    key: Option<Expression>,
    keys: Store<Panes>,
    numbers: Vec<Option<f64>>,
}

impl Window {
    pub fn new(windowing: Arc<Windowing>, key: Option<Expression>) -> Self {
        Self { windowing, key, keys: Store::new('='), numbers: Vec::new() }
    }
}

impl Operator for Window {
    fn observe(&mut self, _: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String> {
        let (Windowing { every, aggregates, .. }, scope) = (&*self.windowing, signal.scope(at.now));
        self.numbers.clear();
        for (_, aggregate) in aggregates {
            self.numbers.push(aggregate.read(&scope)?);
        }
        let end = Time::from_millis(at.now.as_millis() - at.now.as_millis().rem_euclid(every.as_millis())) + *every;
        self.keys.update(&signal.key(self.key.as_ref(), at.now)?, |Panes { panes, due, previous }| {
            if panes.back().is_none_or(|pane| pane.end < end) {
                panes.reserve_exact(1);
                panes.push_back(Pane { end, chain: 0, figures: vec![Figures::default(); aggregates.len()] });
                previous.resize(aggregates.len(), None);
            }
            let Some(pane) = panes.back_mut() else { return };
            (*due, pane.chain) = (due.or(Some(end)), pane.chain.max(signal.chain()));
            for (index, number) in self.numbers.iter().enumerate().filter_map(|(index, it)| Some((index, (*it)?))) {
                aggregates[index].1.add(&mut pane.figures[index], number, &mut previous[index]);
            }
        });
        Ok(())
    }

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        visit(&mut self.keys);
    }

    fn due(&self) -> Option<Time> {
        self.keys.due()
    }

    fn wake(&mut self, at: &mut Moment<'_>) {
        let Windowing { length, every, .. } = *self.windowing;
        while let Some(key) = self.keys.first_due(at.now) {
            self.keys.update(&key, |Panes { panes, due, .. }| {
                // After a pause, only the first report that was missed and the last are worth making.
                let end = due.unwrap_or(at.now);
                let latest = at.now.as_millis() - at.now.as_millis().rem_euclid(every.as_millis());
                panes.retain(|pane| pane.end > end - length);
                self.windowing.report(&key, panes.iter(), end, at);
                *due = (!panes.is_empty()).then(|| Time::from_millis(latest).max(end + every));
            });
        }
    }

    fn current(&self, at: &mut Moment<'_>) {
        for (key, Panes { panes, due, .. }) in self.keys.iter() {
            let lapsed = panes.partition_point(|pane| Some(pane.end + self.windowing.length) <= *due);
            self.windowing.report(key, panes.range(lapsed..), at.now, at);
        }
    }
}
