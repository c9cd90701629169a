//! `incidents`, `incidents show` and `incidents ack`.

use anstream::println;
use anyhow::Result;
use clap::{Args, Subcommand};
use wvm_fleet::clock;
use wvm_incidents::{Incident, IncidentId};
use wvm_protocol::{Acknowledgement, IncidentCursor, IncidentQuery, IncidentSummary, Incidents, routes};
use wvm_types::{
    Name, Span, limits,
    text::{clip, join, printable},
};

use super::{Exit, Remote, Since, paint};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct List {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only those that have not closed
    #[arg(long)]
    open: bool,
    /// Only those that the fleet will do no more about by itself
    #[arg(long)]
    needs_person: bool,
    /// Only those that were open in this last stretch, as in 12h, or since this time
    #[arg(long, value_name = "DURATION|TIME")]
    since: Option<Since>,
    /// Only those that concern this host
    #[arg(long)]
    host: Option<Name>,
    /// The most to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=limits::PAGE as i64))]
    limit: u16,
    /// Go on from the `next` of an earlier page
    #[arg(long, value_name = "NEXT")]
    before: Option<IncidentCursor>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Action {
    /// Show one incident, with each decision that was made and why
    Show { id: IncidentId },
    /// Say that a person has taken an incident on, which resolves its page
    Ack {
        id: IncidentId,
        /// What you have done or will do, for the timeline
        #[arg(long)]
        note: Option<String>,
    },
}

impl List {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, output) = (self.remote.operator().await?, self.remote.output);
        match self.action {
            Some(Action::Show { id }) => output.show(&operator.call(routes::INCIDENT.at(id)).await?, show),
            Some(Action::Ack { id, note }) => {
                let incident = operator.call(routes::ACKNOWLEDGE.at(id).json(&Acknowledgement { note })).await?;
                output
                    .show(&incident, |incident| println!("Incident {id} needs nobody now. It is {}.", incident.state()))
            }
            None => {
                let query = IncidentQuery {
                    open: self.open,
                    needs_person: self.needs_person,
                    since: self.since.map(|Since(time)| time),
                    host: self.host,
                    before: self.before,
                    limit: Some(self.limit.into()),
                    local: false,
                };
                let page = operator.call(routes::INCIDENTS.query(&query)).await?;
                if let Some(host) = query.host.filter(|_| page.summary.count == 0) {
                    super::operation::check_host(&operator, &host).await?;
                }
                output.show(&page, list)
            }
        }
    }
}

fn millis(count: i64) -> String {
    paint::span(Span::of(std::time::Duration::from_millis(count.unsigned_abs())))
}

fn list(page: &Incidents) {
    paint::warn_unreachable(&page.unreachable);
    if !page.unrecorded.is_empty() {
        paint::warn(format_args!(
            "this list is incomplete, since wvm 0.1 records no incidents: upgrade {}",
            join(&page.unrecorded, ", ")
        ));
    }
    if page.summary.count == 0 {
        let is_complete = page.unreachable.is_empty() && page.unrecorded.is_empty();
        return println!("No incidents{}.", if is_complete { "" } else { " are known" });
    }
    let row = |it: &Incident| {
        let lasted = paint::span(it.closed.unwrap_or_else(clock::now).since(it.opened));
        let state = it.needs.first().map_or(it.state().into(), |need| format!("needs a person: {}", need.reason));
        [
            it.id.to_string(),
            paint::ago(it.opened),
            lasted,
            state,
            clip(&join(&it.hosts, ","), 30),
            clip(&it.summary, 100),
        ]
    };
    paint::table(["ID", "OPENED", "LASTED", "STATE", "HOSTS", "SUMMARY"], page.incidents.iter().map(row));
    println!("{}", summarise(&page.summary));
    if let Some(next) = page.next {
        println!("{}", paint::dim(format_args!("There are more: add --before {next}")));
    }
}

fn summarise(summary: &IncidentSummary) -> String {
    let IncidentSummary { count, open, needing_person, repaired_alone, .. } = summary;
    let times = summary.median_ms_to_repair.zip(summary.longest_ms_to_repair);
    let times = times
        .map(|(median, longest)| format!(" (in {} at the median, and {} at most)", millis(median), millis(longest)));
    format!(
        "{count} in all: {repaired_alone} repaired alone{}, {open} open, {needing_person} in need of a person.",
        times.unwrap_or_default()
    )
}

fn show(incident: &Incident) {
    println!("{}", paint::bold(printable(&incident.summary)));
    let key = incident.key.as_ref().map(|key| format!(", key {key}")).unwrap_or_default();
    let facts = [
        ("incident", Some(format!("{}, {}", incident.id, incident.state()))),
        ("hosts", (!incident.hosts.is_empty()).then(|| join(&incident.hosts, ", "))),
        (
            "rule",
            incident.gauge.as_ref().zip(incident.rule.as_ref()).map(|(gauge, rule)| format!("{gauge}/{rule}{key}")),
        ),
        ("opened", Some(format!("{} ({})", incident.opened, paint::ago(incident.opened)))),
        ("closed", incident.closed.map(|closed| format!("{closed} ({})", paint::ago(closed)))),
        ("noticed in", incident.ms_to_notice.map(millis)),
        ("repaired in", incident.ms_to_repair.map(millis)),
    ];
    for (name, value) in facts.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))) {
        println!("  {} {}", paint::dim(format_args!("{name:11}")), printable(value));
    }
    println!();
    let rows = incident.timeline.iter().map(|entry| {
        let sample = entry.sample.as_ref().map(|sample| format!(": {}", clip(&sample.to_string(), 300)));
        let after = format!("+{}", paint::span(entry.at.since(incident.opened)));
        [after, entry.host.to_string(), entry.kind.to_string(), entry.text.clone() + &sample.unwrap_or_default()]
    });
    paint::table(["AFTER", "ON", "WHAT", "WHY"], rows);
    for need in &incident.needs {
        println!("\n{} {}", paint::caution("Needs a person:"), printable(&need.text));
        if !need.command.starts_with("wvm incidents show") {
            println!("  run: {}", printable(&need.command));
        }
    }
    if incident.needs_person {
        println!("{}", paint::dim(format_args!("To say that it is in hand: wvm incidents ack {}", incident.id)));
    }
}
