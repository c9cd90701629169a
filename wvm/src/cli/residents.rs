//! `wvm residents`: the junctions that runs have left on hosts.

use anstream::println;
use anyhow::Result;
use clap::{Args, Subcommand};
use wvm_fleet::clock;
use wvm_protocol::{Resident, ResidentQuery, Residents, routes};
use wvm_types::{
    RunId, limits,
    text::{clip, printable},
};
use wvm_worklet::custody::{Order, Verb};

use super::{Exit, Remote, paint};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct List {
    #[command(subcommand)]
    order: Option<Command>,
    /// Only those of this run
    #[arg(long, value_name = "ID")]
    run: Option<RunId>,
    /// Start at this resident, for the next page
    #[arg(long, value_name = "ID")]
    from: Option<RunId>,
    /// How many to list
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=limits::PAGE as i64))]
    limit: u16,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Command {
    /// Start no more rounds until it is resumed; one that is under way goes on
    Pause { id: String },
    /// Let a paused resident go on
    Resume { id: String },
    /// Start a round now, without waiting for its time or its event
    Wake { id: String },
    /// End it, halting its junction; its run goes on
    Cancel { id: String },
}

impl List {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, output) = (self.remote.operator().await?, self.remote.output);
        let (resident, verb, done) = match self.order {
            Some(Command::Pause { id }) => (id, Verb::Pause, "Paused"),
            Some(Command::Resume { id }) => (id, Verb::Resume, "Resumed"),
            Some(Command::Wake { id }) => (id, Verb::Wake, "Woke"),
            Some(Command::Cancel { id }) => (id, Verb::Cancel, "Cancelled"),
            None => {
                let query = ResidentQuery { run: self.run, from: self.from, limit: Some(self.limit.into()) };
                return output.show(&operator.call(routes::RESIDENTS.query(&query)).await?, list);
            }
        };
        let resident = super::moves::identify(&operator, &resident).await?.id;
        let order = operator.signer().sign(&Order { resident, verb, at: clock::now() });
        output.show(&operator.call(routes::ORDER_RESIDENT.json(&order)).await?, |it: &Resident| {
            println!("{done} step {} of {} on {}", it.step, it.worklet, it.host);
        })
    }
}

fn list(page: &Residents) {
    let row = |it: &Resident| {
        let state = match &it.waiting_for {
            _ if it.paused => "paused".to_owned(),
            Some(awaited) => format!("waiting for {}", printable(&clip(awaited, 200))),
            None => "running".to_owned(),
        } + &it
            .error
            .as_ref()
            .map(|why| format!("; it could not move: {}", printable(&clip(why, 300))))
            .unwrap_or_default();
        let last = it.last.as_ref().map_or("-".to_owned(), |last| last.outcome.to_string());
        [
            it.id.to_string(),
            it.worklet.to_string(),
            it.step.clone(),
            it.name.as_ref().map_or("-".to_owned(), ToString::to_string),
            it.host.to_string(),
            it.rounds.to_string(),
            it.messages.to_string(),
            last,
            state,
        ]
    };
    paint::table(
        ["RESIDENT", "WORKLET", "STEP", "NAME", "HOST", "ROUNDS", "MESSAGES", "LAST", "STATE"],
        page.residents.iter().map(row),
    );
    page.next.iter().for_each(|next| println!("There are more: add --from {next}"));
    paint::warn_unreachable(&page.unreachable);
}
