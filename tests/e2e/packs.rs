//! The packs that come with wvm, on a machine with a real systemd, polkit and sudo and a daemon that is not root.
//! `packs.sh` has the programs that they look after.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    process::Command,
};

use serde_json::Value;

use crate::{harness::*, machines::Machines, registry::registry};

/// Each pack that repairs, with the settings of its host and those of its fleet.
const REPAIRS: [(&str, &str, &str); 14] = [
    ("unit --as api", "-s unit=api.service", "-s settle=1s"),
    ("nginx", "", ""),
    ("haproxy", "-s address=127.0.0.1:8080", ""),
    ("redis", "", ""),
    ("redis-memory", "-s port=6380 -s ceiling=20mb", ""),
    (
        "postgresql",
        "-s unit=$PG-primary.service -s port=5440 -s stuck_seconds=2 -s idle_seconds=1",
        "-s sessions_every=2s",
    ),
    ("postgresql-replica", "-s unit=$PG-replica.service -s port=5441 -s lag_seconds=1", "-s keeper=one -s tries=2"),
    ("disk", "-s logs=/srv/logs", ""),
    ("certificate", "-s unit=tls.service -s renewal=renew.service", "-s server_name=shop.example"),
    ("clock", "", ""),
    ("leak", "-s unit=leaky.service -s process=leaky", "-s mebibytes=50 -s keeper=one -s settle=2s"),
    ("memory", "-s unit=hog.service -s process=hog", "-s percent=50 -s keeper=one -s settle=2s"),
    ("job", "-s unit=backup.service -s folder=/srv/backups", "-s file=done"),
    (
        "rollback",
        "-s unit=shop-back.service -s url=http://127.0.0.1:8081/health -s folder=/srv/shop",
        "-s file=released",
    ),
];
/// The same for the one whose repair ends all the others' services.
const REBOOT: (&str, &str, &str) =
    ("reboot", "-s unit=api.service", "-s keeper=one -s window=00:00-24:00 -s settle=1s");
/// The packs whose repairs cross hosts, with the settings of their fleet.
const CROSSING: [(&str, &str); 2] = [
    ("drain", "-s backend=shop -s keeper=lb -s drain=2s -s tries=3"),
    ("redis-failover", "-s backend=redis -s keeper=lb -s servers=*"),
];
const HURRY: &str = "-s every=2s -s for=1s -s cooldown=1s -s budget=50/1h";

/// Each is a gauge and a rule. Those of one round do not get in each other's way.
const ROUNDS: [&[&str]; 3] = [
    &[
        "api/failed",
        "nginx/down",
        "haproxy/down",
        "redis/down",
        "redis-memory/full",
        "postgresql/down",
        "disk/full",
        "certificate/ending",
        "clock/adrift",
        "leak/too-large",
        "memory/short",
        "job/late",
        "rollback/failing",
    ],
    &["postgresql/stuck-transaction", "postgresql-replica/behind"],
    &["postgresql/connections"],
];

/// Puts `packs.sh` on a machine.
pub fn install_script(machines: &Machines, name: &str) {
    let script = fs::read_to_string(in_repository("tests/e2e/packs.sh")).unwrap();
    machines.run(name, &format!("sudo tee /srv/packs.sh >/dev/null <<'SCRIPT'\n{script}SCRIPT")).code(0);
}

/// Installing chrony would take the clock away from whatever keeps it, so `xtask/setup` only fetches its package.
fn chrony_package() -> Option<PathBuf> {
    let found = std::env::var_os("WVM_CHRONY").map(PathBuf::from).filter(|path| path.exists());
    found.or_else(|| (None, skip("chrony's package in WVM_CHRONY")).0)
}

/// The machine that has the operator's folder.
struct Host<'a> {
    machines: &'a Machines,
    name: &'a str,
}

