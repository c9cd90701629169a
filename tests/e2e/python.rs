//! Junctions, probes and programs in Python.

use std::{fs, process::Command, sync::Once};

use serde_json::{Value, json};
use wvm_types::Digest;

use crate::{harness::*, manual::code_blocks, registry::registry, servers::Nginx};

const EXAMPLE: &str = "agents/examples/revive-nginx";

/// Has the command line compile the interpreter, once for all the tests.
fn warm_up() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| _ = wvm(Command::new(WVM).arg("test").arg(in_repository(EXAMPLE))).code(0).says("1 passed"));
}

/// Rehearses a script whose route function has this body, and gives the report.
fn rehearse(junctions: &str, body: &str, more: &str) -> Value {
    warm_up();
    let fleet = TestFleet::empty();
    let body = body.replace('\n', "\n    ");
    fleet.write("w/worklet.py", &format!("import wvm\n{junctions}\n@wvm.worklet\ndef w(route):\n    {body}\n"));
    fleet.write("w/tests/t.toml", &format!("{more}\n[expect]\nstatus = 'succeeded'"));
    let tested = fleet.wvm(&["test", "w", "--json"]);
    assert_ne!(tested.status, Some(2), "{}", tested.stderr);
    tested.json()["tests"][0]["run"].take()
}

#[test]
fn the_interpreter_was_built_from_the_sdk_as_it_is() {
    let dir = in_repository("agents/python");
    let sums = fs::read_to_string(dir.join("interpreter.sha256")).unwrap();
    for (sum, file) in sums.lines().filter_map(|line| line.split_once("  ")) {
        let found = Digest::of(&fs::read(dir.join(file)).unwrap()).to_string();
        assert!(found.ends_with(sum), "{file} has changed: run xtask/python");
    }
    for entry in fs::read_dir(dir.join("wvm")).unwrap().map(|entry| entry.unwrap().file_name()) {
        assert!(sums.contains(entry.to_str().unwrap()) || entry == "__pycache__", "{entry:?} is new: run xtask/python");
    }
}

#[test]
fn a_script_repairs_nginx_from_a_gauge_and_its_host_compiles_the_interpreter_once() {
    warm_up();
    let mut fleet = TestFleet::empty();
    let Some(nginx) = Nginx::start(&fleet, "web-1", "location / { return 200; }") else { return };
    let endpoint = format!("[adapters.http.endpoints]\nlocal = 'http://{}'\n", nginx.address);
    fleet.add("web-1", "role=web", &format!("logs = 'nginx'\n{endpoint}{}", nginx.unit));
    fleet.start_all();
    let example = in_repository(EXAMPLE);
    fleet.wvm(&["check", example.join("host.toml").to_str().unwrap()]).code(0);
    fleet.wvm(&["apply", example.join("gauge.toml").to_str().unwrap()]).code(0);
    // This waits for the compiler, however slow the machine is.
    fleet.wvm(&["new", "hello", "--lang", "python"]).code(0);
    fleet.wvm(&["run", "hello", "-pgreeting=hey"]).code(0).says("hey from web-1");

    nginx.kill();
    let repair = until("the repair", || fleet.runs().into_iter().find(|run| !run["cause"].is_null()));
    let run = fleet.finish(repair["id"].as_str().unwrap());
    assert_eq!(trail(&run), ["last_words@web-1 ok", "restart@web-1 ok", "confirm@web-1 ok"], "{run}");
    assert_eq!(nginx.status("/"), Some(200));
    fleet.write("report.json", &run.to_string());
    fleet.wvm(&["verify", "report.json", "--module", example.to_str().unwrap()]).code(0);

    // From here on there is too little time to compile the interpreter, so it can only come from the disk.
    assert!(fleet.reload("web-1", |file| file + "[limits]\ncompile_time = '1s'"));
    fleet.kill("web-1");
    fleet.start("web-1");
    fleet.write("hello/worklet.py", &fleet.read("hello/worklet.py").replace(" from {facts", " at {facts"));
    fleet.wvm(&["run", "hello"]).code(0).says("hello at web-1");

    if let Some((_registry, address)) = registry(&fleet, "") {
        let tag = format!("oci://{address}/hello:1");
        fleet.wvm(&["push", "hello", &tag]).code(0).says("worklet.py");
        fleet.wvm(&["run", &tag]).code(0).says("hello at web-1");
        let step = format!("[[step]]\nid = 's'\nrun = '{tag}#greet'\nneeds = ['host.facts']\nwith.greeting = 'hi'");
        assert_eq!(fleet.run(&step, &[])["trail"][0]["output"]["message"], "hi at web-1");
    }

    fleet.kill("web-1");
    for entry in fs::read_dir(fleet.path("web-1/state/compiled")).unwrap() {
        let path = entry.unwrap().path();
        let mut code = fs::read(&path).unwrap();
        code[5000] ^= 1;
        fs::write(path, code).unwrap();
    }
    fleet.start("web-1");
    fleet.wvm(&["run", "hello"]).code(1).says("compiling it takes more than 1s");
    assert!(fleet.log("web-1").contains("the compiled code on disk is not what this host wrote"));
}

