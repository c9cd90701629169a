//! What the adapters answer. A field that an answer lacks takes its default, so a test need script only those that
//! matter, and a host of an earlier release can answer too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Error, Result};

macro_rules! answers {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        $item
    )*};
}

answers! {
    pub struct Facts {
        pub name: String,
        pub labels: BTreeMap<String, String>,
        pub hostname: String,
        pub os: String,
        pub kernel: String,
        pub arch: String,
        pub cpus: u32,
        pub memory_bytes: u64,
        pub uptime_seconds: u64,
        pub boot_id: Option<String>,
    }

    pub struct Metrics {
        pub load1: f64,
        pub load5: f64,
        pub load15: f64,
        pub cpu_percent: f64,
        pub memory_available_bytes: u64,
        pub memory_used_percent: f64,
        /// The limit of the daemon's container, or else the machine's memory.
        pub memory_limit_bytes: u64,
        pub memory_limit_used_percent: f64,
        /// By mount point.
        pub disks: BTreeMap<String, Disk>,
        /// The disk under each of the host's file roots.
        pub roots: BTreeMap<String, Disk>,
    }

    pub struct Disk {
        pub total_bytes: u64,
        pub free_bytes: u64,
        pub used_percent: f64,
        pub inodes_used_percent: f64,
    }

    pub struct Entry {
        pub name: String,
        /// Only a name that no capability can spell has this form of it. See [`crate::adapters::Files::remove_entry`].
        pub escaped_name: Option<String>,
        /// `file`, `directory`, `link` or `other`.
        pub kind: String,
        pub size: u64,
        /// Seconds since the last change.
        pub age_seconds: u64,
    }

    pub struct Listing {
        /// By name.
        pub entries: Vec<Entry>,
        /// Whether more follow the last of these.
        pub truncated: bool,
    }

    pub struct Lines {
        pub lines: Vec<String>,
        /// With a pattern, the file of each line.
        pub files: Vec<String>,
        /// Where the next call goes on from.
        pub cursor: Option<String>,
        /// What is left for the next call.
        pub lag_bytes: u64,
        pub lost: Vec<Loss>,
        pub skipped: Vec<Skipped>,
    }

    /// A stretch of a log that will never be read.
    pub struct Loss {
        pub file: String,
        pub reason: String,
        /// As many as are known to be lost.
        pub bytes: u64,
    }

    /// A file that cannot be read for now.
    pub struct Skipped {
        pub file: String,
        pub error: String,
    }

    pub struct Stat {
        /// If it is false, the other fields are empty.
        pub exists: bool,
        pub size: u64,
        /// In RFC 3339.
        pub modified: String,
        /// The permissions, as four octal digits.
        pub mode: String,
        pub uid: u32,
        pub gid: u32,
        /// Nothing for a file that is too large to hash.
        pub sha256: Option<String>,
    }

    pub struct Written {
        pub bytes: u64,
        /// False if the file was overwritten in place.
        pub atomic: bool,
    }

    pub struct Certificate {
        pub subject: String,
        pub issuer: String,
        /// In RFC 3339.
        pub expires: String,
        pub days_left: f64,
        /// The least of `days_left` and the same figure for each certificate that vouches for this one.
        pub chain_days_left: Option<f64>,
    }

    pub struct Scrape {
        pub series: Vec<Series>,
        /// How many values were NaN, and so were left out.
        pub nan_values: u64,
    }

    pub struct Series {
        pub labels: BTreeMap<String, String>,
        /// By the name of each metric.
        #[serde(flatten)]
        pub values: BTreeMap<String, Option<f64>>,
    }

    pub struct Names {
        pub names: Vec<Found>,
        pub truncated: bool,
        /// Why there are none.
        pub error: Option<String>,
    }

    /// One thing in the name tree.
    pub struct Found {
        pub name: String,
        /// Its own name, if an alias led to it.
        pub target: Option<String>,
        /// `directory`, `host`, `stream`, `service`, `resident` or `alias`.
        pub kind: String,
        pub host: Option<String>,
        pub down: bool,
        pub attributes: BTreeMap<String, Value>,
        pub resident: Option<String>,
        pub error: Option<String>,
    }

    pub struct RunPage {
        pub runs: Vec<Glimpse>,
        /// Hosts that did not answer, and may know of more.
        pub unreachable: Vec<String>,
        pub next: Option<String>,
    }

    /// A run of another worklet, with as much of its state as that worklet shows.
    pub struct Glimpse {
        pub id: String,
        pub name: String,
        pub step: Option<String>,
        pub state: BTreeMap<String, Value>,
    }

    pub struct Amended {
        pub run: String,
        /// `made`, `refused` or `pending`.
        pub outcome: String,
        pub error: Option<String>,
        pub unreachable: Vec<String>,
    }

    pub struct Launched {
        /// Whether the rule fired.
        pub ok: bool,
        pub run: Option<String>,
        pub error: Option<String>,
    }

    pub struct Output {
        /// Whether the exit code is among the command's `ok_codes`.
        pub ok: bool,
        /// Nothing if a signal ended it.
        pub code: Option<i32>,
        pub stdout: String,
        pub stderr: String,
        pub truncated: bool,
        pub error: Option<String>,
    }

    pub struct ServiceStatus {
        pub active: bool,
        pub state: String,
    }

    pub struct ProcessInfo {
        pub pid: i32,
        pub name: String,
        pub uid: u32,
        pub rss_bytes: u64,
        /// Of one core, since the last listing.
        pub cpu_percent: f64,
        /// `running`, `sleeping`, `blocked`, `stopped` or `idle`.
        pub state: String,
        pub age_seconds: u64,
        pub threads: u64,
        /// Nothing if the daemon may not see the process's descriptors.
        pub open_files: Option<u64>,
    }

    /// The answer of an HTTP or TCP endpoint, or why there was none.
    pub struct Response {
        pub ok: bool,
        pub status: Option<u16>,
        pub body: String,
        pub truncated: bool,
        pub error: Option<String>,
        pub elapsed_ms: f64,
    }
}

impl Response {
    /// Whether it answered; for HTTP, with a status of 2xx.
    pub fn ok(&self) -> bool {
        self.ok
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(&self.body)?)
    }
}

impl Output {
    /// Turns an exit code outside `ok_codes` into an error.
    pub fn checked(self) -> Result<Self> {
        if self.ok {
            return Ok(self);
        }
        Err(Error::new(self.error.as_deref().unwrap_or("the command failed")).with_output(self))
    }
}