impl Host<'_> {
    fn found_fleet(&self, options: &str) {
        let name = self.name;
        self.run(&format!(
            "sudo -u wvm wvm init --config /etc/wvm/wvm.toml --state-dir /var/lib/wvm --home /var/lib/wvm/operator \\
                --name {name} {options}
            sudo systemctl enable --now wvm
            mkdir .config && sudo mv /var/lib/wvm/operator .config/wvm && sudo chown -R sam: .config/wvm"
        ))
        .code(0);
    }

    /// Waits for three samples of each probe of the fleet's folder, which is more than a rule needs to fire.
    fn await_samples(&self) {
        let probes: usize = self.run("cat fleet/*/gauge.toml | grep -cF '[[probe]]'").stdout.trim().parse().unwrap();
        self.wait_until("samples of every probe", || {
            let events = self.list("events --limit 1000");
            let kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
            let sampled = kinds.iter().filter(|kind| kinds.iter().filter(|it| it == kind).count() >= 3);
            BTreeSet::from_iter(sampled).len() >= probes
        });
    }

    fn run(&self, script: &str) -> Output {
        self.machines.run(self.name, &format!("PG=postgresql@$(ls /usr/lib/postgresql)\n{script}"))
    }

    fn each(&self, verb: &str, troubles: &[&str]) -> Output {
        self.run(&String::from_iter(troubles.iter().map(|it| format!("sudo bash /srv/packs.sh {verb} {it}\n"))))
    }

    fn list(&self, what: &str) -> Vec<Value> {
        let listed = self.run(&format!("wvm {what} --json")).json();
        listed[what.split(' ').next().unwrap()].as_array().unwrap().clone()
    }

    /// The runs that rules have dispatched to repair something, as `GAUGE/RULE STATUS`.
    fn repairs(&self) -> BTreeSet<String> {
        let runs = self.list("runs --limit 1000").into_iter().filter(|run| run["name"] != "notify");
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        runs.map(|it| format!("{}/{} {}", text(&it["cause"]["gauge"]), text(&it["cause"]["rule"]), text(&it["status"])))
            .collect()
    }

    fn notices(&self, path: &str) -> Vec<String> {
        let all = self.run("cat /srv/notices").stdout;
        all.lines().filter(|line| line.starts_with(path)).map(str::to_owned).collect()
    }

    /// Waits for a condition that takes some commands to look at, and so is not looked at as often as others.
    #[track_caller]
    fn wait_until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        for _ in 0..120 {
            if holds() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        let state = self.run("wvm gauges; wvm incidents; tail -3 /srv/notices; wvm runs --limit 20");
        panic!("gave up waiting for {what}\n{:#?}\n{}{}", self.repairs(), state.stdout, state.stderr);
    }
}

