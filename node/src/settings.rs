//! All that a reload or a renewed certificate can change.

use std::sync::Arc;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::watch;
use wvm_fleet::{Authority, MemberFlags};
use wvm_jacket::Calendar;
use wvm_registry::oci::Address;
use wvm_types::{Attributes, Path, Signer, Span, limits};

use crate::Machine;

#[derive(Clone)]
pub struct Settings {
    pub signer: Signer,
    /// Where other hosts reach this one.
    pub address: String,
    /// Where this host looks for the others.
    pub seeds: Vec<String>,
    pub flags: MemberFlags,
    /// Only a host that enrols others has the authority.
    pub authority: Option<Arc<Authority>>,
    pub machine: Arc<dyn Machine>,
    pub maintenance: Calendar,
    pub exports: Vec<(Path, Attributes)>,
    pub registries: Vec<Address>,
    pub limits: Limits,
}

/// The settings that are in force, which all the parts of a host share.
#[derive(Clone)]
pub(crate) struct CurrentSettings(watch::Sender<Arc<Settings>>);

impl CurrentSettings {
    pub fn new(settings: Settings) -> Self {
        Self(watch::Sender::new(Arc::new(settings)))
    }

    pub fn get(&self) -> Arc<Settings> {
        self.0.borrow().clone()
    }

    pub fn set(&self, settings: Settings) {
        self.0.send_replace(Arc::new(settings));
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Settings>> {
        self.0.subscribe()
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The largest module that the host takes.
    #[schemars(with = "String")]
    pub module_size: ByteSize,
    #[schemars(with = "String")]
    pub module_cache: ByteSize,
    #[schemars(with = "String")]
    pub compiled_cache: ByteSize,
    /// The compiled code that is kept on disk, for after a restart.
    #[schemars(with = "String")]
    pub compiled_disk: ByteSize,
    #[schemars(with = "String")]
    pub junction_memory: ByteSize,
    /// The processor time that compiling one module may take.
    pub compile_time: Span,
    /// How many steps run at once.
    pub junctions: usize,
    /// How many runs are held in memory.
    pub runs: usize,
    pub history: Span,
    pub audit: Span,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            module_size: ByteSize::mib(32),
            module_cache: ByteSize::mib(256),
            compiled_cache: ByteSize::mib(64),
            compiled_disk: ByteSize::mib(256),
            junction_memory: ByteSize::mib(64),
            compile_time: Span::minutes(5),
            junctions: limits::JUNCTIONS_RUNNING,
            runs: limits::RUNS_HELD,
            history: Span::days(30),
            audit: Span::days(365),
        }
    }
}

impl Limits {
    pub fn module_bytes(&self) -> usize {
        self.module_size.as_u64().try_into().unwrap_or(usize::MAX)
    }

    /// The memory that one junction may have.
    pub fn junction_bytes(&self) -> usize {
        self.junction_memory.as_u64().try_into().unwrap_or(usize::MAX)
    }
}
