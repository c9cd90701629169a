//! `runs`.

use anstream::println;
use anyhow::Result;
use clap::Args;
use wvm_protocol::{Cursor, PageQuery, Runs, routes};
use wvm_types::{Name, limits, text::clip};
use wvm_worklet::{Report, Status};

use super::{Exit, Remote, Since, paint, render};
use crate::operator::Operator;

/// How many runs one command looks through for those that match. Past that it gives the place to go on from.
const LOOKED_THROUGH: usize = 20_000;

fn status(text: &str) -> Result<Status, String> {
    serde_json::from_value(text.trim().into()).map_err(|why| why.to_string().replace("variant", "status"))
}

#[derive(Args)]
pub struct List {
    /// Only the runs of this worklet or, if none has just this name, of those with this in their names
    #[arg(long)]
    name: Option<String>,
    /// Only the runs with one of these statuses, such as failed,undo-failed
    #[arg(long, value_delimiter = ',', value_parser = status)]
    status: Vec<Status>,
    /// Only the runs that have had a step on this host, or are there now
    #[arg(long)]
    host: Option<Name>,
    /// Only the runs that were launched in this last stretch, as in 12h, or since this time
    #[arg(long, value_name = "DURATION|TIME")]
    since: Option<Since>,
    /// Only the runs that have not ended
    #[arg(long)]
    unfinished: bool,
    /// The most to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=limits::PAGE as i64))]
    limit: u16,
    /// Go on from the `next` of an earlier page
    #[arg(long, value_name = "NEXT")]
    before: Option<Cursor>,
    #[command(flatten)]
    remote: Remote,
}

impl List {
    /// The worklet that `--name` names whole, if any run has that name.
    async fn whole_name(&self, operator: &Operator) -> Result<Option<Name>> {
        let Some(name) = self.name.as_ref().and_then(|name| name.parse::<Name>().ok()) else { return Ok(None) };
        let query = PageQuery { name: Some(name), limit: Some(1), ..PageQuery::default() };
        let is_known = !operator.call(routes::RUNS.query(&query)).await?.runs.is_empty();
        Ok(query.name.filter(|_| is_known))
    }

    fn matches(&self, run: &Report) -> bool {
        let was_on = |host: &Name| {
            run.trail.iter().map(|entry| &entry.host).chain([&run.custodian]).flatten().any(|it| it == host)
        };
        self.name.as_ref().is_none_or(|part| run.name.as_str().contains(part))
            && (self.status.is_empty() || self.status.contains(&run.status))
            && self.host.as_ref().is_none_or(was_on)
    }

    /// Hosts filter only by a whole name and by whether a run has ended, so this asks for pages until it has enough.
    async fn find(&self, operator: &Operator) -> Result<Runs> {
        let name = self.whole_name(operator).await?;
        let limit = usize::from(self.limit);
        let is_sifted = !self.status.is_empty() || self.host.is_some() || self.name.is_some() && name.is_none();
        let unfinished = self.unfinished || !self.status.is_empty() && self.status.iter().all(|it| !it.is_final());
        let size = if is_sifted { limit.max(limits::PAGE / 4) } else { limit };
        let mut query = PageQuery { name, before: self.before, limit: Some(size), unfinished };
        let mut found: Runs = Runs { runs: Vec::new(), unreachable: Vec::new(), next: None };
        for _ in 0..if is_sifted { LOOKED_THROUGH / size } else { 1 } {
            let page = operator.call(routes::RUNS.query(&query)).await?;
            found.unreachable.extend(page.unreachable);
            found.next = page.next;
            for run in page.runs {
                if self.since.is_some_and(|Since(since)| run.launched < since) {
                    found.next = None;
                    break;
                }
                if let Some(last) = found.runs.get(limit - 1) {
                    found.next = Some(Cursor(last.launched, last.id));
                    break;
                }
                found.runs.extend(self.matches(&run).then_some(run));
            }
            if found.next.is_none() || found.runs.len() == limit {
                break;
            }
            query.before = found.next;
        }
        found.unreachable.sort();
        found.unreachable.dedup();
        Ok(found)
    }

    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let found = self.find(&operator).await?;
        if let Some(host) = self.host.as_ref().filter(|_| found.runs.is_empty()) {
            super::operation::check_host(&operator, host).await?;
        }
        self.remote.output.show(&found, |page| {
            paint::warn_unreachable(&page.unreachable);
            if page.runs.is_empty() && page.next.is_none() {
                return println!(
                    "No runs{}.",
                    if page.unreachable.is_empty() { "" } else { " on the hosts that answered" }
                );
            }
            let row = |run: &Report| {
                let by = run.cause.as_ref().map_or(run.signer.to_string(), |cause| format!("gauge {}", cause.gauge));
                let took = run.ended.map(|ended| paint::span(ended.since(run.launched))).unwrap_or_default();
                let waiting = run.waiting_for.as_ref().map(|awaited| format!("for {awaited}"));
                let note = clip(&run.error.clone().or(waiting).or(render::passed_over(run)).unwrap_or_default(), 80);
                let name = format!("{}{}", run.name, if run.dry_run { " (dry run)" } else { "" });
                [run.id.to_string(), name, run.status.to_string(), paint::ago(run.launched), took, by, note]
            };
            paint::table(["ID", "WORKLET", "STATUS", "LAUNCHED", "TOOK", "BY", "NOTE"], page.runs.iter().map(row));
            page.next
                .iter()
                .for_each(|next| println!("{}", paint::dim(format_args!("There are more: add --before {next}"))));
        })
    }
}