#[test]
fn each_pack_leaves_what_is_healthy_alone_repairs_what_is_broken_and_tells_a_person_once_if_it_cannot() {
    let Some(chrony) = chrony_package() else { return };
    if ["haproxy", "redis-server", "pg_createcluster", "openssl"].iter().any(|it| program(&[it]).is_none()) {
        return;
    }
    let Some(machines) = Machines::boot_with(&["one"], &[&chrony]) else { return };
    install_script(&machines, "one");
    let host = Host { machines: &machines, name: "one" };
    host.run(
        "sudo dpkg -i wvm_*.deb
        dpkg -x chrony*.deb chrony && sudo cp chrony/usr/bin/chronyc /usr/bin && sudo cp chrony/usr/sbin/chronyd /usr/sbin
        sudo bash /srv/packs.sh prepare",
    )
    .code(0);
    host.found_fleet("");
    host.run("sudo wvm pack suggest")
        .code(0)
        .says("sudo wvm pack allow nginx\n")
        .says("sudo wvm pack allow haproxy -s address=127.0.0.1:8080\n")
        .says("sudo wvm pack allow postgresql -s port=5440 -s unit=postgresql@");
    host.run("sudo wvm pack allow unit -s unit=none.service").code(2).says("this host has no unit none.service");

    let mut commands = String::from(
        "echo http://127.0.0.1:9000/chat | sudo wvm pack allow notices -s webhook=-
        sudo wvm pack allow pagerduty -s routing_key=0123456789 -s url=http://127.0.0.1:9000/pager
        wvm pack add notices pagerduty --on one --dir fleet\n",
    );
    for (pack, of_host, of_fleet) in REPAIRS {
        commands += &format!(
            "sudo wvm pack allow {pack} {of_host}\nwvm pack add {pack} --dir fleet --on one {HURRY} {of_fleet}\n"
        );
    }
    let (pack, of_host, of_fleet) = REBOOT;
    commands += &format!(
        "sudo wvm pack allow {pack} {of_host}\nwvm pack add {pack} --dir fleet --on one -s every=2s {of_fleet}\n"
    );
    host.run(&(commands + "wvm apply fleet")).code(0).says("17 added");
    host.run("sudo -u wvm sudo -n /usr/bin/find /srv/logs -delete").code(1).says("password is required");
    host.run("sudo -u wvm systemctl --no-ask-password stop nginx").says("Failed to stop");

    host.await_samples();
    assert_eq!((host.repairs(), host.list("incidents")), Default::default());

    for troubles in ROUNDS {
        host.each("break", troubles).code(0);
        host.wait_until("the repairs", || {
            let repairs = host.repairs();
            troubles.iter().all(|trouble| repairs.contains(&format!("{trouble} succeeded")))
        });
        host.each("well", troubles).code(0);
    }
    assert_eq!(host.notices("/"), [""; 0]);

    let hopeless = [&ROUNDS[1][1..], ROUNDS[0], ROUNDS[2]].concat();
    let hopeless = Vec::from_iter(hopeless.into_iter().filter(|trouble| *trouble != "postgresql/down"));
    host.each("spoil", &hopeless).code(0);
    // A restart can end a trouble for a moment. If a sample sees that, the incident is over and the next one is told anew.
    let mut needy = BTreeMap::new();
    let text = |incident: &Value, key: &str| incident[key].as_str().unwrap().to_owned();
    let count = |notices: &[String], words: [&str; 2]| {
        notices.iter().filter(|notice| words.iter().all(|word| notice.contains(word))).count()
    };
    let (mut chat, mut pager) = (Vec::new(), Vec::new());
    host.wait_until("a person to be told of each trouble", || {
        for incident in host.list("incidents").into_iter().filter(|it| it["needs_person"] == true) {
            needy.insert(format!("{}/{}", text(&incident, "gauge"), text(&incident, "rule")), incident);
        }
        (chat, pager) = (host.notices("/chat"), host.notices("/pager"));
        let is_told = |incident: &Value| {
            count(&chat, ["Needs a person", &text(incident, "summary")]) > 0
                && count(&pager, ["trigger", &text(incident, "id")]) > 0
        };
        needy.len() >= hopeless.len() && needy.values().all(is_told)
    });
    assert_eq!(BTreeSet::from_iter(needy.keys().map(String::as_str)), BTreeSet::from_iter(hopeless));
    for incident in needy.values() {
        let summary = text(incident, "summary");
        assert_eq!(count(&pager, ["trigger", &text(incident, "id")]), 1, "{summary}: {pager:#?}");
        let withdrawn = count(&chat, ["Needs nobody now", &summary]);
        assert!(count(&chat, ["Needs a person", &summary]) <= 1 + withdrawn, "{summary}: {chat:#?}");
    }

    host.run("mv fleet all && mkdir fleet && mv all/reboot all/notices fleet && wvm apply fleet --prune").code(0);
    host.each("break", &["reboot/required"]).code(0);
    // No command works while the machine is down.
    let prints = |command: &str, text: &str| host.run(command).stdout.contains(text);
    host.wait_until("the reboot", || prints("wvm runs --name reboot-host", "succeeded"));
    host.each("well", &["reboot/required"]).code(0);
    host.each("spoil", &["reboot/required"]).code(0);
    host.wait_until("a person to be needed", || prints("cat /srv/notices", "No other host reboots"));
    assert_eq!(host.notices("/chat").iter().filter(|it| it.contains("No other host reboots")).count(), 1);

    host.run("sudo wvm pack allow nginx notices --remove").code(0);
    host.run("sudo find /etc -name '*wvm*nginx*' -o -name 'pack-nginx*' -o -name 'notices.*' | grep .").code(1);
}

