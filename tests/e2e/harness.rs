//! A fleet for one test, and the `wvm` command as a user has it.

use std::{
    fs::{self, File},
    io::{BufRead as _, BufReader, Read as _, Write as _},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use wvm::local::{Fleet, Host};
use wvm_fleet::Enrolment;

pub const WVM: &str = env!("CARGO_BIN_EXE_wvm");
const PATIENCE: Duration = Duration::from_secs(60);

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// Waits until `look` finds something.
#[track_caller]
pub fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_for(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}

/// Says that a test cannot run here. In CI that is a failure.
pub fn skip(lacking: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} needs {lacking}");
    // Not `eprintln!`, which the test runner would hide.
    std::io::stderr().write_all(format!("SKIPPED {test}: it needs {lacking}\n").as_bytes()).unwrap();
}

/// Nothing if the tests do not run as root, which it takes to do this.
pub fn as_root(purpose: &str) -> Option<()> {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        skip(&format!("root, to {purpose}"));
    }
    is_root.then_some(())
}

/// An outside program, by any of its names.
pub fn program(names: &[&str]) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/usr/lib/nagios/plugins".into()]);
    let found = dirs.flat_map(|dir| names.iter().map(move |name| dir.join(name))).find(|path| path.is_file());
    found.or_else(|| (None, skip(names[0])).0)
}

/// Builds a crate of junctions, and gives its module.
pub fn build(dir: &Path) -> Option<PathBuf> {
    let built = wvm(Command::new(WVM).arg("build").arg(dir));
    if built.stderr.contains("lacks the WebAssembly target") {
        return (None, skip("Rust's wasm32-unknown-unknown target")).0;
    }
    built.code(0);
    Some(dir.join("junctions.wasm"))
}

#[derive(Debug)]
pub struct Output {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn code(&self, code: i32) -> &Self {
        assert_eq!(self.status, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "{text:?} is not in:\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON:\n{}\n{}", self.stdout, self.stderr))
    }
}

