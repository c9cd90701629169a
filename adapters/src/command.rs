//! Runs a program: no shell, a clean environment, bounded output, and no survivor if it is cut short.

use std::{
    collections::BTreeMap,
    os::unix::process::ExitStatusExt as _,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::Signal;
use tokio::{io::AsyncWriteExt as _, time::timeout};
use wvm_types::{Fault, Span, text::clip};

use crate::{capture::Capture, failed, family::Family};

const INHERITED: [&str; 8] =
    ["PATH", "HOME", "USER", "LANG", "TZ", "XDG_RUNTIME_DIR", "DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"];
const TERM_GRACE: Duration = Duration::from_millis(300);
/// How much of the start and of the end of each stream an error quotes.
const QUOTED_START: usize = 150;
const QUOTED_END: usize = 550;

#[derive(Clone)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: PathBuf,
    pub timeout: Span,
    /// The folder in which running commands are noted.
    pub notes: PathBuf,
}

pub struct Exit {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
}

impl Exit {
    /// How it ended, with the end of what it said.
    pub fn describe(&self) -> String {
        let how = match self.status.code() {
            Some(code) => format!("exited with code {code}"),
            None => format!("was ended by signal {}", self.status.signal().unwrap_or_default()),
        };
        how + &quote_ends(&self.stderr, &self.stdout)
    }
}

/// The reason for a failure is usually the last thing said, on either stream, and sometimes the first.
fn quote_ends(stderr: &str, stdout: &str) -> String {
    let end = |text: &str| match text.ceil_char_boundary(text.len().saturating_sub(QUOTED_END)) {
        ..=QUOTED_START => text.to_owned(),
        cut => format!("{}…{}", &text[..text.floor_char_boundary(QUOTED_START)], &text[cut..]),
    };
    match (stderr.trim(), stdout.trim()) {
        ("", "") => String::new(),
        (said, "") | ("", said) => format!(": {}", end(said)),
        (stderr, stdout) => format!(": {}\nIts output ended: {}", end(stderr), end(stdout)),
    }
}

/// Refuses an empty `argv`, and makes a program such as `./drain` relative to `base`.
pub fn check_argv(argv: &mut [String], base: &Path) -> Result<(), String> {
    let program = argv.first_mut().filter(|program| !program.is_empty());
    let program = program.ok_or("name the program and then its arguments, as in [\"/bin/df\", \"-h\"]")?;
    if program.contains('/') {
        *program = base.join(&*program).to_string_lossy().into_owned();
    }
    Ok(())
}

impl Command {
    pub async fn run(&self, stdin: Option<String>) -> Result<Exit, Fault> {
        let (program, args) = self.argv.split_first().ok_or_else(|| failed("the command is empty"))?;
        let inherited = INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        let mut command = tokio::process::Command::new(program);
        command.args(args).env_clear().envs(inherited).envs(&self.env);
        command.current_dir(&self.cwd).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.stdin(if stdin.is_some() { Stdio::piped() } else { Stdio::null() });
        let mut family = Family::spawn(&mut command, &self.notes).map_err(|error| {
            failed(format!("cannot run `{}` in {}: {error}", clip(program, 200), self.cwd.display()))
        })?;
        let child = family.child().map_err(failed)?;
        let (mut stdout, mut stderr) = (Capture::of(child.stdout.take()), Capture::of(child.stderr.take()));
        let input = child.stdin.take().zip(stdin);
        let feed = async {
            if let Some((mut pipe, text)) = input {
                // A program may exit without reading its input.
                let _ = pipe.write_all(text.as_bytes()).await;
            }
        };
        let talk = async {
            tokio::join!(feed, stdout.read(), stderr.read());
            std::future::pending().await
        };
        let wait = async {
            tokio::select! {
                status = family.wait() => status,
                never = talk => never,
            }
        };
        let status = timeout(self.timeout.duration(), wait).await;
        if status.is_err() {
            family.signal(Signal::TERM);
            tokio::time::sleep(TERM_GRACE).await;
            family.signal(Signal::KILL);
            let _ = timeout(TERM_GRACE, family.wait()).await;
        }
        let (stdout, stderr) = (stdout.finish(), stderr.finish());
        let Ok(status) = status else {
            let said = quote_ends(&stderr.text, &stdout.text);
            let why = format!("`{program}` was still running after {}, and was killed{said}", self.timeout);
            return Err(Fault::Timeout(why));
        };
        let truncated = stdout.truncated || stderr.truncated;
        Ok(Exit { status: status.map_err(failed)?, stdout: stdout.text, stderr: stderr.text, truncated })
    }
}