#[test]
fn a_server_is_drained_for_its_restart_and_redis_fails_over_and_neither_makes_things_worse() {
    if ["haproxy", "redis-server", "socat"].iter().any(|it| program(&[it]).is_none()) {
        return;
    }
    let Some(machines) = Machines::boot(&["lb", "one", "two"]) else { return };
    let [lb, one, two] = ["lb", "one", "two"].map(|name| Host { machines: &machines, name });
    for host in [&one, &two, &lb] {
        install_script(&machines, host.name);
        host.run("sudo dpkg -i wvm_*.deb && sudo bash /srv/packs.sh cluster").code(0);
    }
    lb.found_fleet("--label role=lb --advertise lb.example");
    for host in [&one, &two] {
        let token =
            lb.run(&format!("wvm invite {} --label role=web --json", host.name)).code(0).json()["token"].clone();
        host.run(&format!(
            "sudo -u wvm wvm join {token} --config /etc/wvm/wvm.toml --state-dir /var/lib/wvm
            sudo systemctl enable --now wvm
            sudo wvm pack allow drain -s unit=shop.service -s url=http://127.0.0.1:8081/health"
        ))
        .code(0);
    }
    for (host, number) in [(&lb, 1), (&one, 2), (&two, 3)] {
        host.run(&format!("sudo wvm pack allow redis-failover --part server -s ip=192.0.2.{number} -s port=6380"))
            .code(0);
    }
    lb.run("sudo wvm pack allow drain --part balancr").code(2).says("did you mean `balancer`?");
    lb.run("sudo wvm pack allow drain --part balancer -s unit=shop.service").code(2).says("of another part");
    let [(_, of_drain), (_, of_failover)] = CROSSING;
    lb.run(&format!(
        "sudo wvm pack allow drain --part balancer
        sudo wvm pack allow redis-failover notices -s webhook=http://127.0.0.1:9000/chat
        wvm pack add drain --dir fleet --on role=web {HURRY} {of_drain}
        wvm pack add redis-failover --dir fleet --on lb {HURRY} {of_failover}
        wvm pack add notices --dir fleet --on lb
        redis-cli set order 1
        wvm apply fleet"
    ))
    .code(0);
    lb.await_samples();
    assert_eq!((lb.repairs(), lb.list("incidents")), Default::default());

    // Fields 5 and 6 say whether a server is up, and whether it is drained.
    let state_of = |server: &str| {
        let servers = lb.run("echo show servers state shop | sudo socat stdio /run/haproxy/admin.sock").stdout;
        let line = servers.lines().find(|line| line.contains(&format!(" {server} "))).unwrap();
        Vec::from_iter(line.split(' ').skip(5).take(2)).join(" ")
    };
    one.run("sudo rm /srv/shop/health").code(0);
    wait_for("the drain", || state_of("one") == "2 8");
    lb.wait_until("the repair", || lb.repairs().contains("drain/failing succeeded"));
    one.run("curl -sf http://127.0.0.1:8081/health").code(0);
    lb.wait_until("both servers to serve", || [state_of("one"), state_of("two")] == ["2 0"; 2]);

    // With its only other server out of service, the last one is not touched.
    lb.run("echo set server shop/two state maint | sudo socat stdio /run/haproxy/admin.sock").code(0);
    one.run("sudo rm /srv/shop/health").code(0);
    lb.wait_until("a person to be needed", || !lb.notices("/chat").is_empty());
    assert_eq!(state_of("one"), "2 0");
    one.run("ls /srv/shop/health").code(2);

    // The Redis on `lb` has less than that on `two`, though its name comes first.
    lb.run("redis-cli -p 6380 config set masterauth wrong && redis-cli -p 6380 client kill type master").code(0);
    lb.run("printf 'set order 2\\nwait 1 0\\n' | redis-cli").code(0);
    one.run("sudo systemctl kill --signal KILL cache").code(0);
    lb.run("redis-cli -p 6380 config set masterauth ''").code(0);
    let told = |text: &str| lb.notices("/chat").iter().filter(|notice| notice.contains(text)).count();
    lb.wait_until("the failover", || told("Redis has failed over") > 0);
    lb.run("redis-cli -e incr order").code(0).says("3");
    lb.wait_until("the other replica to follow", || lb.run("redis-cli -p 6380 get order").stdout == "3\n");
    let failover = lb.list("runs --name redis-failover-fail-over").into_iter().find(|it| it["status"] == "waiting");
    lb.run(&format!("wvm approve {}", failover.unwrap()["id"])).code(0);
    lb.wait_until("its end", || lb.repairs().contains("redis-failover/gone succeeded"));

    // Only the balancer has lost the new primary, which must stay the only one.
    let before = told("The primary of Redis does not answer");
    lb.run("echo set server redis/primary state maint | sudo socat stdio /run/haproxy/admin.sock").code(0);
    lb.wait_until("a person to be needed", || told("still hears from one") > 0);
    assert!(told("The primary of Redis does not answer") > before);
    lb.run("redis-cli -p 6380 role").code(0).says("slave");
    assert_eq!([told("drain is failing on one"), told("still hears from one")], [1, 1]);
}

#[test]
fn every_pack_is_listed_and_passes_its_own_tests() {
    let fleet = TestFleet::empty();
    let listed = fleet.wvm(&["pack", "ls", "--json"]).code(0).json();
    let names = BTreeSet::from_iter(listed["packs"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()));
    let repairs = REPAIRS.into_iter().chain([REBOOT]).map(|(pack, _, of_fleet)| (pack, of_fleet)).chain(CROSSING);
    let tested = repairs.clone().map(|(pack, _)| pack.split(' ').next().unwrap());
    assert_eq!(names, tested.chain(["notices", "pagerduty"]).collect());
    assert_eq!(names.len(), fs::read_dir(in_repository("packs")).unwrap().count());
    let page = fs::read_to_string(in_repository("docs/packs.md")).unwrap();
    assert_eq!(Vec::from_iter(names.iter().filter(|name| !page.contains(&format!("packs/{name}/")))), [&""; 0]);
    for (pack, of_fleet) in repairs {
        let add = format!("pack add {pack} --on role=web {of_fleet}");
        fleet.wvm(&Vec::from_iter(add.split_whitespace())).code(0);
        let name = pack.split(' ').next_back().unwrap();
        fleet.wvm(&["test", name]).code(0).says(&format!("ok {name}/tests/"));
        assert_eq!(fleet.wvm(&["check", name]).code(0).stderr, "", "{name}");
    }
}

