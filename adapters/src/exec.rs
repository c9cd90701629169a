//! `exec.run`: the commands that a host names, with the arguments that it lets a worklet add.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_types::{Capability, Effect, Fault, Name, Pattern, Problems, Span, text::clip};

use crate::{
    Adapter, Prepared, arguments,
    command::{Command, check_argv},
    resource,
    scalar::Scalar,
};

const DEFAULT_TIMEOUT: Span = Span::minutes(10);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Exec {
    commands: BTreeMap<Name, Named>,
    #[serde(skip)]
    pub notes: PathBuf,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `argv`")]
struct Named {
    argv: Vec<String>,
    #[serde(default)]
    args: Vec<Pattern>,
    effect: Option<Effect>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    cwd: PathBuf,
    timeout: Option<Span>,
    ok_codes: Option<Vec<i32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    #[serde(default)]
    args: Vec<Scalar>,
    stdin: Option<String>,
}

impl Exec {
    pub fn effect(&self, call: &Capability) -> Option<Effect> {
        self.commands.get(call.resource().0)?.effect
    }

    pub fn check(&mut self, (base, secrets): (&Path, &crate::Secrets), problems: &mut Problems) {
        for (name, command) in &mut self.commands {
            problems.take(format!("adapters/exec/commands/{name}/argv"), check_argv(&mut command.argv, base));
            problems.take(format!("adapters/exec/commands/{name}/env"), secrets.fill(command.env.values_mut()));
            problems.add_if([(
                command.argv.iter().any(|it| it.contains("${secret.")),
                format!("adapters/exec/commands/{name}/argv"),
                "every user of the machine can read a command's arguments: put the secret in `env`",
            )]);
            command.cwd = base.join(&command.cwd);
        }
    }
}

impl Adapter for Exec {
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let named = resource(&self.commands, call, "exec.commands")?;
        let Run { args, stdin } = arguments(call, args)?;
        if args.len() > named.args.len() {
            let (given, most) = (args.len(), named.args.len());
            let why = format!("`{call}` was given {given} arguments, and this host's `args` has patterns for {most}");
            return Err(Fault::Denied(why));
        }
        let mut argv = named.argv.clone();
        for (Scalar(arg), pattern) in args.into_iter().zip(&named.args) {
            if !pattern.matches(&arg) {
                let why = format!(
                    "`{call}`: the argument {:?} does not match this host's pattern `{pattern}`",
                    clip(&arg, 80)
                );
                return Err(Fault::Denied(why));
            }
            argv.push(arg);
        }
        let timeout = named.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let command =
            Command { argv, env: named.env.clone(), cwd: named.cwd.clone(), timeout, notes: self.notes.clone() };
        let ok_codes = named.ok_codes.clone().unwrap_or(vec![0]);
        let rehearsal = json!({"ok": true, "code": 0, "stdout": "", "stderr": "", "truncated": false, "error": null});
        Ok(Prepared::new(named.effect.unwrap_or(Effect::Change), rehearsal, async move {
            let exit = command.run(stdin).await?;
            let ok = exit.status.code().is_some_and(|code| ok_codes.contains(&code));
            Ok(json!({
                "ok": ok, "code": exit.status.code(), "stdout": exit.stdout, "stderr": exit.stderr,
                "truncated": exit.truncated, "error": (!ok).then(|| exit.describe()),
            }))
        }))
    }

    fn resources(&self) -> Vec<&Name> {
        self.commands.keys().collect()
    }
}
