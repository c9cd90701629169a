//! `runs`: a step sees and edits the runs of another worklet, as far as that worklet's `[reroute]` allows.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Edit, Fault, Name, Object, RunId};

use crate::{Adapter, Operation, Resource, operation::Call, work::Work};

pub(crate) fn adapter() -> Adapter {
    let dry_run = |_: &Edits| Edited { ok: true, amended: None };
    let operations = vec![Operation::read("list", list), Operation::change("edit", edit, dry_run)];
    Adapter::new("runs", Resource::Name, operations).of_the_daemon()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Listing {
    /// The `next` of the page before.
    before: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct RunPage {
    pub runs: Vec<Glimpse>,
    /// Hosts that did not answer, and may know of more.
    pub unreachable: Vec<Name>,
    pub next: Option<String>,
}

/// A run in flight, as an application or another worklet sees it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Glimpse {
    pub id: RunId,
    pub name: Name,
    pub step: Option<String>,
    pub state: Object,
}

/// What an application or a worklet asks its host to sign.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edits {
    pub run: RunId,
    pub edits: Vec<Edit>,
}

/// The answer to an amendment.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Amended {
    pub run: RunId,
    pub outcome: Fate,
    /// Why it was refused.
    pub error: Option<String>,
    /// Hosts that could not be told.
    pub unreachable: Vec<Name>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    Made,
    Refused,
    /// The hosts have it, and the run has not come to a point at which it can be edited.
    Pending,
}

#[derive(Serialize, JsonSchema)]
struct Edited {
    ok: bool,
    #[serde(flatten)]
    amended: Option<Amended>,
}

fn list(call: &Call<'_>, Listing { before }: Listing) -> Result<Work<RunPage>, Fault> {
    call.caller.daemon.list_runs(call.resource_name()?, before.as_deref()).map(Work::new)
}

fn edit(call: &Call<'_>, edits: Edits) -> Result<Work<Edited>, Fault> {
    let editing = call.caller.daemon.edit_run(call.resource_name()?, edits)?;
    Ok(Work::new(async move {
        let amended = editing.await?;
        Ok(Edited { ok: amended.outcome != Fate::Refused, amended: Some(amended) })
    }))
}