#[test]
fn a_junction_has_clocks_randomness_and_a_log_and_no_files_or_sockets() {
    let junctions = r#"
import datetime, json, logging, os, random, re, sys, time

@wvm.junction(within="*")
def look(ctx):
    print("out", end="")
    print(" and", file=sys.stdout)
    logging.warning("é")
    began = time.monotonic()
    time.sleep(20)
    ctx.state["seen"] = True
    day = datetime.datetime.now(datetime.UTC).strftime("%F")
    parsed = datetime.datetime.strptime("1 May 2031", "%d %b %Y").month
    return [day, parsed, round(time.monotonic() - began), dict(os.environ), random.random()]

@wvm.junction(within="*")
def escape(ctx, how):
    if how == "file":
        os.path.exists("/etc/passwd")
    if how == "keys":
        return {200: 5}
    if how == "typo":
        ctx.files("data/x").raed()
    __import__("socket")
"#;
    let body = "looks = [route.on('host-1', look).run() for _ in range(2)]
failures = [route.each('*', escape, how).results()['host-1'] for how in ('file', 'socket', 'keys', 'typo')]
return [looks, [str(it) for it in failures], failures[0].host, failures[0].kind]";
    let run = rehearse(junctions, body, "start = '2031-05-01T12:00:00Z'");
    let [looks, failures, host, kind] = &run["output"].as_array().unwrap_or_else(|| panic!("{run}"))[..] else {
        panic!("{run}")
    };
    assert_eq!(looks[0].as_array().unwrap()[..4], [json!("2031-05-01"), json!(5), json!(20), json!({})]);
    assert_ne!(looks[0][4], looks[1][4]);
    assert_eq!(
        (&run["trail"][0]["logs"], &run["state"]),
        (&json!(["out and", "WARNING:root:é"]), &json!({"seen": true}))
    );
    has(&failures[0], "worklet.py:20: RuntimeError: a script sees the host's files only through `ctx.files`");
    has(&failures[1], "No module named 'socket': a script has only `wvm` and the modules");
    has(&failures[2], "the key 200 is no str");
    has(&failures[3], "did you mean `read`?");
    assert_eq!((host, kind), (&json!("host-1"), &json!("failed")));
    let traceback = run["trail"][2]["logs"].to_string();
    assert!(traceback.contains("os.path.exists(") && !traceback.contains("_entry"), "{traceback}");
}

