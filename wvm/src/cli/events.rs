//! `emit` and `events`.

use std::path::PathBuf;

use anstream::println;
use anyhow::Result;
use clap::{ArgGroup, Args};
use serde_json::{Value, json};
use wvm_gauges::Source;
use wvm_protocol::{
    self as protocol, DeadLetter, DeadLetters, Delivery, EventQuery, Replayed, Subscribe, WaitQuery, routes,
};
use wvm_types::{
    Event, Name, limits,
    text::{clip, join, printable},
};

use super::{Exit, Remote, paint};
use crate::operator::Operator;

#[derive(Args)]
pub struct Emit {
    /// The event's type
    #[arg(value_name = "TYPE")]
    kind: String,
    /// The event's data
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    data: Value,
    /// An XML or JSON file with the event's data
    #[arg(long, conflicts_with = "data")]
    file: Option<PathBuf>,
    /// Its `dataschema`, such as wvm:schema/NAME
    #[arg(long, value_name = "URI")]
    schema: Option<String>,
    /// The host whose rules are to see it [default: the first that answers]
    #[arg(long, conflicts_with = "via")]
    host: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

impl Emit {
    pub(super) async fn main(mut self) -> Result<Exit> {
        self.remote.via = self.remote.via.or(self.host);
        let (data, content_type) = self.file.as_deref().map_or(Ok((self.data, None)), super::schemas::payload)?;
        let request = protocol::Emit { kind: self.kind, data, schema: self.schema, content_type };
        let event: Event = self.remote.operator().await?.call(routes::EMIT.json(&request)).await?;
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
    /// List the events that no schema took, with the reason and the place
    #[arg(long, conflicts_with = "live")]
    dead: bool,
    /// Feed those in again, in the order that they came
    #[arg(long, conflicts_with_all = ["live", "dead", "limit"])]
    replay: bool,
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
        if self.replay {
            return self.replay().await;
        }
        let query = EventQuery { kind: self.kind, host: self.host, limit: Some(self.limit.into()) };
        let (operator, output) = (self.remote.operator().await?, self.remote.output);
        if self.dead {
            output.show(&operator.call(routes::DEAD_LETTERS.query(&query)).await?, list_dead)
        } else {
            output.show(&operator.call(routes::EVENTS.query(&query)).await?, list)
        }
    }

    async fn replay(self) -> Result<Exit> {
        let wanted = EventQuery { kind: self.kind, host: self.host, limit: None };
        let replayed = self.remote.operator().await?.call(routes::REPLAY.json(&wanted)).await?;
        let sum = |count: fn(&Replayed) -> usize| replayed.hosts.iter().map(count).sum::<usize>();
        let (taken, dropped, dead) = (sum(|it| it.taken), sum(|it| it.dropped), sum(|it| it.still_dead));
        self.remote.output.show(&replayed, |replayed| {
            paint::warn_unreachable(&replayed.unreachable);
            let hint = if dead > 0 { ": `wvm events --dead` says why" } else { "" };
            println!("{taken} taken, {dropped} dropped by their processors, {dead} still dead{hint}.");
        })?;
        Ok(if dead == 0 && replayed.unreachable.is_empty() { Exit::Succeeded } else { Exit::Failed })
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
        let first: Delivery = operator.call(routes::SUBSCRIBE.json(&wish)).await?;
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
    let wait = WaitQuery { wait: Some(wvm_types::Span::seconds(10)) };
    let collect = routes::COLLECT.at(delivery.id.take().unwrap_or_default()).query(&wait);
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
        delivery = operator.call(collect.clone()).await?;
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

fn list_dead(listed: &DeadLetters) {
    let row = |DeadLetter { event, rejection, .. }: &DeadLetter| {
        let [time, host, kind, _] = row(event);
        [time, host, kind, rejection.reason.to_string(), clip(&rejection.place, 80), clip(&rejection.error, 300)]
    };
    paint::warn_unreachable(&listed.unreachable);
    match listed.letters.as_slice() {
        [] => println!("No dead letters."),
        letters => paint::table(["TIME", "HOST", "TYPE", "REASON", "PLACE", "ERROR"], letters.iter().map(row)),
    }
}