pub fn wvm(command: &mut Command) -> Output {
    // The tests share the code that the command line compiles, and keep it out of the user's own cache.
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache");
    let output = command.env("XDG_CACHE_HOME", cache).stdin(Stdio::null()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[track_caller]
pub fn has(value: &Value, text: &str) {
    assert!(value.as_str().is_some_and(|value| value.contains(text)), "{text:?} is not in {value}");
}

/// A run's trail as `step@host outcome`.
pub fn trail(run: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    run["trail"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{}@{} {}", text(&it["step"]), text(&it["host"]), text(&it["outcome"])))
        .collect()
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Whether a process exists and is no zombie.
pub fn is_running(pid: impl std::fmt::Display) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A child that ends with the test.
pub struct Guard(pub Child);

impl Guard {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// One plain HTTP request, as a status and a body.
pub fn http(address: impl ToString, request_line: &str, headers: &str, body: &str) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect(address.to_string().trim_start_matches("http://")).ok()?;
    let head = format!("{request_line} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {}\r\n{headers}\r\n", body.len());
    // A server may refuse before it has read everything.
    let _ = stream.write_all((head + body).as_bytes());
    let mut answer = String::new();
    let _ = stream.read_to_string(&mut answer);
    Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()))
}

pub struct TestFleet {
    pub fleet: Fleet,
    pub runtime: Runtime,
    /// For every daemon and command.
    pub env: Vec<(&'static str, String)>,
    _lifeline: File,
    pub dir: Arc<TempDir>,
}

impl TestFleet {
    /// A fleet with no hosts yet.
    pub fn empty() -> Self {
        Self::within(tempfile::Builder::new().prefix("wvm-").tempdir().unwrap())
    }

    pub fn within(dir: TempDir) -> Self {
        let lifeline = File::create(dir.path().join("lifeline")).unwrap();
        lifeline.lock().unwrap();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self {
            fleet: Fleet::open(dir.path()).unwrap(),
            runtime,
            env: Vec::new(),
            _lifeline: lifeline,
            dir: Arc::new(dir),
        }
    }

    /// Running hosts of these names, labelled `fleet=test`, each with `adapters` in its file.
    pub fn of(names: &[&str], adapters: &str) -> Self {
        let mut fleet = Self::empty();
        names.iter().for_each(|name| fleet.add(name, "fleet=test", adapters));
        fleet.start_all();
        fleet
    }

    pub fn add(&mut self, name: &str, labels: &str, adapters: &str) {
        let pairs = labels.split(',').map(|label| label.split_once('=').unwrap());
        let labels = pairs.map(|(key, value)| (key.parse().unwrap(), value.parse().unwrap())).collect();
        self.fleet.add(&Enrolment::host(name.parse().unwrap(), labels), adapters).unwrap();
    }

    pub fn start_all(&mut self) {
        let lifeline = self.path("lifeline");
        self.runtime.block_on(self.fleet.start(WVM.as_ref(), Some(&lifeline))).unwrap();
    }

    pub fn start(&mut self, name: &str) {
        self.start_under(name, "");
    }

    /// Starts a host through a shell command that ends by becoming the daemon, such as `nsenter`.
    pub fn start_under(&mut self, name: &str, wrapper: &str) {
        let index = self.fleet.hosts.iter().position(|host| host.name.as_str() == name).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {wrapper} \"$@\""), "sh", WVM]).envs(self.env.clone());
        self.fleet.spawn(index, shell, Some(&self.path("lifeline"))).unwrap();
        wait_for("the host to answer", || self.wvm(&["hosts", "--via", &self.host(name).address]).status == Some(0));
    }

    /// Gives a host that is not running another address, in every file that has it.
    pub fn readdress(&mut self, name: &str, new: &str) {
        let old = self.host(name).address.clone();
        let files =
            self.fleet.hosts.iter().map(|host| host.config.clone()).chain([self.path("operator/operator.toml")]);
        files.for_each(|file| fs::write(&file, fs::read_to_string(&file).unwrap().replace(&old, new)).unwrap());
        self.fleet.hosts.iter_mut().filter(|host| host.address == old).for_each(|host| host.address = new.into());
    }

    /// One number from a host's journal.
    pub fn count(&self, name: &str, sql: &str) -> Option<u32> {
        let (file, flags) =
            (self.path(&format!("{name}/state/journal.db")), rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY);
        rusqlite::Connection::open_with_flags(file, flags).and_then(|db| db.query_row(sql, [], |row| row.get(0))).ok()
    }

    pub fn host(&self, name: &str) -> &Host {
        self.fleet.hosts.iter().find(|host| host.name.as_str() == name).unwrap()
    }

    pub fn kill(&self, name: &str) {
        signal(self.host(name).pid, Signal::KILL);
        self.await_exit(name);
    }

    /// Leaves a host that is not running with its key and no journal.
    pub fn erase_journal(&self, name: &str) {
        for file in ["journal.db", "journal.db-wal", "journal.db-shm", "last-commit"] {
            fs::remove_file(self.path(&format!("{name}/state/{file}"))).unwrap();
        }
    }

    pub fn rebuild(&mut self, name: &str) {
        self.erase_journal(name);
        self.start(name);
    }

    pub fn await_exit(&self, name: &str) {
        let lock = File::open(self.path(&format!("{name}/state/daemon.pid"))).unwrap();
        wait_for("the daemon to go", || {
            lock.try_lock_shared().is_ok() && TcpStream::connect(&self.host(name).address).is_err()
        });
    }

    /// Edits a host's file and sends SIGHUP. Gives whether the host took it.
    pub fn reload(&self, name: &str, edit: impl FnOnce(String) -> String) -> bool {
        let (host, count) = (self.host(name), |text: &str| self.log(name).matches(text).count());
        let before = (count("reloaded"), count("reload was refused"));
        fs::write(&host.config, edit(fs::read_to_string(&host.config).unwrap())).unwrap();
        signal(host.pid, Signal::HUP);
        wait_for("the reload", || (count("reloaded"), count("reload was refused")) != before);
        count("reloaded") > before.0
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.fleet.dir.join(path)
    }

    pub fn write(&self, path: &str, text: &str) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, text)).unwrap();
        path
    }

    /// A file's text, which is empty if there is none.
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_default()
    }

    pub fn log(&self, name: &str) -> String {
        self.read(&format!("{name}/wvm.log"))
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(WVM);
        command.args(args).envs(self.env.clone()).env("WVM_HOME", self.fleet.home()).current_dir(&self.fleet.dir);
        command
    }

    pub fn wvm(&self, args: &[&str]) -> Output {
        wvm(&mut self.command(args))
    }

    /// Runs a worklet with this text after its name, and gives the report.
    #[track_caller]
    pub fn run(&self, manifest: &str, args: &[&str]) -> Value {
        self.write("worklet.toml", &format!("name = \"test\"\n{manifest}"));
        let output = self.wvm(&[&["run", "worklet.toml", "--json"], args].concat());
        let run = output.json();
        output.code(if run["status"] == "succeeded" || args.contains(&"--detach") { 0 } else { 1 });
        run
    }

    /// Runs one adapter call on the first host, and gives its entry of the trail.
    #[track_caller]
    pub fn call(&self, capability: &str, with: &str) -> Value {
        self.run(&format!("[[step]]\nid = \"only\"\ncall = \"{capability}\"\nwith = {{ {with} }}"), &[])["trail"][0]
            .clone()
    }

    #[track_caller]
    pub fn launch(&self, manifest: &str) -> String {
        self.run(manifest, &["--detach"])["id"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn await_status(&self, id: &str, status: &str) -> Value {
        until(status, || {
            serde_json::from_str::<Value>(&self.wvm(&["status", id, "--json"]).stdout)
                .ok()
                .filter(|run| run["status"] == status)
        })
    }

    #[track_caller]
    pub fn finish(&self, id: &str) -> Value {
        self.wvm(&["status", id, "--wait", "--timeout", "60s", "--json"]).json()
    }

    /// Waits until a run says that it waits for something with this text in it.
    #[track_caller]
    pub fn await_waiting(&self, id: &str, text: &str) {
        wait_for(text, || self.await_status(id, "waiting")["waiting_for"].as_str().unwrap().contains(text));
    }

    /// Waits until a host has put this many runs out of its memory.
    pub fn await_parked(&self, name: &str, count: u32) {
        wait_for("runs to be parked", || self.count(name, "SELECT count(*) FROM parked") == Some(count));
    }

    pub fn emit(&self, name: &str, kind: &str, data: &Value) {
        self.wvm(&["emit", kind, "--data", &data.to_string(), "--via", name]).code(0);
    }

    /// The fleet's runs, the latest first.
    pub fn runs(&self) -> Vec<Value> {
        self.wvm(&["runs", "--json", "--limit", "1000"]).code(0).json()["runs"].as_array().unwrap().clone()
    }

    /// A host as `wvm hosts` lists it, or null.
    pub fn member(&self, name: &str) -> Value {
        let hosts = self.wvm(&["hosts", "--json"]).code(0).json()["hosts"].take();
        hosts.as_array().unwrap().iter().find(|host| host["name"] == name).cloned().unwrap_or_default()
    }

    /// Waits until the fleet has a run, and for its end.
    pub fn first_run(&self) -> Value {
        self.finish(until("a run", || self.runs().pop())["id"].as_str().unwrap())
    }

    pub fn residents(&self) -> Vec<Value> {
        self.wvm(&["residents", "--json"]).code(0).json()["residents"].as_array().unwrap().clone()
    }

    /// Gives the id of the first resident for which this holds, once there is one.
    #[track_caller]
    pub fn await_resident(&self, holds: impl Fn(&Value) -> bool) -> String {
        until("a resident", || self.residents().into_iter().find(&holds))["id"].as_str().unwrap().to_owned()
    }

    /// Sends a message, and gives its reply.
    #[track_caller]
    pub fn send(&self, to: &str, data: &Value) -> Value {
        self.wvm(&["send", to, "--data", &data.to_string(), "--json"]).code(0).json()["residents"][0]["output"].take()
    }

    pub fn dead_letters(&self) -> Vec<Value> {
        self.wvm(&["events", "--dead", "--json"]).code(0).json()["letters"].as_array().unwrap().clone()
    }

    /// Publishes a bundle of this name, with this text after it.
    #[track_caller]
    pub fn add_schema(&self, name: &str, text: &str) {
        self.write(&format!("{name}/schema.toml"), &format!("name = \"{name}\"\n{text}"));
        self.wvm(&["schema", "add", name]).code(0);
    }

    /// Posts to a host's ingest listener, and gives the status.
    pub fn ingest(&self, name: &str, request_line: &str, body: &Value) -> u16 {
        let Host { ingest, ingest_token, .. } = self.host(name);
        http(ingest, request_line, &format!("Authorization: Bearer {ingest_token}\r\n"), &body.to_string()).unwrap().0
    }
}

impl Drop for TestFleet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for Host { name, .. } in &self.fleet.hosts {
                let log = self.log(name.as_str());
                eprintln!("--- {name}\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(20_000))..]);
            }
        }
        self.runtime.block_on(self.fleet.stop()).unwrap();
    }
}

