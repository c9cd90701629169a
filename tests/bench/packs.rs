//! What packs cost an idle host, and how soon they have nginx back, beside Monit. `packs.py` measures both.

use std::{fs, process::Command, time::Duration};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};

use self::containers::{Containers, HAS_BOOTED};
use crate::rig::{in_repository, scratch};

#[path = "../machines/mod.rs"]
mod containers;

pub async fn measure() -> Result<Value> {
    if !rustix::process::geteuid().is_root() {
        return Ok(json!({"skipped": "booting a container takes root"}));
    }
    let dir = scratch()?;
    let fetched = Command::new("apt-get").args(["download", "-qq", "monit", "chrony"]).current_dir(&dir).status()?;
    ensure!(fetched.success(), "apt-get could not fetch Monit and chrony");
    let packages = fs::read_dir(&dir)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let machines = Containers::start(&["one"], &Vec::from_iter(packages.iter().map(AsRef::as_ref)))?;
    let boot = async {
        while !machines.command("one", HAS_BOOTED).output()?.status.success() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(Duration::from_secs(60), boot).await.context("the machine has not booted")??;
    let mut script = String::new();
    for (from, to) in [("tests/e2e/packs.sh", "/srv/packs.sh"), ("tests/bench/packs.py", "/srv/packs.py")] {
        script += &format!("sudo tee {to} >/dev/null <<'SCRIPT'\n{}SCRIPT\n", fs::read_to_string(in_repository(from))?);
    }
    let ended = machines.command("one", &(script + "sudo python3 /srv/packs.py")).output()?;
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
    Ok(serde_json::from_slice(&ended.stdout)?)
}
