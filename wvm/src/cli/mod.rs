//! The command line: its grammar, and its exit codes.

pub(crate) mod paint;

mod apply;
mod authoring;
mod call;
mod console;
mod decide;
mod events;
mod examples;
mod fleet;
mod follow;
mod gauges;
mod generate;
mod grants;
mod graph;
mod groups;
mod incidents;
mod invitations;
mod messages;
mod modules;
mod moves;
mod names;
mod operation;
mod outputs;
mod packs;
mod plan;
mod registry;
mod render;
mod reroute;
mod residents;
mod run_list;
mod runs;
mod schemas;
mod switches;
mod verify;

use std::{path::PathBuf, process::ExitCode, str::FromStr};

use anstream::{eprintln, println};
use anyhow::{Context as _, Result, ensure};
use clap::{Args, CommandFactory as _, FromArgMatches as _, Parser, Subcommand};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use wvm_types::{Diagnostics, Object, Span, Time, text::printable};

use crate::{
    local::demo_service,
    operator::{Operator, Trouble},
};

pub(crate) use follow::Follower;

/// A daemon mostly waits, and junctions have threads of their own.
const MOST_WORKERS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Succeeded = 0,
    Failed = 1,
    BadInput = 2,
    NotLaunched = 3,
    Unknown = 4,
}

impl Exit {
    fn failed_if(has_failed: bool) -> Self {
        if has_failed { Self::Failed } else { Self::Succeeded }
    }
}

/// Fleets that repair themselves, with no control server
#[derive(Parser)]
#[command(
    name = "wvm",
    version,
    after_help = "Exit codes: 0 succeeded, 1 the run did not or a problem was found, 2 bad input, 3 no host was reachable, 4 launched and the outcome is unknown."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Watch a local fleet break, notice and repair itself
    Demo(console::Demo),
    /// Start or stop real daemons on loopback
    Dev(fleet::Dev),
    /// Make a fleet, with this machine as its first host and you as its first operator
    Init(fleet::Init),
    /// Make a token that enrols a host, many hosts or an operator
    Invite(invitations::Invite),
    /// List the tokens for many hosts; or withdraw one
    Tokens(invitations::Tokens),
    /// Change a host's labels
    Label(invitations::Label),
    /// Show what each host would let you do
    Grants(grants::Grants),
    /// Make one adapter call on some hosts, and print their answers
    Call(call::Call),
    /// Enrol with a token
    Join(fleet::Join),
    /// Run this host's daemon; SIGHUP reloads its file
    Serve(fleet::Serve),
    /// List the fleet's hosts
    Hosts(Remote),
    /// Open the fleet in a browser
    Console(console::Console),
    /// Look for the usual mistakes: closed ports, skewed clocks, old certificates, idle grants
    Doctor(operation::Doctor),
    /// List what has gone wrong, what was done about it, and what needs a person
    Incidents(incidents::List),
    /// Stop all changes on a host or the fleet; probes carry on
    Freeze(operation::Freeze),
    /// Shut a host or an operator out of the fleet
    Revoke(operation::Revoke),
    /// List the changes that have been made on hosts
    Audit(operation::Audit),
    /// Copy a host's state while it runs, or put a copy back
    Backup(operation::Backup),
    /// Make a worklet with a Rust crate and a test
    New(authoring::New),
    /// Compile a folder's junctions
    Build(authoring::Build),
    /// Check a worklet, a gauge, a schema bundle, a policy or a host's file
    Check(authoring::Check),
    /// Run a worklet against scripted answers, or a gauge against a file of events, from the `tests` folder
    Test(authoring::Test),
    /// Show the hosts and capabilities that a run would use, or draw its route
    Plan(plan::Plan),
    /// Launch a worklet and follow it
    Run(runs::Run),
    /// Launch a run that has ended again, from its first step or a later one
    Rerun(runs::Rerun),
    /// List the fleet's runs, the latest first
    Runs(run_list::List),
    /// Show one run
    Status(runs::Show),
    /// Stop a run and undo its changes
    Cancel(runs::Cancel),
    /// Let a step that waits for a person go ahead, with any values that it asks for
    #[command(visible_alias = "answer")]
    Approve(decide::Approve),
    /// Refuse a step that waits for a person
    Deny(decide::Deny),
    /// Change the steps ahead of a run, as far as its charter allows
    Reroute(reroute::Reroute),
    /// Take over a run that is in doubt, or whose host is gone for good
    Resolve(decide::Resolve),
    /// List the junctions that runs have left on hosts; or pause, resume, wake or cancel one
    Residents(residents::List),
    /// Send a message to a resident, and print its reply
    Send(messages::Send),
    /// Watch the messages that residents are sent
    Messages(messages::Watch),
    /// Move a resident to another host, with all that it has
    Move(moves::Place),
    /// Start a copy of a resident on a host
    Copy(moves::Place),
    /// Save a resident to a file
    Checkpoint(moves::Checkpoint),
    /// Put a resident back as it was saved
    Restore(moves::Restore),
    /// Move a host's residents away and keep new work off it, for maintenance
    Drain(moves::Drain),
    /// Show the tree of names: hosts, labels, streams, services and aliases
    Ls(names::List),
    /// Make a name stand for others
    Bind(names::Bind),
    /// Remove an alias
    Unbind(names::Unbind),
    /// Check a saved report against its signatures, offline
    Verify(verify::Verify),
    /// Sign a folder's gauges, schemas and policies, or one of them, and spread what differs
    Apply(apply::Apply),
    /// List, suggest, allow and add repairs that are ready to use
    #[command(subcommand)]
    Pack(packs::Packs),
    /// Show the gauges, their probes and their rules; or remove one
    Gauges(gauges::List),
    /// List the probes and the events that they send; or turn one on or off, or take a sample
    Probes(switches::Probes),
    /// Keep rules from firing for a while
    Silence(switches::Silence),
    /// Show each host's operators, with their sharing, rates and losses
    Graph(graph::Graph),
    /// Raise an event on a host
    Emit(events::Emit),
    /// List the latest events and samples, follow them, or ask how a stream stands; list or replay dead letters
    Events(events::Events),
    /// Publish, list, remove and try the schemas of events
    Schema(schemas::Schema),
    /// Publish a worklet, a pack or a schema bundle to an OCI registry
    Push(registry::Push),
    /// Get the files of one from there
    Pull(registry::Pull),
    /// List the modules that hosts hold; or show, pin or prune them
    Modules(modules::List),
    /// Print shell completions, the OpenAPI document, or a JSON Schema for editors
    #[command(subcommand)]
    Generate(generate::Generate),
    #[command(hide = true)]
    DemoService(demo_service::Service),
    #[command(hide = true, name = wvm_sandbox::COMPILE)]
    Compile { seconds: u64 },
}

