//! `service`: systemd units, or tables of commands where there is no systemd.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use wvm_types::{Fault, Name, Problems, Short, Span, limits};

use crate::{
    Adapter, Operation, Resource, Secrets,
    command::{Command, Exit, check_argv},
    failed,
    operation::{Call, DONE, Done, NoArguments},
    work::Work,
};

const DEFAULT_TIMEOUT: Span = Span::minutes(10);

pub fn adapter() -> Adapter {
    let operations = vec![
        Operation::read("status", status),
        Operation::change("start", |call, NoArguments {}| change(call, Verb::Start), |_| DONE),
        Operation::change("stop", |call, NoArguments {}| change(call, Verb::Stop), |_| DONE),
        Operation::change("restart", |call, NoArguments {}| change(call, Verb::Restart), |_| DONE),
        Operation::change("reload", |call, NoArguments {}| change(call, Verb::Reload), |_| DONE),
    ];
    Adapter::new("service", Resource::Name, operations)
        .configured_in("service.units", |spec| spec.service.units.keys().collect())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Services {
    /// How to call systemd: through `sudo -n`, say, or with `--user`.
    systemctl: Option<Vec<String>>,
    units: BTreeMap<Name, Short<Unit>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Unit {
    unit: Option<String>,
    status: Option<Vec<String>>,
    start: Option<Vec<String>>,
    stop: Option<Vec<String>>,
    restart: Option<Vec<String>>,
    reload: Option<Vec<String>>,
    env: BTreeMap<String, String>,
    cwd: PathBuf,
    timeout: Option<Span>,
}

impl From<String> for Unit {
    fn from(unit: String) -> Self {
        Self { unit: Some(unit), ..Self::default() }
    }
}

impl Services {
    pub fn check(&mut self, base: &Path, secrets: &Secrets, problems: &mut Problems) {
        if let Some(argv) = &mut self.systemctl {
            problems.take("adapters/service/systemctl", check_argv(argv, base));
        }
        for (name, Short(unit)) in &mut self.units {
            let path = format!("adapters/service/units/{name}");
            problems.take(&path, secrets.fill(unit.env.values_mut()));
            unit.cwd = base.join(&unit.cwd);
            let commands = [&mut unit.status, &mut unit.start, &mut unit.stop, &mut unit.restart, &mut unit.reload];
            let checked = commands.into_iter().flatten().map(|argv| problems.take(&path, check_argv(argv, base)));
            if checked.count() == 0 && unit.unit.is_none() {
                problems.add(path, "give a systemd unit's name, or commands for `start`, `stop` and `status`");
            }
        }
    }
}

impl Unit {
    fn command(&self, call: &Call<'_>, argv: &[String]) -> Command {
        Command {
            argv: argv.into(),
            env: self.env.clone(),
            cwd: self.cwd.clone(),
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            notes: call.adapters.state.command_notes.clone(),
        }
    }

    fn systemd(&self, call: &Call<'_>) -> Option<Systemd> {
        let default = ["systemctl".to_owned()];
        let systemctl = self.command(call, call.spec().service.systemctl.as_deref().unwrap_or(&default));
        Some(Systemd { systemctl, unit: self.unit.clone()? })
    }
}

fn no_command(call: &Call<'_>) -> Fault {
    let capability = call.capability;
    Fault::Denied(format!("`{capability}`: this host names no `{}` command for it", capability.operation()))
}

#[derive(Serialize, JsonSchema)]
struct Status {
    active: bool,
    /// systemd's `ActiveState`, or `masked`. A `status` command gives `active`, `inactive` or `unresponsive`.
    state: String,
}

fn status(call: &Call<'_>, _: NoArguments) -> Result<Work<Status>, Fault> {
    let Short(unit) = call.resource(&call.spec().service.units)?;
    let Some(argv) = &unit.status else {
        let systemd = unit.systemd(call).ok_or_else(|| no_command(call))?;
        return Ok(Work::new(async move { systemd.status().await }));
    };
    let command = unit.command(call, argv);
    let patience = call.bound(command.timeout).duration();
    Ok(Work::new(async move {
        let state = match tokio::time::timeout(patience, command.run(None)).await {
            Err(_) | Ok(Err(Fault::Timeout(_))) => "unresponsive",
            Ok(exit) => state_by_exit(&exit?)?,
        };
        Ok(Status { active: state == "active", state: state.into() })
    }))
}

fn state_by_exit(exit: &Exit) -> Result<&'static str, Fault> {
    match exit.status.code() {
        Some(0) => Ok("active"),
        // A shell exits with these when it cannot run a program. Like a signal, that says nothing of the service.
        Some(126 | 127) | None => Err(failed(format!("its `status` command {}", exit.describe()))),
        Some(_) => Ok("inactive"),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Start,
    Stop,
    Restart,
    Reload,
}

fn change(call: &Call<'_>, verb: Verb) -> Result<Work<Done>, Fault> {
    let Short(unit) = call.resource(&call.spec().service.units)?;
    let capability = call.capability.clone();
    let own = match verb {
        Verb::Start => &unit.start,
        Verb::Stop => &unit.stop,
        Verb::Restart => &unit.restart,
        Verb::Reload => &unit.reload,
    };
    let conclude = move |exit: Exit| match exit.status.success() {
        true => Ok(DONE),
        false => Err(failed(format!("`{capability}` {}", exit.describe()))),
    };
    let (stop, main) = match (own, unit.systemd(call), &unit.stop, &unit.start) {
        (Some(argv), ..) => (None, unit.command(call, argv)),
        (None, Some(systemd), ..) => {
            let timeout = unit.timeout;
            let work = Work::new(async move { conclude(systemd.run_job(verb, timeout).await?) });
            // Killing systemctl would not stop its job.
            return Ok(Work { has_own_timeout: true, ..work.unstoppable(limits::SYSTEMD_JOB.duration()) });
        }
        (None, None, Some(stop), Some(start)) if verb == Verb::Restart => {
            (Some(unit.command(call, stop)), unit.command(call, start))
        }
        _ => return Err(no_command(call)),
    };
    Ok(Work::new(async move {
        if let Some(stop) = stop {
            // Stopping a service that has died usually fails, and that is when a restart is wanted.
            stop.run(None).await?;
        }
        conclude(main.run(None).await?)
    }))
}

/// One unit of systemd. Users' sudo rules spell out these command lines, so they must stay as they are.
struct Systemd {
    systemctl: Command,
    unit: String,
}

impl Systemd {
    async fn run(&self, words: &[&str], timeout: Span) -> Result<Exit, Fault> {
        let mut command = Command { timeout, ..self.systemctl.clone() };
        command.argv.extend([&["--no-ask-password"], words, &["--", &self.unit]].concat().into_iter().map(Into::into));
        command.run(None).await
    }

    async fn status(&self) -> Result<Status, Fault> {
        let exit = self.run(&["show", "--property=LoadState,ActiveState"], self.systemctl.timeout).await?;
        let property = |name: &str| exit.stdout.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        match (property("LoadState"), property("ActiveState")) {
            (_, Some(state @ ("active" | "reloading" | "refreshing"))) => {
                Ok(Status { active: true, state: state.into() })
            }
            (Some("not-found"), _) => Err(failed("systemd has no such unit: correct its name in the host's file")),
            (Some("masked"), _) => Ok(Status { active: false, state: "masked".into() }),
            (_, Some(state)) => Ok(Status { active: false, state: state.into() }),
            _ => Err(failed(format!("systemctl {}", exit.describe()))),
        }
    }

    /// Returns when the job has ended, even if that is after `timeout`, so that nothing is undone beside the job.
    async fn run_job(&self, verb: Verb, timeout: Option<Span>) -> Result<Exit, Fault> {
        let began = Instant::now();
        let exit = match verb {
            Verb::Start => self.start("start").await?,
            Verb::Restart => self.start("restart").await?,
            Verb::Stop => self.run(&["stop"], limits::SYSTEMD_JOB).await?,
            Verb::Reload => self.run(&["reload"], limits::SYSTEMD_JOB).await?,
        };
        match timeout.filter(|timeout| began.elapsed() > timeout.duration()) {
            Some(timeout) => Err(Fault::Timeout(format!(
                "systemd's job took longer than {timeout}, the unit's `timeout` in the host's file. Then systemctl {}",
                exit.describe()
            ))),
            None => Ok(exit),
        }
    }

    /// systemd refuses to start a unit that has hit its start limit, until `reset-failed` clears the count.
    async fn start(&self, verb: &str) -> Result<Exit, Fault> {
        let reset = async || self.run(&["reset-failed"], self.systemctl.timeout).await;
        let has_failed = self.status().await.is_ok_and(|status| status.state == "failed");
        let mut cleared = if has_failed { Some(reset().await?) } else { None };
        let mut exit = self.run(&[verb], limits::SYSTEMD_JOB).await?;
        if !exit.status.success() && cleared.is_none() && exit.stderr.contains("attempted too often") {
            cleared = Some(reset().await?);
            exit = self.run(&[verb], limits::SYSTEMD_JOB).await?;
        }
        if let Some(refusal) = cleared.filter(|it| !it.status.success()) {
            exit.stderr += &format!("A start limit cannot be cleared, since `reset-failed` {}", refusal.describe());
        }
        Ok(exit)
    }
}
