//! From nothing to a run of one's own junction, and from an edit to the next.

use std::{fs, process::Command, time::Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use wvm::local::Fleet;

use crate::rig::{WVM, round};

pub fn measure(fleet: &Fleet) -> Result<Value> {
    // Outside the repository, whose workspace it would otherwise be taken to be in.
    let dir = tempfile::tempdir()?;
    let seconds = |commands: &[&str]| {
        let start = Instant::now();
        for command in commands {
            let mut wvm = Command::new(WVM);
            wvm.args([command, "mine"]).env("WVM_HOME", fleet.home()).env_remove("CARGO_TARGET_DIR");
            let ended = wvm.current_dir(&dir).output()?;
            ensure!(ended.status.success(), "wvm {command}: {}", String::from_utf8_lossy(&ended.stderr));
        }
        Ok(round(start.elapsed().as_secs_f64()))
    };
    let (cold, source) = (seconds(&["new", "build", "run"])?, dir.path().join("mine/src/lib.rs"));
    let more = "\n#[wvm::junction]\nfn added(_: &mut Context) -> Result<u32> {\n    Ok(7)\n}\n";
    fs::write(&source, fs::read_to_string(&source)? + more)?;
    Ok(json!({"cold_s": cold, "after_an_edit_s": seconds(&["build", "run"])?}))
}