/// Enrols an operator, and gives a way to run commands as them.
pub fn person<'a>(fleet: &'a TestFleet, name: &'a str, role: &str) -> impl Fn(&[&str]) -> Output + use<'a> {
    let token = fleet.wvm(&["invite", name, "--operator", "--role", role]).code(0).stdout.clone();
    let run = move |args: &[&str]| wvm(fleet.command(args).env("WVM_HOME", fleet.path(name)));
    run(&["join", token.trim()]).code(0);
    run
}

/// A command that says it has begun in `data/begun`, waits for `data/go`, and says so in `data/ended`.
pub const GATE: &str = r#"
[adapters.exec.commands.gate]
argv = ["sh", "-c", "echo $$ >> begun; while [ ! -e go ] && [ -e begun ]; do sleep 0.02; done; echo x >> ended"]
cwd = "data"
"#;

/// A step that runs [`GATE`].
pub fn gate(on: &str) -> String {
    format!("[[step]]\nid = \"gate\"\non = \"{on}\"\ncall = \"exec.run:gate\"\n")
}

/// A step that appends its id to `data/log` on a host.
pub fn note(id: &str, on: &str) -> String {
    format!("[[step]]\nid = \"{id}\"\non = \"{on}\"\ncall = \"files.append:data/log\"\nwith = {{ text = \"{id} \" }}\n")
}

