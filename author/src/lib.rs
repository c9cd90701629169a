//! What authors work on: the files of worklets, gauges and bundles, their crates, and their tests.

pub mod artifact;
pub mod chart;
pub mod files;

mod build;
mod bundle;
mod gauge;
mod junctions;
mod lint;
mod local;
mod program;
mod python;
mod rehearsal;
mod replay;
mod scaffold;
mod script;
mod scripted;
mod worklet;

pub use build::{BUILT_FILE, build, is_fresh};
pub use bundle::{BundleFiles, SCHEMA_FILE, Trial};
pub use gauge::{GAUGE_FILE, GaugeFiles};
pub use junctions::Own;
pub use program::{find_program, replay_programs};
pub use python::{SCRIPT_FILE, check_script};
pub use scaffold::{Template, scaffold};
pub use script::{Verdict, run_tests};
pub use worklet::{MANIFEST_FILE, Worklet};

/// The bytes of the modules that a document names.
pub type Uploads = std::collections::BTreeMap<wvm_types::Digest, bytes::Bytes>;
