//! The `service` adapter with the real `systemctl`. python3-dbusmock plays systemd, on a bus of the test's own.

use std::process::Command;

use serde_json::json;

use crate::harness::*;

const SYSTEMD: [&str; 2] = ["org.freedesktop.systemd1", "/org/freedesktop/systemd1"];
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
/// As in systemd, the call only queues a job, and a signal says later how that ended.
const RESTART: &str = "from gi.repository import GLib; ret = '/org/freedesktop/systemd1/job/1'; \
    GLib.timeout_add(50, self.EmitSignal, '', 'JobRemoved', 'uoss', [1, ret, args[0], 'done' if args[0] == 'good.service' else 'failed'])";

#[test]
fn a_restart_waits_for_its_job_and_fails_with_it() {
    if ["systemctl", "busctl", "dbus-daemon"].iter().any(|name| program(&[name]).is_none()) {
        return;
    }
    if !Command::new("/usr/bin/python3").args(["-c", "import dbusmock"]).status().is_ok_and(|status| status.success()) {
        return skip("python3-dbusmock");
    }
    let mut fleet = TestFleet::empty();
    let (dir, bus) = (fleet.fleet.dir.clone(), format!("unix:path={}", fleet.path("bus").display()));
    let _bus = Guard::spawn(Command::new("dbus-daemon").args(["--session", "--nofork", "--address", &bus]));
    wait_for("the bus", || dir.join("bus").exists());
    let _systemd = Guard::spawn(
        Command::new("/usr/bin/python3")
            .args(["-m", "dbusmock"])
            .args(SYSTEMD)
            .arg(MANAGER)
            .env("DBUS_SESSION_BUS_ADDRESS", &bus),
    );
    let mock = |args: &[&str]| {
        let mut busctl = Command::new("busctl");
        busctl
            .args(["--address", &bus, "--auto-start=no", "call"])
            .args(SYSTEMD)
            .arg("org.freedesktop.DBus.Mock")
            .args(args);
        busctl.output().unwrap().status.success()
    };
    wait_for("the mock", || mock(&["AddMethod", "sssss", MANAGER, "RestartUnit", "ss", "o", RESTART]));
    let mut units =
        "[adapters.service]\nsystemctl = [\"systemctl\", \"--user\"]\n[adapters.service.units]\n".to_owned();
    for (name, load, active) in
        [("good", "loaded", "active"), ("bad", "loaded", "failed"), ("typo", "not-found", "inactive")]
    {
        let path = format!("{}/unit/{name}_2eservice", SYSTEMD[1]);
        let unit =
            [&path, "org.freedesktop.systemd1.Unit", "2", "LoadState", "s", load, "ActiveState", "s", active, "0"];
        assert!(mock(&[&["AddObject", "ssa{sv}a(ssss)"], &unit[..]].concat()));
        let env = format!("XDG_RUNTIME_DIR = {}, DBUS_SESSION_BUS_ADDRESS = \"{bus}\"", json!(dir));
        units += &format!("{name} = {{ unit = \"{name}.service\", env = {{ {env} }} }}\n");
    }
    fleet.add("a", "fleet=test", &units);
    fleet.start_all();

    assert_eq!(fleet.call("service.restart:good", "")["outcome"], "ok");
    has(&fleet.call("service.restart:bad", "")["error"], "Job for bad.service failed");
    assert_eq!(fleet.call("service.status:good", "")["output"], json!({"active": true, "state": "active"}));
    assert_eq!(fleet.call("service.status:bad", "")["output"], json!({"active": false, "state": "failed"}));
    has(&fleet.call("service.status:typo", "")["error"], "no such unit");
}
