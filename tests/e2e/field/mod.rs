//! What real hosts bring, on which a reading or a change is easily wrong.

mod brokers;
mod commands;
mod files;
mod logs;
mod network;
mod processes;
mod senders;
mod systemd;

use std::{fs, os::unix::fs::PermissionsExt as _, process::Command};

use serde_json::Value;

use crate::harness::*;

/// The user and the group `nobody`.
const NOBODY: u32 = 65534;

impl TestFleet {
    /// One running host, `a`, whose daemon is `nobody`.
    fn unprivileged(adapters: &str) -> Option<Self> {
        as_root("start a daemon as another user")?;
        let mut fleet = Self::empty();
        fleet.add("a", "fleet=test", adapters);
        fs::set_permissions(&fleet.fleet.dir, fs::Permissions::from_mode(0o755)).unwrap();
        fleet.shell(&format!("chown -R {NOBODY}:{NOBODY} a"));
        // That user may not be able to reach the program by its path.
        let become_nobody = format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups /proc/self/fd/9");
        fleet.start_under("a", &format!("sh -c 'exec 9<\"$1\"; shift; exec {become_nobody} \"$@\"' sh"));
        Some(fleet)
    }

    /// Runs a script in the fleet's folder, and gives its output.
    #[track_caller]
    fn shell(&self, script: &str) -> String {
        let script = format!("PATH=$PATH:/usr/sbin; {script}");
        wvm(Command::new("sh").args(["-ec", &script]).current_dir(&self.fleet.dir)).code(0).stdout.clone()
    }

    /// The answer of a call that must succeed.
    #[track_caller]
    fn answer(&self, capability: &str, with: &str) -> Value {
        let mut entry = self.call(capability, with);
        assert_eq!(entry["outcome"], "ok", "{entry}");
        entry["output"].take()
    }
}
