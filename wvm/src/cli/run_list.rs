//! `runs`.

use anstream::println;
use anyhow::Result;
use clap::Args;
use wvm_protocol::{Cursor, PageQuery, Runs, Statuses};
use wvm_types::{Name, limits, text::clip};
use wvm_worklet::{Report, Status};

use super::{Exit, Remote, Since, paint, render};
use crate::operator::Operator;

#[derive(Args)]
pub struct List {
    /// Only the runs of this worklet or, if none has just this name, of those with this in their names
    #[arg(long)]
    name: Option<String>,
    /// Only the runs with one of these statuses, such as failed,undo-failed
    #[arg(long, value_delimiter = ',')]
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
    async fn find(&self, operator: &Operator) -> Result<Runs> {
        let name = match &self.name {
            Some(text) => operator.worklet_called(text).await?,
            None => None,
        };
        let query = PageQuery {
            name_part: self.name.clone().filter(|_| name.is_none()),
            name,
            status: (!self.status.is_empty()).then(|| Statuses(self.status.clone())),
            host: self.host.clone(),
            since: self.since.map(|Since(time)| time),
            unfinished: self.unfinished,
            before: self.before,
            limit: Some(self.limit.into()),
        };
        Ok(operator.find_runs(&query).await?)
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
