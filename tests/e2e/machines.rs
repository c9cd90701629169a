//! Throwaway machines under a real systemd.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use crate::harness::*;

/// What `machines.sh` has booted.
pub struct Machines {
    script: Child,
    _dir: TempDir,
}

impl Machines {
    pub fn boot(names: &[&str]) -> Option<Self> {
        as_root("boot containers")?;
        for needed in ["systemd-nspawn", "dpkg-shlibdeps", "nginx", "sudo", "pkaction", "ip"] {
            program(&[needed])?;
        }
        let dir = tempfile::Builder::new().prefix("wvm-").tempdir().unwrap();
        let package = wvm(Command::new(in_repository("xtask/deb")).arg(dir.path()).arg(WVM)).code(0).stdout.clone();
        let roots = dir.path().join("machines");
        fs::create_dir(&roots).unwrap();
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--mount", "--net", "--pid", "--fork", "--mount-proc"])
            .arg(in_repository("tests/e2e/machines.sh"));
        let script = unshare.arg(roots).arg(package.trim()).args(names).stdin(Stdio::piped()).spawn().unwrap();
        let machines = Self { script, _dir: dir };
        for name in names {
            wait_for("a machine to boot", || {
                machines.run(name, "systemctl is-active nginx multi-user.target").stdout == "active\nactive\n"
            });
        }
        Some(machines)
    }

    /// Runs a script as `sam`, who has sudo and the package in the home folder.
    pub fn run(&self, name: &str, script: &str) -> Output {
        let children = |pid: &str| fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        let is_it = |pid: &&str| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|it| it.contains(&format!("--machine\0{name}\0")))
        };
        let containers = children(children(&self.script.id().to_string()).trim());
        let systemd = containers.split(' ').find(is_it).map(children).unwrap_or_default();
        let mut enter = Command::new("nsenter");
        enter.args([
            "--all",
            "--target",
            systemd.trim(),
            "runuser",
            "--user",
            "sam",
            "--",
            "bash",
            "-ec",
            &format!("cd\n{script}"),
        ]);
        wvm(enter.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"))
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        // This closes its standard input.
        self.script.wait().unwrap();
    }
}