#[test]
fn settings_are_checked_by_their_line_and_outlast_an_upgrade_and_a_team_shares_its_own_pack() {
    let fleet = TestFleet::of(&["a"], "");
    let add = |args: &str| fleet.wvm(&Vec::from_iter(format!("pack add --dir fleet {args}").split(' ')));
    add("ngnix --on a").code(2).says("did you mean `nginx`?");
    add("nginx").code(2).says("--on role=web");
    add("nginx --on a -s evry=5s").code(2).says("did you mean `every`?");
    add("nginx --on a -s address=x:1").code(2).says("give it there, to `wvm pack allow`");
    add("nginx disk --on a -s percent=150").code(2).says("disk/settings.toml:").says("above the maximum of 99");
    add("nginx --on a -s every=soon").code(2).says("nginx/settings.toml:8").says("every = \"soon\"");
    add("leak --on a").code(2).says("`mebibytes` needs a value");
    assert!(!fleet.path("fleet").exists());
    fleet.wvm(&["pack", "allow", "nginx", "-s", "address=a\"b:1", "--dry-run"]).code(2).says("`address`");

    // A team's own pack, which appends a line when a file is missing.
    let settings = "[settings]\nword = { type = 'string', default = 'fixed', description = 'What to write' }";
    fleet.write("mine/pack.toml", &format!("\u{feff}name = 'mine'\r\ndescription = 'Ours'\r\n{settings}"));
    fleet.write("mine/README.md", "# mine");
    fleet.write("mine/host.toml", "[[grant]]\nto = '{{ to }}'\nallow = ['files.*:data']");
    let rule = "[[rule]]\nid = 'gone'\nfrom = 'p'\nwhen = '!event.data.exists'\ncooldown = '1s'\ndispatch = 'fix.toml'";
    let probe = "probe = [{ id = 'p', call = 'files.stat:data/log', every = '200ms' }]";
    let gauge = format!("name = '{{{{ name }}}}'\non = '{{{{ on }}}}'\n{probe}\n{rule}\n");
    fleet.write("mine/gauge.toml", &gauge);
    fleet.write(
        "mine/fix.toml",
        "name = 'fix'\n[[step]]\nid = 's'\ncall = 'files.append:data/log'\nwith.text = '{{ word }}'",
    );
    add("./mine --on a").code(2).says("no file has `{{ shadow }}`");
    fleet.write("mine/gauge.toml", &(gauge + "shadow = {{ shadow }}\n"));
    add("./mine --on a -s word=${run.id}").code(2).says("no quote, backslash, brace");
    let Some((_registry, address)) = registry(&fleet, "") else { return };
    let tag = format!("oci://{address}/mine:1");
    fleet.wvm(&["push", "mine", &tag]).code(0);
    add(&format!("{tag} --on a --shadow -s word=mended")).code(0);
    fleet.wvm(&["apply", "fleet"]).code(0).says("1 added");
    let incident = until("an incident", || {
        fleet.wvm(&["incidents", "--json"]).json()["incidents"][0]["id"].as_str().map(str::to_owned)
    });
    wait_for("the shadow's word", || fleet.wvm(&["incidents", "show", &incident]).stdout.contains("would have"));
    assert_eq!(fleet.read("a/data/log"), "");

    let kept = fleet.read("fleet/mine/settings.toml") + "# Our own note.\n";
    fleet.write("fleet/mine/settings.toml", &kept);
    fleet.write("mine/fix.toml", &fleet.read("mine/fix.toml").replace("{{ word }}", "{{ word }} anew"));
    add("./mine -s shadow=false").code(0);
    assert_eq!(fleet.read("fleet/mine/settings.toml"), kept.replace("shadow = true", "shadow = false"));
    fleet.wvm(&["apply", "fleet"]).code(0).says("1 changed");
    wait_for("the repair", || fleet.read("a/data/log") == "mended anew");

    fleet.write("fleet/mine/settings.toml", "on = 'a'\nwrod = 'x'");
    fleet.wvm(&["apply", "fleet"]).code(2).says("mine/settings.toml:2").says("did you mean `word`?");
    wvm(Command::new(WVM).args(["pack", "show", "disk"])).code(0).says("**deletes**").says("keep_days");
}
