//! `emit` and `events`.

use anstream::println;
use anyhow::Result;
use clap::{ArgGroup, Args};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use wvm_gauges::Source;
use wvm_types::{
    Event, Name, limits,
    text::{clip, join, printable},
};

use super::{Exit, Remote, paint};
use crate::{
    operator::{Operator, Uploads},
    protocol::{self, Delivery, Subscribe},
};

#[derive(Args)]
pub struct Emit {
    /// The event's type
    #[arg(value_name = "TYPE")]
    kind: String,
    /// The event's data
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    data: Value,
    /// The host whose rules are to see it [default: the first that answers]
    #[arg(long, conflicts_with = "via")]
    host: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

impl Emit {
    pub(super) async fn main(mut self) -> Result<Exit> {
        self.remote.via = self.remote.via.or(self.host);
        let request = protocol::Emit { kind: self.kind, data: self.data };
        let event: Event = self.remote.operator().await?.post("/v1/events", &request, &Uploads::new()).await?;
        self.remote.output.show(&event, |event| println!("Raised event {} on {}.", event.id, event.host))
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("live").args(["follow", "once"]).multiple(true).conflicts_with("limit"))]
pub struct Events {
    /// Print events as they come; with --json, one a line
    #[arg(long, short)]
    follow: bool,
    /// Print how each key of a probe or a stream stands now; with --follow, before what comes
    #[arg(long, requires = "from")]
    once: bool,
    /// A /name, GAUGE/PROBE, GAUGE/STREAM, `alerts` or `events` [default: the last two, and the probe or stream of --type]
    #[arg(long, value_name = "SOURCE", requires = "live")]
    from: Vec<Source>,
    /// A condition on `event`, which each host applies before it sends
    #[arg(long, value_name = "CEL", requires = "live")]
    when: Option<String>,
    /// Only events of this type; a probe's is GAUGE.PROBE
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// Only the events of this host
    #[arg(long)]
    host: Option<Name>,
    /// The most to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=limits::INGEST_EVENTS as i64))]
    limit: u16,
    #[command(flatten)]
    remote: Remote,
}

impl Events {
    pub(super) async fn main(self) -> Result<Exit> {
        if self.follow || self.once {
            return self.subscribe().await;
        }
        let mut path = format!("/v1/events?limit={}", self.limit);
        path.extend(self.kind.map(|kind| format!("&type={}", utf8_percent_encode(&kind, NON_ALPHANUMERIC))));
        path.extend(self.host.map(|host| format!("&host={host}")));
        self.remote.output.show(&self.remote.operator().await?.get::<protocol::Events>(&path).await?, list)
    }

    async fn subscribe(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        operator.settle_on_one().await?;
        let terms = [("type", self.kind), ("host", self.host.map(|host| host.to_string()))];
        let mut terms: Vec<String> =
            terms.into_iter().filter_map(|(field, text)| Some(format!("event.{field} == {}", json!(text?)))).collect();
        terms.extend(self.when.map(|when| if terms.is_empty() { when } else { format!("({when})") }));
        let wish = Subscribe {
            from: self.from.into(),
            when: (!terms.is_empty()).then(|| join(&terms, " && ")),
            current: self.once,
            follow: self.follow,
        };
        let first: Delivery = operator.post("/v1/subscriptions", &wish, &Uploads::new()).await?;
        if first.id.is_none() {
            return self
                .remote
                .output
                .show(&protocol::Events { events: first.events, unreachable: first.unreachable }, list);
        }
        let line = |event: &Event| {
            Some(if self.remote.output.json { json!(event).to_string() } else { printable(&row(event).join("  ")) })
        };
        follow(&operator, first, line).await
    }
}

/// Prints the `line` of each event of a subscription, until that cannot be done.
pub(super) async fn follow(
    operator: &Operator,
    mut delivery: Delivery,
    line: impl Fn(&Event) -> Option<String>,
) -> Result<Exit> {
    let path = format!("/v1/subscriptions/{}?wait=10s", delivery.id.take().unwrap_or_default());
    paint::warn_unreachable(&delivery.unreachable);
    anstream::eprintln!("{}", paint::dim("Following. Ctrl-C stops."));
    loop {
        if delivery.dropped > 0 {
            paint::warn(format_args!("{} events were dropped, since they were not read in time", delivery.dropped));
        }
        delivery.problems.iter().for_each(paint::warn);
        for line in delivery.events.iter().filter_map(&line) {
            // Whoever reads through `head` has had enough.
            if std::io::Write::write_all(&mut std::io::stdout(), (line + "\n").as_bytes()).is_err() {
                return Ok(Exit::Succeeded);
            }
        }
        delivery = operator.get(&path).await?;
    }
}

fn row(it: &Event) -> [String; 4] {
    [it.time.to_string(), it.host.to_string(), clip(&it.kind, 60), clip(&it.data.to_string(), 160)]
}

pub(super) fn list(listed: &protocol::Events) {
    paint::warn_unreachable(&listed.unreachable);
    match listed.events.as_slice() {
        [] => println!("No events."),
        events => paint::table(["TIME", "HOST", "TYPE", "DATA"], events.iter().map(row)),
    }
}
