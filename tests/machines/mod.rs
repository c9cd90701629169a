//! Throwaway machines under a real systemd, for the tests and the benchmark. They need root.

use std::{
    fs, io,
    path::Path,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// A machine has booted once this succeeds.
pub const HAS_BOOTED: &str = "systemctl is-active nginx && systemctl is-active multi-user.target";

/// What `boot.sh` is booting, or has booted.
pub struct Containers {
    script: Child,
    _dir: TempDir,
}

impl Containers {
    /// The home folder of `sam` on each machine has the package of this build, and these other packages.
    pub fn start(names: &[&str], packages: &[&Path]) -> io::Result<Self> {
        let dir = tempfile::Builder::new().prefix("wvm-").tempdir()?;
        let (folder, roots) = (dir.path().join("packages"), dir.path().join("machines"));
        fs::create_dir(&folder)?;
        fs::create_dir(&roots)?;
        let built =
            Command::new(format!("{REPOSITORY}/xtask/deb")).arg(&folder).arg(env!("CARGO_BIN_EXE_wvm")).output()?;
        if !built.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&built.stderr)));
        }
        for package in packages {
            fs::copy(package, folder.join(package.file_name().unwrap_or_default()))?;
        }
        let script = Command::new("unshare")
            .args(["--mount", "--net", "--pid", "--fork", "--mount-proc"])
            .arg(format!("{REPOSITORY}/tests/machines/boot.sh"))
            .args([roots, folder])
            .args(names)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { script, _dir: dir })
    }

    /// The command that runs a script as `sam`, who has sudo.
    pub fn command(&self, name: &str, script: &str) -> Command {
        let children = |pid: &str| fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        let is_it = |pid: &&str| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|it| it.contains(&format!("--machine\0{name}\0")))
        };
        let booters = children(children(&self.script.id().to_string()).trim());
        let containers: String = booters.split_whitespace().map(children).collect();
        let systemd = containers.split(' ').find(is_it).map(children).unwrap_or_default();
        let mut enter = Command::new("nsenter");
        enter.args(["--all", "--target", systemd.trim(), "runuser", "--user", "sam", "--", "bash", "-ec"]);
        enter.arg(format!("cd\n{script}"));
        enter.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        enter
    }
}

impl Drop for Containers {
    fn drop(&mut self) {
        // This closes its standard input.
        if let Err(why) = self.script.wait() {
            eprintln!("the machines may still be running: {why}");
        }
    }
}
