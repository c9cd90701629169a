//! Each adapter, on real files, processes and sockets, with a refusal beside each success.

use std::{
    fs,
    io::{Read as _, Write as _},
    net::TcpListener,
    os::unix::fs::{PermissionsExt as _, symlink},
    process::Command,
};

use serde_json::{Value, json};
use wvm::local::free_port;

use crate::harness::*;

#[track_caller]
fn refused(entry: &Value, outcome: &str, why: &str) {
    assert_eq!(entry["outcome"], outcome, "{entry}");
    has(&entry["error"], why);
}

#[test]
fn a_call_that_was_never_granted_is_denied_with_the_grant_that_would_allow_it() {
    let fleet = TestFleet::of(&["a"], "");
    let grant = |allow: &'static str| {
        fleet.reload("a", |file| {
            file.lines().map(|it| if it.starts_with("allow") { allow } else { it }).collect::<Vec<_>>().join("\n")
        })
    };
    assert!(grant("allow = [\"files.read:data\"]"));
    refused(
        &fleet.call("files.write:data/x", "text = \"x\""),
        "denied",
        "to = \"role:admin\"\nallow = [\"files.write:data/x\"]",
    );
    assert!(!fleet.path("a/data/x").exists());

    assert!(!grant("allow = [\"files.wrte:data\"]"));
    assert!(fleet.log("a").contains("did you mean `write`?"));
    assert_eq!(fleet.call("files.list:data", "")["outcome"], "ok");
}

#[test]
fn an_argument_is_one_literal_argument_or_is_refused() {
    let commands = r#"
        [adapters.exec.commands]
        any = { argv = ["printf", "[%s]"], args = ["(?s).*"], cwd = "data", effect = "read" }
        word = { argv = ["printf", "[%s]"], args = ["[a-z]+"] }
    "#;
    let fleet = TestFleet::of(&["a"], commands);
    for arg in ["a; touch x", "a\ntouch x", "--help", "$(touch x)", "a\n"] {
        let with = format!("args = [{}]", json!(arg));
        assert_eq!(fleet.call("exec.run:any", &with)["output"]["stdout"], format!("[{arg}]"));
        refused(&fleet.call("exec.run:word", &with), "denied", "does not match");
    }
    refused(&fleet.call("exec.run:word", "args = [\"a\", \"b\"]"), "denied", "patterns for 1");
    refused(&fleet.call("exec.run:wrd", ""), "denied", "did you mean `word`?");
    assert_eq!(fs::read_dir(fleet.path("a/data")).unwrap().count(), 0);
}

#[test]
fn a_command_gives_its_code_and_bounded_output_and_may_leave_a_service_behind() {
    let commands = r#"
        [adapters.exec.commands]
        check = { argv = ["sh", "-c", "cat; echo $GIVEN$CARGO_MANIFEST_DIR >&2; exit $0"], args = ["[0-9]"], ok_codes = [0, 1], env = { GIVEN = "g" } }
        loud = { argv = ["head", "-c", "3000000", "/dev/zero"] }
        spawn = { argv = ["sh", "-c", "sleep 600 & echo $!"] }
    "#;
    let fleet = TestFleet::of(&["a"], commands);
    let output = fleet.call("exec.run:check", "args = [1], stdin = \"in\"")["output"].clone();
    assert_eq!([&output["code"], &output["stdout"], &output["stderr"]], [&json!(1), &json!("in"), &json!("g\n")]);
    refused(&fleet.call("exec.run:check", "args = [2]"), "failed", "exited with code 2: g");
    assert_eq!(fleet.call("exec.run:loud", "")["output"]["truncated"], true);

    let pid: u32 = fleet.call("exec.run:spawn", "")["output"]["stdout"].as_str().unwrap().trim().parse().unwrap();
    assert!(is_running(pid));
    signal(pid, rustix::process::Signal::KILL);
}

