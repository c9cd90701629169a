//! `send` and `messages`.

use std::time::Duration;

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use serde::Deserialize as _;
use serde_json::{Value, json};
use wvm_fleet::clock;
use wvm_gauges::Source;
use wvm_jacket::MESSAGE;
use wvm_protocol::{Delivery, Message, Progress, Sent, Subscribe, new_id, routes};
use wvm_types::{
    Attributes, Event, Query, RunId, Span, limits,
    text::{clip, join, printable},
};

use super::{Exit, Remote, events, paint};
use crate::operator::Trouble;

/// How long one request may take. The message is then sent again, which is harmless.
const SLICE: Span = Span::seconds(10);
const PAUSE: Duration = Duration::from_millis(200);

fn recipient(text: &str) -> Result<Query, String> {
    match text.parse::<RunId>() {
        Ok(id) => format!("/residents/{id}").parse(),
        Err(_) => text.parse().map_err(|why| format!("give a resident's id, or a name: {why}")),
    }
}

#[derive(Args)]
pub struct Send {
    /// A resident's id, a name or a query
    #[arg(value_parser = recipient)]
    to: Query,
    /// The message
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    data: Value,
    /// To every resident that the query finds, and not to any one
    #[arg(long)]
    all: bool,
    /// Sending the same id again within 10 minutes only fetches the reply [default: random]
    #[arg(long)]
    id: Option<String>,
    /// Return once it is in the mailbox
    #[arg(long)]
    no_reply: bool,
    /// How long to keep trying, and to wait for the reply
    #[arg(long, value_name = "DURATION", default_value_t = Message::default_timeout())]
    timeout: Span,
    #[command(flatten)]
    remote: Remote,
}

impl Send {
    pub(super) async fn main(self) -> Result<Exit> {
        ensure!(self.timeout <= limits::MESSAGE_WAIT, "--timeout is at most {}", limits::MESSAGE_WAIT);
        let (operator, deadline) = (self.remote.operator().await?, clock::now() + self.timeout);
        let id = self.id.unwrap_or_else(new_id);
        let mut message = Message {
            to: self.to,
            data: self.data,
            all: self.all,
            resident: None,
            id: Some(id.clone()),
            reply: !self.no_reply,
            timeout: SLICE,
        };
        let (enough, mut may_have_come) = (if self.no_reply { Progress::Queued } else { Progress::Replied }, false);
        let sent = loop {
            let start = clock::now();
            message.timeout = deadline.since(start).min(SLICE);
            match operator.call(routes::SEND.json(&message)).await {
                Ok(sent) => {
                    may_have_come |=
                        sent.residents.iter().any(|it| it.status != Progress::Undelivered && it.status < enough);
                    let has_given_up = clock::now() < start + message.timeout;
                    if has_given_up || clock::now() >= deadline || sent.residents.iter().all(|it| it.status >= enough) {
                        break sent;
                    }
                    message.resident =
                        sent.residents.first().filter(|_| may_have_come && !self.all).map(|it| it.resident);
                }
                Err(trouble) => {
                    may_have_come |= matches!(trouble, Trouble::Unknown(_));
                    match trouble {
                        trouble if !may_have_come => return Err(trouble.into()),
                        Trouble::Unknown(_) | Trouble::Unreachable(_) if clock::now() < deadline => {
                            tokio::time::sleep(PAUSE).await
                        }
                        trouble => {
                            return Err(
                                Trouble::Unknown(format!("message {id} may have been delivered: {trouble}")).into()
                            );
                        }
                    }
                }
            }
        };
        self.remote.output.show(&sent, print)?;
        Ok(match sent.residents.iter().filter(|it| it.error.is_some()).map(|it| it.status).min() {
            None => Exit::Succeeded,
            Some(Progress::Replied) => Exit::Failed,
            Some(Progress::Undelivered) if !may_have_come => Exit::Failed,
            Some(_) => Exit::Unknown,
        })
    }
}

fn print(Sent { id, residents }: &Sent) {
    for it in residents {
        let what = match (it.status, &it.error) {
            (Progress::Replied, None) => clip(&it.output.to_string(), 2000),
            (Progress::Replied, Some(why)) => format!("{}: {why}", join(it.outcome, "")),
            (Progress::Undelivered, why) => format!("not delivered: {}", join(why, "")),
            (_, None) => "queued".into(),
            (_, Some(why)) => format!("{why}. To ask again, add --id {id}"),
        };
        println!(
            "{} {}{}  {}",
            paint::verdict(it.error.is_none(), &it.name),
            it.resident,
            join(it.host.iter().map(|host| format!(" on {host}")), ""),
            printable(&what)
        );
    }
}

#[derive(Args)]
pub struct Watch {
    /// A resident's id, or a query on the names that residents export
    #[arg(value_parser = recipient, default_value = "/...")]
    to: Query,
    #[command(flatten)]
    remote: Remote,
}

impl Watch {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, stem) = (self.remote.operator().await?, self.to.stem());
        operator.settle_on_one().await?;
        let id = stem.0.get(1).filter(|_| stem.0[0].as_str() == "residents");
        let listed = super::names::look_up(&operator, &self.to, None).await?;
        listed
            .error
            .iter()
            .filter(|_| id.is_none())
            .for_each(|why| paint::warn(format_args!("nothing has that name yet: {why}")));
        let when =
            id.map_or(format!("event.type.startsWith('{MESSAGE}{stem}')"), |id| format!("event.resident == '{id}'"));
        let wish = Subscribe { from: vec![Source::Messages].into(), when: Some(when), current: false, follow: true };
        let first: Delivery = operator.call(routes::SUBSCRIBE.json(&wish)).await?;
        let line = |event: &Event| {
            let (name, attribute) =
                (event.kind.strip_prefix(MESSAGE)?, |name: &str| event.attributes.get(name).unwrap_or(&Value::Null));
            let is_wanted = id.is_some()
                || self.to.matches(&name.parse().ok()?, &Attributes::deserialize(attribute("attributes")).ok()?);
            let text = format!(
                "{}  {} → {name} {} on {}  {}",
                event.time,
                event.source,
                attribute("resident").as_str()?,
                event.host,
                clip(&event.data.to_string(), 160)
            );
            is_wanted.then(|| if self.remote.output.json { json!(event).to_string() } else { printable(&text) })
        };
        events::follow(&operator, first, line).await
    }
}