/// The same, with an undo that appends too.
pub fn undoable(id: &str, on: &str) -> String {
    note(id, on) + &format!("undo = {{ call = \"files.append:data/log\", with = {{ text = \"undo-{id} \" }} }}\n")
}

/// A resident called `/services/ID` that makes this call for each message.
pub fn listener(id: &str, on: &str, action: &str) -> String {
    let jacket =
        format!("drop_off = true, export = \"/services/{id}\", wake = {{ message = true }}, repeat = \"forever\"");
    format!("[[step]]\nid = \"{id}\"\non = \"{on}\"\n{action}\non_failure = \"continue\"\njacket = {{ {jacket} }}\n")
}

/// A command that goes on printing, and what it has printed.
pub struct Follower {
    pub process: Guard,
    lines: mpsc::Receiver<String>,
}

impl Follower {
    /// Its standard error goes to the file `name`.
    pub fn spawn(fleet: &TestFleet, name: &str, args: &[&str]) -> Self {
        let mut child =
            fleet.command(args).stdout(Stdio::piped()).stderr(File::create(fleet.path(name)).unwrap()).spawn().unwrap();
        let (printed, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::sync_channel(0));
        std::thread::spawn(move || printed.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { lines, process: Guard(child) }
    }

    /// The same for a command that subscribes, once it has.
    pub fn start(fleet: &TestFleet, name: &str, args: &[&str]) -> Self {
        let follower = Self::spawn(fleet, name, &[args, &["--json", "--via", "a"]].concat());
        wait_for("the subscription", || fleet.read(name).contains("Following"));
        follower
    }

    pub fn line(&mut self) -> String {
        self.lines.recv_timeout(PATIENCE).unwrap()
    }

    /// The data of the next event.
    pub fn next(&mut self) -> Value {
        serde_json::from_str::<Value>(&self.line()).unwrap()["data"].take()
    }
}