#[test]
fn a_timeout_leaves_no_survivor_and_no_zombie() {
    let script = "trap '' TERM; sleep 600 & echo $! >> pids; setsid sleep 600 & echo $! >> pids; echo $$ >> pids; wait";
    let command = |name: &str, timeout: &str| {
        format!(
            "[adapters.exec.commands.{name}]\nargv = [\"sh\", \"-c\", \"{script}\"]\ncwd = \"data\"\ntimeout = \"{timeout}\"\n"
        )
    };
    let fleet = TestFleet::of(&["a"], &(command("own", "1s") + &command("long", "1h")));
    refused(&fleet.call("exec.run:own", ""), "timeout", "still running after 1s");
    let by_jacket = fleet.run("[[step]]\nid = \"it\"\ncall = \"exec.run:long\"\njacket = { timeout = \"1s\" }", &[]);
    refused(&by_jacket["trail"][0], "timeout", "still running after 1s");

    let pids = fleet.read("a/data/pids");
    assert_eq!(pids.lines().count(), 6);
    wait_for("them all to go", || !pids.lines().any(is_running));
    wait_for("the commands to be reaped", || {
        pids.lines().skip(2).step_by(3).all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap())
    });
}

#[test]
fn files_are_read_and_written_only_inside_their_root() {
    let fleet = TestFleet::of(&["a"], "");
    let config = fleet.write("a/data/etc/app.conf", "old");
    fs::set_permissions(&config, fs::Permissions::from_mode(0o640)).unwrap();
    fleet.call("files.write:data/etc/app.conf", "text = \"1\\n2\\n\"");
    fleet.call("files.append:data/etc/app.conf", "text = \"3\\n\"");
    assert_eq!(fleet.call("files.tail:data/etc/app.conf", "lines = 2")["output"]["lines"], json!(["2", "3"]));
    assert_eq!(fs::metadata(&config).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(fleet.call("files.list:data/etc", "")["output"]["entries"].as_array().unwrap().len(), 1);
    assert_eq!(
        [1, 2].map(|_| fleet.call("files.remove:data/etc/app.conf", "")["output"]["removed"].clone()),
        [true, false]
    );

    let secret = fleet.write("a/secret", "s");
    symlink(&secret, fleet.path("a/data/absolute")).and_then(|()| symlink("..", fleet.path("a/data/up"))).unwrap();
    for path in ["absolute", "up/secret"] {
        refused(&fleet.call(&format!("files.read:data/{path}"), ""), "denied", "leads out of its root");
        refused(&fleet.call(&format!("files.write:data/{path}"), "text = \"x\""), "denied", "leads out of its root");
    }
    refused(&fleet.call("files.remove:data/up/secret", ""), "denied", "leads out of its root");
    assert_eq!(fleet.read("a/secret"), "s");

    rustix::fs::mkfifoat(rustix::fs::CWD, fleet.path("a/data/fifo"), rustix::fs::Mode::RWXU).unwrap();
    refused(&fleet.call("files.read:data/fifo", ""), "failed", "not a regular file");
    fleet.write("worklet.toml", "name = \"t\"\nparams = { p = { type = \"string\" } }\n[[step]]\nid = \"s\"\ncall = \"files.read:data/${ params.p }\"");
    fleet.wvm(&["run", ".", "-p", "p=.."]).code(2).says("leads out of its root");
    fleet.wvm(&["run", ".", "-p", "p=up/secret"]).code(2).says("one whole segment");
}

#[test]
fn prune_removes_old_logs_only_and_a_jacket_sees_how_full_their_disk_is() {
    let fleet = TestFleet::of(&["a"], "logs = \"data\"");
    for (name, days) in [("old.gz", 30), ("new.gz", 2), ("old.log", 30)] {
        let file = fs::File::create(fleet.path(&format!("a/data/{name}"))).unwrap();
        file.set_modified(file.metadata().unwrap().modified().unwrap() - std::time::Duration::from_secs(days * 86_400))
            .unwrap();
    }
    let worklet = r#"
        name = "prune"
        [[step]]
        id = "prune"
        run = "std#prune"
        needs = ["files.list:logs", "files.remove:logs"]
        with = { path = "logs", suffix = ".gz", older_than_days = 7 }
        jacket.ensure = "host.roots.logs.used_percent < 0.0"
    "#;
    fleet.write("worklet.toml", worklet);
    fleet.wvm(&["run", "."]).code(1).says("used_percent < 0.0` is false");
    assert_eq!(
        ["old.gz", "new.gz", "old.log"].map(|name| fleet.path(&format!("a/data/{name}")).exists()),
        [false, true, true]
    );
    let metrics = fleet.call("host.metrics", "")["output"].clone();
    assert!(
        metrics["roots"]["logs"]["total_bytes"].as_u64() > Some(0)
            && metrics["cpu_percent"].is_f64()
            && metrics["disks"]["/"].is_object()
    );
}

/// Answers each request with what it heard, as a redirect if it asked for `/away`.
fn echo_server(requests: usize) -> std::net::SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().take(requests).flatten() {
            let mut heard = [0; 4096];
            let heard = stream
                .read(&mut heard)
                .map(|count| String::from_utf8_lossy(&heard[..count]).into_owned())
                .unwrap_or_default();
            let status = if heard.contains("/away") { "302 Found\r\nLocation: /api/elsewhere" } else { "200 OK" };
            let _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{heard}", heard.len());
        }
    });
    address
}

