//! The start and the end of what a command prints.

use std::{collections::VecDeque, os::fd::AsFd, process::Stdio};

use rustix::fs::{OFlags, fcntl_setfl};
use tokio::io::{AsyncRead, AsyncReadExt as _};
use wvm_types::limits;

use crate::family::spawn_unprotected;

const HALF: usize = limits::CAPTURE_BYTES / 2;
const CHUNK_BYTES: usize = 16 * limits::KIB;
/// The most that a pipe can hold, unless root has raised that.
const PIPE_BYTES: usize = limits::MIB;

/// Reads all that comes through a pipe, so that the writer never blocks, and drops the middle if there is too much.
pub struct Capture<P> {
    pipe: Option<P>,
    start: Vec<u8>,
    end: VecDeque<u8>,
    dropped: usize,
}

pub struct Captured {
    pub text: String,
    pub truncated: bool,
}

impl<P: AsyncRead + AsFd + Unpin + Send + 'static> Capture<P> {
    pub fn of(pipe: Option<P>) -> Self {
        Self { pipe, start: Vec::new(), end: VecDeque::new(), dropped: 0 }
    }

    pub async fn read(&mut self) {
        let mut chunk = vec![0; CHUNK_BYTES];
        while let Some(pipe) = &mut self.pipe {
            match pipe.read(&mut chunk).await {
                Ok(count @ 1..) => self.keep(&chunk[..count]),
                _ => self.pipe = None,
            }
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        let (start, end) = bytes.split_at(bytes.len().min(HALF - self.start.len()));
        self.start.extend(start);
        self.end.extend(end);
        let excess = self.end.len().saturating_sub(HALF);
        self.end.drain(..excess);
        self.dropped += excess;
    }

    /// Takes what the command left in the pipe, without waiting for children that hold it open.
    pub fn finish(mut self) -> Captured {
        if let Some(pipe) = self.pipe.take()
            && !self.drain(&pipe)
        {
            discard_the_rest(pipe);
        }
        if self.dropped > 0 {
            self.start.extend(format!("…[{} bytes left out]…", self.dropped).as_bytes());
        }
        self.start.extend(self.end);
        Captured { text: String::from_utf8_lossy(&self.start).into_owned(), truncated: self.dropped > 0 }
    }

    /// Reads what is in the pipe now. Says whether every writer has closed it.
    fn drain(&mut self, pipe: &P) -> bool {
        let mut chunk = vec![0; CHUNK_BYTES];
        for _ in 0..=PIPE_BYTES / CHUNK_BYTES {
            match rustix::io::read(pipe, &mut chunk[..]) {
                Ok(0) => return true,
                Ok(count) => self.keep(&chunk[..count]),
                Err(_) => break,
            }
        }
        false
    }
}

/// A service that the command has started still has the pipe, and would die of SIGPIPE if it printed with no reader.
/// So the pipe goes to a `cat`, which outlives the daemon and ends with the service. Without one the daemon reads on.
fn discard_the_rest<P: AsyncRead + AsFd + Unpin + Send + 'static>(mut pipe: P) {
    let hand_over = || {
        let mut cat = tokio::process::Command::new("cat");
        cat.stdin(pipe.as_fd().try_clone_to_owned()?).stdout(Stdio::null()).stderr(Stdio::null());
        fcntl_setfl(&pipe, OFlags::empty())?;
        spawn_unprotected(cat.current_dir("/").process_group(0))
    };
    match hand_over() {
        Ok(mut cat) => drop(tokio::spawn(async move { cat.wait().await })),
        Err(_) if fcntl_setfl(&pipe, OFlags::NONBLOCK).is_ok() => {
            tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        }
        Err(_) => {}
    }
}