#[derive(Args, Clone, Copy)]
struct Output {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

impl Output {
    /// Prints `value`, or else has `text` print it for people.
    fn show<T: Serialize>(self, value: &T, text: impl FnOnce(&T)) -> Result<Exit> {
        if self.json {
            println!("{}", serde_json::to_string_pretty(value)?);
        } else {
            text(value);
        }
        Ok(Exit::Succeeded)
    }
}

/// A time in the past, written as how long ago it was or as a date.
#[derive(Clone, Copy)]
pub(crate) struct Since(pub Time);

impl FromStr for Since {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = text.parse::<Span>().map(|span| wvm_fleet::clock::now() - span).or_else(|_| text.parse());
        time.map(Self).map_err(|_| "write how long ago, as in 12h, or a time, as in 2030-01-31T08:00:00Z".into())
    }
}

#[derive(Args)]
struct Home {
    /// The operator's identity and hosts [default: ~/.config/wvm]
    #[arg(long, env = "WVM_HOME", hide_env_values = true, value_name = "DIR", global = true)]
    home: Option<PathBuf>,
}

impl Home {
    fn path(&self) -> Result<PathBuf> {
        self.home
            .clone()
            .or_else(|| Some(std::env::home_dir()?.join(".config/wvm")))
            .context("set WVM_HOME to a folder")
    }
}

/// The options of a command that talks to the fleet.
#[derive(Args)]
struct Remote {
    #[command(flatten)]
    output: Output,
    /// Talk to this host alone, given by its name or as host:port
    #[arg(long, value_name = "HOST", global = true)]
    via: Option<String>,
    #[command(flatten)]
    home: Home,
}

impl Remote {
    async fn operator(&self) -> Result<Operator> {
        self.operator_with_urgency(false).await
    }

    /// An urgent command is of no use if an overloaded host turns away what it asks before its order.
    async fn operator_with_urgency(&self, is_urgent: bool) -> Result<Operator> {
        let mut operator = Box::pin(Operator::open_renewed(&self.home.path()?)).await?;
        operator.is_urgent = is_urgent;
        if let Some(host) = &self.via {
            operator.only_via(host).await?;
        }
        Ok(operator)
    }
}