#[test]
fn a_route_function_is_sealed_and_comes_to_the_same_steps_on_every_host() {
    let junctions = "import random, time, uuid
@wvm.junction(within='*', needs=['exec.run:x'])
def change(ctx, value=None):
    ctx.exec('x').run()
    return value";
    let fleet = "hosts = { a = {}, b = {}, c = {} }\nanswer = [{ call = 'exec.run:x' }]";
    let by_chance = "for host in 'abcabc':
    route.on(host, change, [random.random(), str(uuid.uuid4()), time.time(), list({'x', 'y', 'z'})]).run()";
    let run = rehearse(junctions, by_chance, fleet);
    assert_eq!(run["status"], "succeeded", "{run}");

    for (mistake, why) in [
        ("wvm._host.call('exec.run:x', {})", "the route function called `exec.run:x`, which only a junction may do"),
        ("time.sleep(1)", "it cannot sleep"),
        ("while True: random._urandom(1 << 20)", "the route function ran out of fuel"),
        ("[].pop()", "worklet.py:10: IndexError"),
        ("route.on('b', change, **{'velue': 1}).run()", "got an unexpected keyword argument 'velue'"),
    ] {
        let run = rehearse(junctions, &format!("route.on('a', change).undo(change).run()\n{mistake}"), fleet);
        has(&run["error"], why);
        assert_eq!(run["status"], "rolled-back");
    }
}

#[test]
fn check_finds_a_mistake_in_a_script_with_its_line_and_a_type_checker_knows_the_adapters() {
    warm_up();
    let fleet = TestFleet::empty();
    fleet.wvm(&["new", "hello", "--lang", "python"]).code(0);
    fleet.wvm(&["test", "hello"]).code(0).says("1 passed");
    let source = fleet.read("hello/worklet.py");
    let edit = |right: &str, wrong: &str| {
        assert!(source.contains(right));
        fleet.write("hello/worklet.py", &source.replace(right, wrong));
        fleet.wvm(&["check", "hello"])
    };
    edit("-> Greeting:", "-> Greeting").code(2).says("hello/worklet.py:13: SyntaxError: expected ':'");
    edit("import wvm", "import wvm, requests").code(2).says("hello/worklet.py:3: ModuleNotFoundError");
    edit("host.facts", "host.fact").code(2).says("hello/worklet.py:12: in `greet`, `needs`").says("`facts`?");
    edit("greeting: str = ", "greeting=").code(2).says("give the parameter `greeting` a type");
    edit("@wvm.worklet(", "dict(").code(2).says("worklet.py:12: these keys count only in a program");
    edit("    return sum(", "    route.each('*', greet, 'x')\n    return sum(")
        .code(2)
        .says("py:23: this step is never made");
    edit("greeting=greeting", "greting=greeting").code(2).says("py:22: the arguments do not fit").says("'greting'");
    edit("@wvm.worklet(", "@staticmethod\n@wvm.worklet(").code(2).says("put wvm's first");
    edit("    facts = ", "    import yaml\n    facts = ").code(2).says("py:14: there is no module `yaml`");
    fleet.write("hello/worklet.py", &format!("\u{feff}{}", source.replace('\n', "\r\n")));
    fleet.wvm(&["check", "hello"]).code(0).says("worklet hello");

    let Some(mypy) = program(&["mypy"]) else { return };
    let type_check = |script: &str| {
        fleet.write("hello/worklet.py", script);
        wvm(Command::new(&mypy).args(["--strict", "worklet.py"]).current_dir(fleet.path("hello")))
    };
    type_check(&source).code(0);
    type_check(&code_blocks("docs/python.md", "python")[0]).code(0);
    fleet.wvm(&["check", "hello"]).code(0).says("worklet heal");
    type_check(&fs::read_to_string(in_repository(EXAMPLE).join("worklet.py")).unwrap()).code(0);
    let typos = source.replace("facts[\"cpus\"]", "facts[\"cups\"]").replace("greeting=greeting", "greting=greeting");
    type_check(&typos).code(1).says("no key \"cups\"").says("\"greting\"");
}
