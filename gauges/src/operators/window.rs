//! Tumbling and sliding windows. A key keeps figures for each pane, and never its events.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::json;
use wvm_jacket::Expression;
use wvm_types::{ClockStep, Problems, Span, Time, limits};

use super::{
    Moment, Operator, REPORTS_AT_ONCE,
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

    fn pane_start(&self, now: Time) -> Time {
        Time::from_millis(now.as_millis() - now.as_millis().rem_euclid(self.every.as_millis()))
    }

    fn report<'a>(&self, key: &str, panes: impl Iterator<Item = &'a Pane> + Clone, time: Time, at: &mut Moment<'_>) {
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

/// What an event changes of its key.
#[derive(Default, Serialize, Deserialize)]
struct Open {
    /// When it is next reported, and its pane ends. The last report is the first that finds it empty.
    due: Option<Time>,
    chain: u64,
    /// None until an event has come.
    figures: Vec<Figures>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    previous: Vec<Option<f64>>,
}

impl Keyed for Open {
    fn is_blank(&self) -> bool {
        self.due.is_none()
    }

    fn follow_clock(&mut self, step: ClockStep) {
        step.shift(&mut self.due);
    }

    fn due(&self) -> Option<Time> {
        self.due
    }
}

impl Open {
    fn pane(&self) -> Option<Pane> {
        Some(Pane {
            end: self.due.filter(|_| !self.figures.is_empty())?,
            chain: self.chain,
            figures: self.figures.clone(),
        })
    }
}

/// The earlier panes that the next report takes in. They are written only at a report.
#[derive(Default, Serialize, Deserialize)]
struct Closed(VecDeque<Pane>);

impl Keyed for Closed {
    fn is_blank(&self) -> bool {
        self.0.is_empty()
    }

    fn follow_clock(&mut self, step: ClockStep) {
        step.shift(self.0.iter_mut().map(|pane| &mut pane.end));
    }
}

pub(super) struct Window {
    windowing: Arc<Windowing>,
    key: Option<Expression>,
    keys: Store<Open>,
    closed: Store<Closed>,
    numbers: Vec<Option<f64>>,
}

impl Window {
    pub fn new(windowing: Arc<Windowing>, key: Option<Expression>) -> Self {
        Self { windowing, key, keys: Store::new('='), closed: Store::new('<'), numbers: Vec::new() }
    }
}

impl Operator for Window {
    fn observe(&mut self, _: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String> {
        let (Windowing { every, aggregates, .. }, scope) = (&*self.windowing, signal.scope(at.now));
        self.numbers.clear();
        for (_, aggregate) in aggregates {
            self.numbers.push(aggregate.read(&scope)?);
        }
        let end = self.windowing.pane_start(at.now) + *every;
        self.keys.update(&signal.key(self.key.as_ref(), at.now)?, |Open { due, chain, figures, previous }| {
            (*due, *chain) = (due.or(Some(end)), signal.chain().max(*chain));
            figures.reserve_exact(aggregates.len().saturating_sub(figures.len()));
            figures.resize_with(aggregates.len(), Figures::default);
            if aggregates.iter().any(|(_, it)| it.is_of_a_counter()) {
                previous.resize(aggregates.len(), None);
            }
            for (index, number) in self.numbers.iter().enumerate().filter_map(|(index, it)| Some((index, (*it)?))) {
                aggregates[index].1.add(&mut figures[index], number, previous.get_mut(index).unwrap_or(&mut None));
            }
        });
        Ok(())
    }

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        visit(&mut self.keys);
        visit(&mut self.closed);
    }

    fn due(&self) -> Option<Time> {
        self.keys.due()
    }

    fn wake(&mut self, at: &mut Moment<'_>) {
        let Windowing { length, every, .. } = *self.windowing;
        let latest = self.windowing.pane_start(at.now);
        for _ in 0..REPORTS_AT_ONCE {
            let Some(key) = self.keys.first_due(at.now) else { return };
            self.keys.update(&key, |open| {
                self.closed.update(&key, |Closed(panes)| {
                    let end = open.due.unwrap_or(at.now);
                    // A queue's first growth is to four panes, which most of a hundred thousand keys may never have.
                    panes.reserve_exact(usize::from(!open.figures.is_empty()));
                    panes.extend(open.pane());
                    panes.retain(|pane| pane.end > end - length);
                    self.windowing.report(&key, panes.iter(), end, at);
                    // After a pause, only the first report that was missed and the last are worth making.
                    let next = latest.max(end + every);
                    (open.due, open.chain) = ((!panes.is_empty()).then_some(next), 0);
                    open.figures.clear();
                    panes.retain(|pane| pane.end > next - length);
                })
            });
        }
    }

    fn may_lag(&self) -> bool {
        true
    }

    fn current(&self, at: &mut Moment<'_>) {
        for (key, open) in self.keys.iter() {
            let closed = self.closed.get(key).into_iter().flat_map(|Closed(panes)| panes);
            self.windowing.report(key, closed.chain(&open.pane()), at.now, at);
        }
    }
}
