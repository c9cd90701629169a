//! Scripts on throwaway machines under a real systemd.

use std::path::Path;

use crate::harness::*;

#[path = "../machines/mod.rs"]
mod containers;

pub struct Machines(containers::Containers);

impl Machines {
    pub fn boot(names: &[&str]) -> Option<Self> {
        Self::boot_with(names, &[])
    }

    /// The home folder of `sam` also has these packages.
    pub fn boot_with(names: &[&str], packages: &[&Path]) -> Option<Self> {
        as_root("boot containers")?;
        for needed in ["systemd-nspawn", "dpkg-shlibdeps", "nginx", "sudo", "pkaction", "ip"] {
            program(&[needed])?;
        }
        let machines = containers::Containers::start(names, packages).unwrap();
        for name in names {
            let has_booted = || machines.command(name, containers::HAS_BOOTED).output().unwrap().status.success();
            wait_for("a machine to boot", has_booted);
        }
        Some(Self(machines))
    }

    /// Runs a script as `sam`, who has sudo and the package in the home folder.
    pub fn run(&self, name: &str, script: &str) -> Output {
        wvm(&mut self.0.command(name, script))
    }
}
