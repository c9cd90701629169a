//! The commands of the tutorial and of the deployment guide, read from those pages and run as they stand.

use std::{fs, path::Path, process::Command};

use wvm::local::free_port;

use crate::{harness::*, machines::Machines, packs::install_script};

pub fn shell_blocks(page: &str) -> Vec<String> {
    code_blocks(page, "sh")
}

pub fn code_blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(in_repository(page)).unwrap();
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned()).collect()
}

/// Runs the tutorial's last block, however the test ends.
struct Finally<F: Fn()>(F);

impl<F: Fn()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn the_tutorial_ends_in_a_repair() {
    if program(&["python3"]).and_then(|_| program(&["curl"])).is_none() {
        return;
    }
    let (dir, port) = (tempfile::tempdir().unwrap(), free_port().unwrap().port().to_string());
    let path = format!("{}:{}", Path::new(WVM).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let run = |script: &str| {
        let mut bash = Command::new("bash");
        bash.args(["-ec", &script.replace("8099", &port)]).current_dir(&dir);
        wvm(bash.env_clear().env("PATH", &path).env("HOME", dir.path()))
    };
    let go_on = |block: &str| run(&format!("cd first-fleet; export WVM_HOME=$PWD/fleet/operator\n{block}"));
    let [start, service, repair, gauge, kill, look, stop] = shell_blocks("docs/tutorial.md").try_into().unwrap();
    let _finally = Finally(|| drop(go_on(&stop)));
    run(&start).code(0).says("host-3");
    go_on(&service).code(0);
    wait_for("the reload", || go_on("grep reloaded fleet/host-2/wvm.log").status == Some(0));
    go_on(&repair).code(0).says("200 OK");
    go_on(&gauge).code(0);
    go_on(&kill).code(0);
    let seen = until("the repair", || Some(go_on(&look)).filter(|it| it.stdout.ends_with("\n2\n")));
    seen.says("site-down/down");
    go_on(&stop).code(0).says("Stopped 3 daemons");
}

#[test]
fn the_deployment_guide_brings_up_three_machines_that_repair_nginx() {
    let Some(machines) = Machines::boot(&["lb-1", "web-1", "web-2"]) else { return };

    install_script(&machines, "lb-1");
    machines.run("lb-1", "sudo bash /srv/packs.sh receiver").code(0);

    let (mut token, mut last) = (String::new(), String::new());
    for block in shell_blocks("docs/deploy.md") {
        let Some(places) = block.lines().next().unwrap().strip_prefix("# On ") else { continue };
        for host in places.split([',', ' ']).filter(|word| word.contains('-')) {
            let script = block.replace("TOKEN", &token).replace("WEBHOOK", "http://lb-1.example:9000/chat");
            let output = machines.run(host, &script);
            token.extend(output.code(0).stdout.lines().filter(|line| line.starts_with("wvm1.")));
        }
        last = block;
    }
    until("the notice", || Some(machines.run("lb-1", "cat /srv/notices")).filter(|it| !it.stdout.is_empty()))
        .says("nginx-restart");
    machines.run("lb-1", &last).says("succeeded").says("service.restart:nginx");
    machines.run("web-1", "systemctl is-active nginx; ps -o user= -C wvm").code(0).says("active\nwvm\n");

    machines.run("web-2", "echo '[[grant' | sudo tee -a /etc/wvm/wvm.toml; sudo systemctl reload wvm").code(1);
    machines.run("web-2", "systemctl is-active wvm; wvm demo").code(0).says("The service answers again");
    machines.run("web-1", "sudo systemctl reload wvm; sudo dpkg -i wvm_*.deb; systemctl is-active wvm").code(0);
    machines.run("web-1", "sudo dpkg --purge wvm; sudo test -e /var/lib/wvm/journal.db; ! pgrep -x wvm").code(0);
}
