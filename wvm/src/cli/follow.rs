//! Follows a run to its end, through whichever host answers.

use std::time::{Duration, Instant};

use anyhow::Result;
use wvm_protocol::{RunQuery, routes};
use wvm_types::Span;
use wvm_worklet::Report;

use super::render;
use crate::operator::{Operator, Trouble};

/// How long a run may be out of sight before its outcome is called unknown.
const OUT_OF_SIGHT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_secs(1);

pub struct Follower<'a> {
    operator: &'a Operator,
    /// Whether to print each hop as it ends.
    live: bool,
    shown: usize,
    awaited: Option<String>,
}

impl<'a> Follower<'a> {
    pub fn new(operator: &'a Operator, live: bool) -> Self {
        Self { operator, live, shown: 0, awaited: None }
    }

    /// The run when it has ended, or as it stands after `patience`.
    pub async fn follow(mut self, mut run: Report, patience: Option<Span>) -> Result<Report> {
        let (start, mut last_seen, id) = (Instant::now(), Instant::now(), run.id);
        if self.live {
            render::heading(&run);
        }
        loop {
            self.show(&run);
            let left = patience.map_or(POLL, |patience| patience.duration().saturating_sub(start.elapsed()));
            if run.status.is_final() || left.is_zero() {
                break;
            }
            let wait = Some(Span::of(left.min(POLL)));
            let query = RunQuery { wait, after: self.live.then_some(run.trail.len()), urgent: None };
            match self.operator.call(routes::RUN.at(id).query(&query)).await {
                Ok(news) if (news.resolved, news.trail.len()) >= (run.resolved, run.trail.len()) => {
                    (run, last_seen) = (news, Instant::now())
                }
                // The host that knew more has gone, and the run may go on when that is back.
                Ok(_) => last_seen = Instant::now(),
                Err(why) if last_seen.elapsed() > OUT_OF_SIGHT => {
                    return Err(Trouble::Unknown(format!(
                        "run {id} is out of sight ({why}): ask `wvm status {id} --wait` later"
                    ))
                    .into());
                }
                Err(_) => tokio::time::sleep(POLL / 4).await,
            }
        }
        if self.live {
            render::ending(&run);
        }
        Ok(run)
    }

    fn show(&mut self, run: &Report) {
        if self.live {
            run.trail[self.shown.min(run.trail.len())..].iter().for_each(render::record);
            if self.awaited != run.waiting_for {
                render::waiting(run);
            }
            (self.shown, self.awaited) = (run.trail.len(), run.waiting_for.clone());
        }
    }
}
