//! Runs a program: no shell, a clean environment, bounded output, and no survivor if it is cut short.

use std::{
    collections::BTreeMap,
    os::unix::process::ExitStatusExt as _,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::Signal;
use tokio::{
    io::{AsyncRead, AsyncReadExt as _, AsyncWriteExt as _},
    time::timeout,
};
use wvm_types::{Fault, Span, limits, text::clip};

use crate::{failed, family::Family};

const INHERITED: [&str; 8] =
    ["PATH", "HOME", "USER", "LANG", "TZ", "XDG_RUNTIME_DIR", "DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"];
const TERM_GRACE: Duration = Duration::from_millis(300);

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
        let said = [&self.stderr, &self.stdout].map(|text| text.trim()).into_iter().find(|text| !text.is_empty());
        said.map_or(how.clone(), |said| {
            format!("{how}: {}", &said[said.ceil_char_boundary(said.len().saturating_sub(800))..])
        })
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
        let Ok(status) = timeout(self.timeout.duration(), wait).await else {
            family.signal(Signal::TERM);
            tokio::time::sleep(TERM_GRACE).await;
            family.signal(Signal::KILL);
            let _ = timeout(TERM_GRACE, family.wait()).await;
            return Err(Fault::Timeout(format!(
                "`{program}` was still running after {}, and was killed",
                self.timeout
            )));
        };
        let status = status.map_err(failed)?;
        let ((stdout, cut_out), (stderr, cut_err)) = (stdout.finish(), stderr.finish());
        Ok(Exit { status, stdout, stderr, truncated: cut_out || cut_err })
    }
}

/// The first part of what comes through a pipe. The rest is read and dropped, so that the writer never blocks.
struct Capture<P> {
    pipe: Option<P>,
    kept: Vec<u8>,
    truncated: bool,
}

impl<P: AsyncRead + std::os::fd::AsFd + Unpin + Send + 'static> Capture<P> {
    fn of(pipe: Option<P>) -> Self {
        Self { pipe, kept: Vec::new(), truncated: false }
    }

    async fn read(&mut self) {
        let mut chunk = vec![0; 16 * limits::KIB];
        while let Some(pipe) = &mut self.pipe {
            match pipe.read(&mut chunk).await {
                Ok(count @ 1..) => self.keep(&chunk[..count]),
                _ => self.pipe = None,
            }
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        let room = limits::CAPTURE_BYTES - self.kept.len();
        self.truncated |= bytes.len() > room;
        self.kept.extend(&bytes[..bytes.len().min(room)]);
    }

    /// Takes what the command left in the pipe, without waiting for children that hold it open.
    fn finish(mut self) -> (String, bool) {
        if let Some(mut pipe) = self.pipe.take() {
            let mut rest = vec![0; limits::CAPTURE_BYTES + 1];
            let count = rustix::io::read(&pipe, &mut rest[..]).unwrap_or(0);
            self.keep(&rest[..count]);
            // Closing it would kill a service that the command started, the next time that printed.
            tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        }
        (String::from_utf8_lossy(&self.kept).into_owned(), self.truncated)
    }
}
