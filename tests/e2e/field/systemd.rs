//! The packaged daemon, which is not root, under a real systemd.

use serde_json::{Value, json};

use crate::{harness::*, machines::Machines, manual::shell_blocks};

const SETUP: &str = r#"
unit() { printf '[Unit]\nStartLimitIntervalSec=1h\nStartLimitBurst=2\n[Service]\n%b\n' "$2" | sudo tee /etc/systemd/system/$1.service; }
unit stubborn 'ExecStart=/bin/sh -c "trap : TERM; while :; do sleep 1; done"\nTimeoutStopSec=65'
unit slow 'ExecStart=/bin/sleep 600\nExecStopPost=/bin/sleep 4'
unit crashing 'ExecStart=/bin/sh -c "test -e /tmp/mended && exec sleep 600"\nRestart=on-failure'
unit often 'ExecStart=/bin/sleep 600'
unit starting 'Type=notify\nExecStart=/bin/sleep 600\nTimeoutStartSec=1h'
sudo systemctl mask hidden.service
sudo systemctl start --no-block stubborn slow crashing starting
sudo tee /etc/polkit-1/rules.d/50-wvm.rules <<'END'
polkit.addRule(function (action, subject) {
    if (subject.user == "wvm" && ["restart", "reset-failed"].indexOf(action.lookup("verb")) >= 0) {
        return polkit.Result.YES;
    }
});
END
sudo tee -a /etc/wvm/wvm.toml <<'END'
[adapters.service.units]
stubborn = "stubborn.service"
slow = "slow.service"
crashing = "crashing.service"
often = "often.service"
starting = "starting.service"
hidden = "hidden.service"
own = { start = ["sh", "-c", "nohup setsid sh -c 'while echo x; do echo >> /var/lib/wvm/rounds; sleep 0.1; done' &"] }

[adapters.exec.commands]
undo = { argv = ["sh", "-c", "systemctl show --value --property=Job slow.service > /var/lib/wvm/job-at-undo"] }
scores = { argv = ["sh", "-c", "cat /proc/self/oom_score_adj; sleep 1; cat /proc/$PPID/oom_score_adj"] }

[[grant]]
to = "role:admin"
allow = ["*"]
END
sudo systemctl reload wvm
"#;

#[test]
fn units_are_read_and_restarted_as_systemd_really_has_them() {
    let Some(machines) = Machines::boot(&["lb-1"]) else { return };
    let shell = |script: &str| machines.run("lb-1", script).code(0).stdout.clone();
    for block in &shell_blocks("docs/deploy.md")[..2] {
        shell(block);
    }
    shell(SETUP);
    wait_for("the reload", || shell("sudo journalctl -u wvm").contains("reloaded /etc"));
    let run = |call: &str, more: &str| -> Value {
        let manifest = format!("name = 'w'\n[[step]]\nid = 's'\ncall = '{call}'\n{more}");
        machines
            .run("lb-1", &format!("file=$(mktemp); cat > $file <<'END'\n{manifest}\nEND\nwvm run $file --json"))
            .json()
    };
    let state = |unit: &str| run(&format!("service.status:{unit}"), "")["trail"][0]["output"].take();

    std::thread::scope(|scope| {
        // systemd takes longer over this than a step's default timeout.
        let stubborn = scope.spawn(|| run("service.restart:stubborn", ""));

        assert_eq!(state("starting"), json!({"active": false, "state": "activating"}));
        assert_eq!(state("hidden"), json!({"active": false, "state": "masked"}));

        wait_for("the start limit", || state("crashing")["state"] == "failed");
        machines.run("lb-1", "touch /tmp/mended; sudo systemctl restart crashing").code(1);
        assert_eq!(run("service.restart:crashing", "")["status"], "succeeded");
        assert_eq!(state("crashing")["active"], true);
        for _ in 0..4 {
            assert_eq!(run("service.restart:often", "")["status"], "succeeded");
        }

        let cut_short = run("service.restart:slow", "jacket = { timeout = '1s' }\nundo = { call = 'exec.run:undo' }");
        assert_eq!(trail(&cut_short), ["s@lb-1 timeout", "s@lb-1 undone"]);
        assert_eq!(shell("sudo cat /var/lib/wvm/job-at-undo").trim(), "");

        assert_eq!(stubborn.join().unwrap()["status"], "succeeded");
    });

    // A container may not be allowed to lower a score, and the daemon then has that of its systemd.
    let own = shell("cat /proc/$(systemctl show --value --property=MainPID wvm)/oom_score_adj");
    let inherited = own.trim().parse::<i32>().unwrap().max(0);
    assert_eq!(run("exec.run:scores", "")["trail"][0]["output"]["stdout"], format!("{inherited}\n{own}"));
    assert_eq!(shell("systemctl show --value --property=OOMPolicy wvm"), "continue\n");

    assert_eq!(run("service.start:own", "")["status"], "succeeded");
    shell("sudo systemctl restart wvm");
    let rounds = || shell("sudo cat /var/lib/wvm/rounds").len();
    let before = rounds();
    wait_for("the service to outlive the daemon", || rounds() > before + 3);
}
