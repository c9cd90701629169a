//! `late`: holds events back, so that an operator gets them in the order of their own times, on a clock that lags.

use wvm_types::{Name, Span, Time};

use super::{CATCH_UP, Moment, Operator};
use crate::{
    Signal,
    store::{Queue, Rows},
};

pub(super) struct Reordered {
    inner: Box<dyn Operator>,
    late: Span,
    held: Queue,
    /// Until then it takes events however late, since it was not there for them.
    catching_up: Time,
    /// Why an event that was held could not be used, until there is a chance to say so.
    problem: Option<String>,
}

impl Reordered {
    pub fn new(inner: Box<dyn Operator>, late: Span) -> Self {
        Self { inner, late, held: Queue::default(), catching_up: Time::default(), problem: None }
    }
}

fn wake_fully(operator: &mut dyn Operator, at: &mut Moment<'_>) {
    while operator.due().is_some_and(|due| due <= at.now) {
        operator.wake(at);
    }
}

impl Operator for Reordered {
    fn observe(&mut self, port: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String> {
        let time: Time = signal.event["time"].as_str().unwrap_or_default().parse()?;
        if time < at.now - self.late && at.now >= self.catching_up {
            return Err(format!("an event of {time} came {} late, and `late` is {}", at.now.since(time), self.late));
        }
        self.held.push(time.clamp(at.now - self.late, at.now), &(port, signal));
        self.problem.take().map_or(Ok(()), Err)
    }

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        visit(&mut self.held);
        self.inner.each_store(visit);
    }

    fn due(&self) -> Option<Time> {
        self.held.first().into_iter().chain(self.inner.due()).min().map(|due| due + self.late)
    }

    fn wake(&mut self, at: &mut Moment<'_>) {
        let until = at.now - self.late;
        while let Some((now, json)) =
            self.held.first().filter(|time| *time <= until).and_then(|time| Some((time, self.held.pop()?)))
        {
            let at = &mut Moment { now, maker: at.maker, out: at.out };
            wake_fully(&mut *self.inner, at);
            let held = serde_json::from_slice(&json).map_err(|why| why.to_string());
            let observed = held.and_then(|(port, signal): (usize, Signal)| self.inner.observe(port, &signal, at));
            self.problem = observed.err().or(self.problem.take());
        }
        wake_fully(&mut *self.inner, &mut Moment { now: until, maker: at.maker, out: at.out });
    }

    fn resume(&mut self, now: Time) {
        self.catching_up = now + CATCH_UP;
        self.inner.resume(now);
    }

    fn is_copied(&self) -> bool {
        self.inner.is_copied()
    }

    fn expect(&mut self, hosts: &[Name], now: Time) {
        self.inner.expect(hosts, now);
    }

    fn current(&self, at: &mut Moment<'_>) {
        self.inner.current(at);
    }
}
