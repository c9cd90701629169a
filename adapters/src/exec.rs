//! `exec.run`: the commands that a host names, with the arguments that it lets a worklet add.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Capability, Effect, Fault, Name, Pattern, Problems, Span, text::clip};

use crate::{
    Adapter, AdaptersSpec, Operation, Resource, Secrets,
    command::{Command, check_argv},
    operation::Call,
    scalar::Scalar,
    work::Work,
};

const DEFAULT_TIMEOUT: Span = Span::minutes(10);

pub fn adapter() -> Adapter {
    let dry_run = |_: &Run| Output { ok: true, code: Some(0), ..Output::default() };
    Adapter::new("exec", Resource::Name, vec![Operation::configured("run", effect, run, dry_run)])
        .configured_in("exec.commands", |spec| spec.exec.commands.keys().collect())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Exec {
    commands: BTreeMap<Name, Named>,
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

impl Exec {
    pub fn check(&mut self, base: &Path, secrets: &Secrets, problems: &mut Problems) {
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

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    /// Each must match the pattern that the host's file has at its place.
    #[serde(default)]
    args: Vec<Scalar>,
    stdin: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
struct Output {
    /// Whether the exit code is among the command's `ok_codes`.
    ok: bool,
    /// It is null if a signal ended the command.
    code: Option<i32>,
    stdout: String,
    stderr: String,
    /// Whether the middle of either stream was left out.
    truncated: bool,
    error: Option<String>,
}

fn effect(spec: &AdaptersSpec, capability: &Capability) -> Option<Effect> {
    spec.exec.commands.get(capability.resource().0)?.effect
}

fn run(call: &Call<'_>, Run { args, stdin }: Run) -> Result<Work<Output>, Fault> {
    let named = call.resource(&call.spec().exec.commands)?;
    if args.len() > named.args.len() {
        return Err(Fault::Denied(format!(
            "`{}` was given {} arguments, and this host's `args` has patterns for {}",
            call.capability,
            args.len(),
            named.args.len()
        )));
    }
    let mut argv = named.argv.clone();
    for (Scalar(arg), pattern) in args.into_iter().zip(&named.args) {
        if !pattern.matches(&arg) {
            return Err(Fault::Denied(format!(
                "`{}`: the argument {:?} does not match this host's pattern `{pattern}`",
                call.capability,
                clip(&arg, 80)
            )));
        }
        argv.push(arg);
    }
    let command = Command {
        argv,
        env: named.env.clone(),
        cwd: named.cwd.clone(),
        timeout: named.timeout.unwrap_or(DEFAULT_TIMEOUT),
        notes: call.adapters.state.command_notes.clone(),
    };
    let ok_codes = named.ok_codes.clone().unwrap_or(vec![0]);
    Ok(Work::new(async move {
        let exit = command.run(stdin).await?;
        let code = exit.status.code();
        let ok = code.is_some_and(|code| ok_codes.contains(&code));
        let error = (!ok).then(|| exit.describe());
        Ok(Output { ok, code, stdout: exit.stdout, stderr: exit.stderr, truncated: exit.truncated, error })
    }))
}