#[test]
fn http_and_tcp_reach_their_endpoints_and_nothing_else() {
    let (echo, closed, silent) = (echo_server(8), free_port().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoints = format!(
        "[adapters.http.endpoints]\napi = {{ url = \"http://{echo}/api\", headers = {{ X-Key = \"ours\" }} }}\nclosed = \"http://{closed}\"\n\
         silent = {{ url = \"http://{}\", timeout = \"200ms\" }}\n[adapters.tcp.endpoints]\necho = \"{echo}\"\nclosed = \"{closed}\"\n",
        silent.local_addr().unwrap()
    );
    let fleet = TestFleet::of(&["a"], &endpoints);
    let heard = fleet.call("http.get:api", "path = \"/x\", query = { q = \"a&b\" }, headers = { x-key = \"theirs\" }")
        ["output"]["body"]
        .clone();
    has(&heard, "GET /api/x?q=a%26b ");
    has(&heard, "x-key: ours");
    refused(&fleet.call("http.get:api", "path = \"/away\""), "failed", "302");
    refused(&fleet.call("http.get:api", "path = \"/../admin\""), "denied", "leads out of its endpoint");
    refused(&fleet.call("http.get:api", "headers = { x = \"a\\r\\nb: c\" }"), "failed", "cannot be sent");
    refused(&fleet.call("http.get:closed", ""), "failed", "Connection refused");

    let retried = |call: &str| {
        fleet.run(
            &format!(
                "[[step]]\nid = \"s\"\ncall = \"{call}\"\njacket = {{ retry = {{ attempts = 2, backoff = \"1ms\" }} }}"
            ),
            &[],
        )
    };
    assert_eq!(
        ["http.get:silent", "http.post:silent", "http.post:closed"]
            .map(|call| retried(call)["trail"][0]["attempts"].clone()),
        [2, 1, 2]
    );

    has(&fleet.call("tcp.request:echo", "send = \"PING\", until = \"PING\"")["output"]["body"], "PING");
    assert_eq!(fleet.call("tcp.check:echo", "")["outcome"], "ok");
    refused(&fleet.call("tcp.check:closed", ""), "failed", "Connection refused");
}

#[test]
fn a_matcher_lists_and_signals_its_own_processes_alone() {
    let lengths = [1, 2].map(|_| format!("600.{}", rand::random::<u32>()));
    let [mut chosen, spared] = [0, 1].map(|index| Guard(Command::new("sleep").arg(&lengths[index]).spawn().unwrap()));
    let fleet = TestFleet::of(
        &["a"],
        &format!("[adapters.process.matchers]\nnap = {{ name = \"sleep\", cmdline = \"sleep {}\" }}", lengths[0]),
    );
    assert_eq!(fleet.call("process.list:nap", "")["output"]["processes"][0]["pid"], chosen.0.id());
    refused(&fleet.call("process.signal:nap", "signal = \"TREM\""), "failed", "did you mean `TERM`?");
    assert_eq!(fleet.call("process.signal:nap", "signal = \"sigterm\"")["output"]["pids"], json!([chosen.0.id()]));
    assert!(!chosen.0.wait().unwrap().success() && is_running(spared.0.id()));
    assert_eq!(fleet.call("process.list:nap", "")["output"]["count"], 0);
}

#[test]
fn a_service_can_be_a_table_of_commands() {
    let unit = "[adapters.service.units.app]\ncwd = \"data\"\nstart = [\"mkdir\", \"up\"]\nstop = [\"rmdir\", \"up\"]\nstatus = [\"test\", \"-d\", \"up\"]";
    let fleet = TestFleet::of(&["a"], unit);
    let active = || fleet.call("service.status:app", "")["output"]["active"].clone();
    assert_eq!(active(), false);
    assert_eq!([1, 2].map(|_| fleet.call("service.restart:app", "")["outcome"].clone()), ["ok", "ok"]);
    assert_eq!(active(), true);
    refused(&fleet.call("service.start:app", ""), "failed", "exited with code 1: mkdir");
    refused(&fleet.call("service.reload:app", ""), "denied", "no `reload` command");
}

#[test]
fn an_application_in_python_is_an_adapter_and_a_worklet_repairs_its_job_table() {
    let Some(python) = program(&["python3"]) else { return };
    let (mut fleet, address, example) =
        (TestFleet::empty(), wvm::local::free_port().unwrap(), in_repository("agents/examples/job-table"));
    let file =
        std::fs::read_to_string(example.join("host.toml")).unwrap().replace("127.0.0.1:8750", &address.to_string());
    fleet.add("a", "role=lb", "");
    fleet.add("app-1", "role=app", &file[file.find("[adapters").unwrap()..]);
    fleet.write("app-1/wvm.toml", &format!("export = [\"/services/jobs\"]\n{}", fleet.read("app-1/wvm.toml")));
    fleet.start_all();
    let mut command = std::process::Command::new(python);
    command
        .arg(example.join("jobs.py"))
        .arg(fleet.path("jobs.db"))
        .arg(address.port().to_string())
        .env("JOBS_TOKEN", "change-me");
    let _app = crate::servers::serve(&mut command, address);
    let db = rusqlite::Connection::open(fleet.path("jobs.db")).unwrap();
    db.execute_batch("INSERT INTO jobs VALUES (1, 'running', 0), (2, 'running', unixepoch()), (3, 'done', 0)").unwrap();
    let states =
        || db.query_row("SELECT group_concat(state ORDER BY id) FROM jobs", [], |row| row.get::<_, String>(0)).unwrap();
    wait_for("the export", || fleet.wvm(&["ls", "/services/jobs"]).status == Some(0));

    fleet.wvm(&["run", example.to_str().unwrap(), "--dry-run"]).code(0).says("app.requeue:jobs");
    person(&fleet, "sam", "guest")(&["run", example.to_str().unwrap()]).code(1).says("does not grant `app.stuck:jobs`");
    assert_eq!(states(), "running,running,done");
    fleet.wvm(&["run", example.to_str().unwrap()]).code(0).says("requeued=1");
    assert_eq!(states(), "queued,running,done");
    let step = |call: &str| {
        fleet.run(&format!("[[step]]\nid = \"s\"\non = \"app-1\"\ncall = \"app.{call}:jobs\""), &[])["error"].take()
    };
    has(&step("stuck"), "bad arguments");
    has(&step("requeu"), "`requeue`?");
}
