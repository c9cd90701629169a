//! Commands, and services that are tables of commands.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn the_start_and_the_end_of_long_output_are_kept_and_the_error_quotes_the_end() {
    let script = "echo first; echo warning >&2; yes progress | head -c 100000; echo FATAL: no space left on device";
    let command = |name: &str, ending: &str| {
        format!("[adapters.exec.commands.{name}]\nargv = ['sh', '-c', '{script}; {ending}']\ntimeout = '5s'\n")
    };
    let fleet = TestFleet::of(&["a"], &(command("fails", "exit 1") + &command("hangs", "sleep 600")));
    let failed = fleet.call("exec.run:fails", "");
    has(&failed["error"], "FATAL: no space left on device");
    let stdout = failed["output"]["stdout"].as_str().unwrap();
    assert!(stdout.starts_with("first\n") && stdout.ends_with("on device\n") && stdout.contains("bytes left out"));
    has(&fleet.call("exec.run:hangs", "")["error"], "FATAL: no space left on device");
}

#[test]
fn a_service_that_prints_outlives_the_daemon_that_started_it() {
    let unit = "[adapters.service.units.api]\ncwd = 'data'\nstart = ['sh', '-c', 'nohup setsid sh api.sh &']";
    let mut fleet = TestFleet::of(&["a"], unit);
    // Each round prints more than a pipe holds.
    let script = "while [ -e api.sh ]; do printf '%0100000d' 0 && printf '%0100000d' 0 >&2 || exit; echo >> rounds; sleep 0.05; done";
    fleet.write("a/data/api.sh", script);
    fleet.answer("service.start:api", "");
    for stop in [Signal::TERM, Signal::KILL] {
        signal(fleet.host("a").pid, stop);
        fleet.await_exit("a");
        let rounds = fleet.read("a/data/rounds").len();
        wait_for("the service to go on", || fleet.read("a/data/rounds").len() > rounds + 3);
        fleet.start("a");
    }
}

#[test]
fn a_service_that_hangs_is_a_sample_and_a_status_command_that_cannot_run_is_unknown() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let adapters = format!(
        "[adapters.service.units]\nown = {{ status = ['sleep', '600'], timeout = '200ms' }}\n\
         default = {{ status = ['sleep', '600'] }}\nbroken = {{ status = ['sh', '-c', 'no-such-program'] }}\n\
         [adapters.http.endpoints]\nslow = {{ url = 'http://{}', timeout = '1h' }}",
        silent.local_addr().unwrap()
    );
    let fleet = TestFleet::of(&["a"], &adapters);
    let probes =
        ["service.status:own", "service.status:default", "service.status:broken", "http.get:slow"].map(|call| {
            let id = call.split_once(':').unwrap().1;
            format!("[[probe]]\nid = '{id}'\ncall = '{call}'\ntimeout = '3s'\nactive = false\n")
        });
    fleet.apply(&format!("name = 'g'\non = 'a'\n{}", probes.concat()));
    for probe in ["g/own", "g/default"] {
        assert_eq!(fleet.sample(probe)["events"][0]["data"], json!({"active": false, "state": "unresponsive"}));
    }
    has(&fleet.sample("g/slow")["events"][0]["data"]["error"], "no answer in");
    has(&fleet.sample("g/broken")["unknown"], "exited with code 127");
}

#[test]
fn a_unit_that_is_refreshing_is_active() {
    // The systemd that the other tests boot is older than that state.
    let systemctl = r"['sh', '-c', 'printf LoadState=loaded\\nActiveState=refreshing\\n']";
    let fleet =
        TestFleet::of(&["a"], &format!("[adapters.service]\nsystemctl = {systemctl}\nunits.api = 'api.service'"));
    assert_eq!(fleet.answer("service.status:api", ""), json!({"active": true, "state": "refreshing"}));
}