impl Command {
    async fn main(self) -> Result<Exit> {
        match self {
            Self::Demo(it) => it.main().await,
            Self::Console(it) => it.main().await,
            Self::Doctor(it) => it.main().await,
            Self::Incidents(it) => it.main().await,
            Self::Freeze(it) => it.main().await,
            Self::Revoke(it) => it.main().await,
            Self::Audit(it) => it.main().await,
            Self::Backup(it) => it.main(),
            Self::Generate(it) => it.main(),
            Self::Dev(it) => it.main().await,
            Self::Init(it) => it.main(),
            Self::Invite(it) => it.main().await,
            Self::Tokens(it) => it.main().await,
            Self::Label(it) => it.main().await,
            Self::Grants(it) => it.main().await,
            Self::Call(it) => it.main().await,
            Self::Join(it) => it.main().await,
            Self::Serve(it) => it.main().await,
            Self::Hosts(it) => fleet::hosts(&it).await,
            Self::New(it) => it.main(),
            Self::Build(it) => it.main(),
            Self::Check(it) => it.main(),
            Self::Test(it) => it.main().await,
            Self::Run(it) => it.main().await,
            Self::Rerun(it) => it.main().await,
            Self::Runs(it) => it.main().await,
            Self::Status(it) => it.main().await,
            Self::Cancel(it) => it.main().await,
            Self::Plan(it) => it.main().await,
            Self::Approve(it) => it.main().await,
            Self::Deny(it) => it.main().await,
            Self::Reroute(it) => it.main().await,
            Self::Resolve(it) => it.main().await,
            Self::Residents(it) => it.main().await,
            Self::Send(it) => it.main().await,
            Self::Messages(it) => it.main().await,
            Self::Move(it) => it.relocate().await,
            Self::Copy(it) => it.copy().await,
            Self::Checkpoint(it) => it.main().await,
            Self::Restore(it) => it.main().await,
            Self::Drain(it) => it.main().await,
            Self::Ls(it) => it.main().await,
            Self::Bind(it) => it.main().await,
            Self::Unbind(it) => it.main().await,
            Self::Verify(it) => it.main().await,
            Self::Apply(it) => it.main().await,
            Self::Pack(it) => it.main(),
            Self::Gauges(it) => it.main().await,
            Self::Probes(it) => it.main().await,
            Self::Silence(it) => it.main().await,
            Self::Graph(it) => it.main().await,
            Self::Emit(it) => it.main().await,
            Self::Events(it) => it.main().await,
            Self::Schema(it) => it.main().await,
            Self::Push(it) => it.main().await,
            Self::Pull(it) => it.main().await,
            Self::Modules(it) => it.main().await,
            Self::Compile { seconds } => Ok(wvm_sandbox::compile_input(seconds).map(|()| Exit::Succeeded)?),
            Self::DemoService(it) => it.main().await.map(|()| Exit::Succeeded),
        }
    }
}

pub fn main() -> ExitCode {
    let matches = groups::add(Cli::command().mut_subcommands(examples::add)).get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|why| why.exit()).command;
    wvm_fleet::tls::install_provider();
    let workers = match command {
        Command::Serve(_) => std::thread::available_parallelism().map_or(2, usize::from).clamp(2, MOST_WORKERS),
        _ => 1,
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(command.main());
        // Dropping the tasks ends the commands that they run. A junction or a compilation is not waited for.
        runtime.shutdown_timeout(std::time::Duration::from_millis(200));
        result
    });
    ExitCode::from(result.unwrap_or_else(|why| complain(&why)) as u8)
}

fn complain(why: &anyhow::Error) -> Exit {
    let lines = format!("{why:#}").lines().map(printable).collect::<Vec<_>>().join("\n");
    match why.downcast_ref::<Diagnostics>() {
        Some(_) => eprintln!("{lines}"),
        None => eprintln!("{} {lines}", paint::verdict(false, "error:")),
    }
    match why.downcast_ref::<Trouble>() {
        Some(Trouble::Unreachable(_)) => Exit::NotLaunched,
        Some(Trouble::Unknown(_)) => Exit::Unknown,
        _ => Exit::BadInput,
    }
}

/// From this call on, SIGINT, SIGTERM and SIGHUP end the future instead of the process.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

/// The values of `-p`, by name.
fn given(pairs: &[(String, String)]) -> Result<Object> {
    let mut given = Object::new();
    for (name, value) in pairs {
        ensure!(given.insert(name.clone(), value.as_str().into()).is_none(), "`{name}` is given twice");
    }
    Ok(given)
}

/// Parses `KEY=VALUE`.
fn pair<K: std::str::FromStr<Err: ToString>, V: std::str::FromStr<Err: ToString>>(
    text: &str,
) -> Result<(K, V), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.parse().map_err(|why: K::Err| why.to_string())?, value.parse().map_err(|why: V::Err| why.to_string())?))
}
