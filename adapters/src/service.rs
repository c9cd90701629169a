//! `service`: systemd units, or tables of commands where there is no systemd.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_types::{Capability, Effect, Fault, Name, Problems, Short, Span};

use crate::{
    Adapter, NoArguments, Prepared, arguments,
    command::{Command, Exit, check_argv},
    failed, resource,
};

const DEFAULT_TIMEOUT: Span = Span::minutes(10);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Services {
    /// How to call systemd: through `sudo -n`, say, or with `--user`.
    systemctl: Option<Vec<String>>,
    units: BTreeMap<Name, Short<Unit>>,
    #[serde(skip)]
    pub notes: PathBuf,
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
    pub fn check(&mut self, (base, secrets): (&Path, &crate::Secrets), problems: &mut Problems) {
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

    fn systemctl(&self, words: &[&str], unit: &str) -> Vec<String> {
        let words = ["--no-ask-password"].iter().chain(words).chain(&["--"]).map(|word| word.to_string());
        self.systemctl
            .clone()
            .unwrap_or(vec!["systemctl".into()])
            .into_iter()
            .chain(words)
            .chain([unit.into()])
            .collect()
    }
}

impl Adapter for Services {
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let Short(unit) = resource(&self.units, call, "service.units")?;
        let NoArguments {} = arguments(call, args)?;
        let timeout = unit.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let command = |argv: &[String]| Command {
            argv: argv.into(),
            env: unit.env.clone(),
            cwd: unit.cwd.clone(),
            timeout,
            notes: self.notes.clone(),
        };
        let operation = call.operation();
        let own = match operation {
            "status" => &unit.status,
            "start" => &unit.start,
            "stop" => &unit.stop,
            "restart" => &unit.restart,
            _ => &unit.reload,
        };
        let (first, main) =
            match (own, &unit.unit, &unit.start) {
                (Some(argv), ..) => (None, command(argv)),
                (None, Some(name), _) if operation == "status" => {
                    let show = command(&self.systemctl(&["show", "--property=LoadState,ActiveState"], name));
                    return Ok(Prepared::new(Effect::Read, Value::Null, async move {
                        systemd_status(&show.run(None).await?)
                    }));
                }
                // Unlike a call over D-Bus, this returns when the job has ended, and with its result.
                (None, Some(name), _) => (None, command(&self.systemctl(&[operation], name))),
                (None, None, Some(start)) if operation == "restart" && unit.stop.is_some() => {
                    (unit.stop.as_deref().map(command), command(start))
                }
                _ => return Err(Fault::Denied(format!("`{call}`: this host names no `{operation}` command for it"))),
            };
        if operation == "status" {
            return Ok(Prepared::new(Effect::Read, Value::Null, async move {
                let active = main.run(None).await?.status.success();
                Ok(json!({"active": active, "state": if active { "active" } else { "inactive" }}))
            }));
        }
        let call = call.clone();
        Ok(Prepared::new(Effect::Change, json!({"ok": true}), async move {
            if let Some(stop) = first {
                // Stopping a service that has died usually fails, and that is when a restart is wanted.
                stop.run(None).await?;
            }
            match main.run(None).await? {
                exit if exit.status.success() => Ok(json!({"ok": true})),
                exit => Err(failed(format!("`{call}` {}", exit.describe()))),
            }
        }))
    }

    fn resources(&self) -> Vec<&Name> {
        self.units.keys().collect()
    }
}

fn systemd_status(exit: &Exit) -> Result<Value, Fault> {
    let property = |name: &str| exit.stdout.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    match (property("LoadState"), property("ActiveState")) {
        (Some("not-found"), _) => Err(failed("systemd has no such unit: correct its name in the host's file")),
        (_, Some(state)) => Ok(json!({"active": matches!(state, "active" | "reloading"), "state": state})),
        _ => Err(failed(format!("systemctl {}", exit.describe()))),
    }
}
