//! `approve`, `answer`, `deny` and `resolve`: what an operator signs about a run as it stands.

use anyhow::Result;
use clap::{ArgGroup, Args};
use serde_json::json;
use wvm_protocol::Fate;
use wvm_types::RunId;

use super::{Exit, Remote, given, paint, pair};
use crate::operator::{Answer, Decided, Resolving};

#[derive(Args)]
pub struct Approve {
    id: RunId,
    /// A value that the step asks for
    #[arg(short = 'p', long = "input", value_name = "KEY=VALUE", value_parser = pair::<String, String>)]
    input: Vec<(String, String)>,
    /// Decide only if this is the step that waits
    #[arg(long, value_name = "ID")]
    step: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Args)]
pub struct Deny {
    id: RunId,
    /// Why, for the report
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Args)]
#[command(group = ArgGroup::new("how").required(true))]
pub struct Resolve {
    id: RunId,
    /// Count the step that is due as interrupted, and follow its `on_failure`
    #[arg(long, group = "how")]
    fail: bool,
    /// Set out for that step again, although it may have been done
    #[arg(long, group = "how")]
    retry: bool,
    /// Go on without the run's witnesses, when no majority of them answers
    ///
    /// The host that had the run is then not fenced off. So a change may be made twice, the run may end in two ways, and
    /// nothing takes it over again.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Resolve {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator_with_urgency(true).await?;
        let (ordered, result) = operator.resolve(self.id, Resolving { retry: !self.fail, force: self.force }).await?;
        self.remote.output.show(&ordered, |_| paint::order_result(&result, &paint::how_to_follow(self.id)))
    }
}

impl Approve {
    pub(super) async fn main(self) -> Result<Exit> {
        decide(&self.remote, self.id, self.step, Answer::Approve(given(&self.input)?)).await
    }
}

impl Deny {
    pub(super) async fn main(self) -> Result<Exit> {
        decide(&self.remote, self.id, None, Answer::Deny(self.reason)).await
    }
}

async fn decide(remote: &Remote, id: RunId, step: Option<String>, answer: Answer) -> Result<Exit> {
    let approved = matches!(answer, Answer::Approve(_));
    let Decided { step, result } = remote.operator().await?.decide(id, step, None, answer).await?;
    let shown = json!({"run": id, "step": step, "approved": approved, "still_waits": result.fate == Fate::Pending});
    remote.output.show(&shown, |_| paint::order_result(&result, &paint::how_to_follow(id)))
}
