//! `messages`: a junction sends to the residents of a name, or of a query beneath it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Fault, Name, Outcome, Path, Query, RunId, Span};

use crate::{
    Adapter, Operation, Resource,
    operation::Call,
    work::{Answer, Work},
};

pub(crate) fn adapter() -> Adapter {
    let dry_run =
        |_: &Outgoing| Replies { ok: true, error: None, id: None, output: Value::Null, residents: Vec::new() };
    let operations = vec![
        Operation::change("send", send, dry_run),
        Operation::right("watch", "read messages with a rule or a stream that has from = \"messages\""),
    ];
    Adapter::new("messages", Resource::Path, operations).of_the_daemon()
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Message {
    pub to: Query,
    #[serde(default)]
    pub data: Value,
    #[serde(default)]
    pub all: bool,
    /// The one that an earlier try chose.
    pub resident: Option<RunId>,
    /// A resident takes the messages of one sender and id once.
    pub id: Option<String>,
    /// Whether to wait for the round that handles it.
    #[serde(default = "Message::default_reply")]
    pub reply: bool,
    #[serde(default = "Message::default_timeout")]
    pub timeout: Span,
}

impl Message {
    fn default_reply() -> bool {
        true
    }

    pub fn default_timeout() -> Span {
        Span::seconds(30)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Sent {
    pub id: String,
    pub residents: Vec<Delivered>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Delivered {
    pub resident: RunId,
    pub name: Path,
    pub host: Option<Name>,
    pub status: Progress,
    /// Those of the round that handled it.
    pub outcome: Option<Outcome>,
    pub output: Value,
    pub error: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Progress {
    Undelivered,
    /// It was sent, and nothing came back.
    Unknown,
    Queued,
    Replied,
}

/// A message as a junction gives it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Outgoing {
    /// A query beneath the capability's name. The default is that name.
    to: Option<Query>,
    #[serde(default)]
    data: Value,
    #[serde(default)]
    all: bool,
    resident: Option<RunId>,
    id: Option<String>,
    #[serde(default = "Message::default_reply")]
    reply: bool,
    #[serde(default = "Message::default_timeout")]
    timeout: Span,
}

#[derive(Serialize, JsonSchema)]
struct Replies {
    ok: bool,
    error: Option<String>,
    id: Option<String>,
    /// The first resident's reply.
    output: Value,
    residents: Vec<Delivered>,
}

fn send(call: &Call<'_>, outgoing: Outgoing) -> Result<Work<Replies>, Fault> {
    let Outgoing { to, data, all, resident, id, reply, timeout } = outgoing;
    let name = call.capability.name().map_err(Fault::Failed)?;
    let to = to.unwrap_or(name.clone().into());
    if !to.stem().0.starts_with(&name.0) {
        return Err(Fault::Denied(format!("`{}` does not send to {to}", call.capability)));
    }
    let sending = call.caller.daemon.send_message(Message { to, data, all, resident, id, reply, timeout });
    Ok(Work::detailed(async move {
        let Sent { id, residents } = sending.await?;
        let is_settled = |it: &Delivered| it.status != Progress::Unknown && (it.status != Progress::Queued || !reply);
        let settled = residents.iter().all(is_settled);
        let error = residents.iter().find_map(|it| it.error.clone());
        let output = residents.first().map(|it| it.output.clone()).unwrap_or_default();
        Ok(Answer { settled, ..Replies { ok: error.is_none(), error, id: Some(id), output, residents }.into() })
    }))
}
