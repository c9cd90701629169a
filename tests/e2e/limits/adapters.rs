//! What adapters read and give.

use axum::{Router, extract::Path, routing};

use super::*;

fn whole(output: Value) -> Tried<()> {
    if output["truncated"] == true { Err("truncated".to_owned()) } else { Ok(()) }
}

#[test]
fn files_and_commands() {
    let print = "[adapters.exec.commands.print]\nargv = [\"head\", \"/dev/zero\", \"-c\"]\nargs = [\"[0-9]+\"]";
    let trial = Trial::of(&["a"], print);
    trial.both("512 KiB", (limits::FILE_READ_BYTES, 4 << 30), |n| {
        trial.write_sized("a/data/file", &x(limits::FILE_READ_BYTES), n);
        trial.try_call("files.read:data/file", "")
    });
    trial.both("no digest", (limits::HASHED_BYTES, 64 << 30), |n| {
        trial.write_sized("a/data/file", "", n);
        trial.try_call("files.stat:data/file", "")?["sha256"].as_str().map(drop).ok_or("no digest".into())
    });
    trial.both("1000", (limits::LINES, 1 << 30), |n| {
        trial.write("a/data/lines", &"line\n".repeat(100_000));
        trial.try_call("files.tail:data/lines", &format!("lines = {n}"))
    });
    trial.both("kept 64", (limits::LINE_BYTES, 400_000), |n| {
        trial.write("a/data/lines", &(x(n) + "\n"));
        all_of(n, trial.try_call("files.tail:data/lines", "")?["lines"][0].as_str().unwrap().len())
    });
    trial.both("1000 rotated files", (limits::ROTATED_FILES, 3000), |n| {
        let log = trial.write(&format!("a/data/{n}/log"), "old\n");
        let follow = |with: &str| trial.try_call(&format!("files.follow:data/{n}/log"), with);
        let cursor = follow("")?["cursor"].take();
        trial.append(&format!("a/data/{n}/log"), "unread\n");
        fs::rename(&log, log.with_extension("9999")).unwrap();
        (1..n).for_each(|it| fs::write(log.with_extension(it.to_string()), format!("{it}\n")).unwrap());
        follow(&format!("cursor = {cursor}"))?["lost"][0]["reason"].as_str().map_or(Ok(()), |why| Err(why.into()))
    });
    trial.both("2000 files", (limits::FOLLOWED_FILES, 20_000), |n| {
        (0..n).for_each(|it| drop(trial.write(&format!("a/data/logs/{it}.log"), "")));
        trial.try_call("files.follow:data/logs", "pattern = '*.log'")
    });
    trial.both("truncated", (limits::DIRECTORY_ENTRIES, 50_000), |n| {
        (0..n).for_each(|it| drop(trial.write(&format!("a/data/many/{it}"), "")));
        trial.try_call("files.list:data/many", "").and_then(whole)
    });
    trial.both("truncated", (limits::CAPTURE_BYTES, 2 << 30), |n| {
        trial.try_call("exec.run:print", &format!("args = [\"{n}\"]")).and_then(whole)
    });
}

#[test]
fn answers_over_http() {
    let trial = Trial::offline();
    let listener = trial.runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let series = |Path(n): Path<usize>| async move { each(n, "", |it| format!("up{{n=\"{it}\"}} 1\n")) };
    let comment = |Path(n): Path<usize>| async move { format!("up 1\n#{}\n", x(n - 7)) };
    let text = |axum::Json(args): axum::Json<Value>| async move {
        format!("\"{}\"", x(args["n"].as_u64().unwrap() as usize - 2))
    };
    let routes = Router::new()
        .route("/series/{n}", routing::get(series))
        .route("/bytes/{n}", routing::get(comment))
        .route("/text", routing::post(text));
    trial.runtime.spawn(axum::serve(listener, routes).into_future());
    let adapters = format!(
        "[adapters.http.endpoints]\nsite = '{url}'\n[adapters.app.app]\nendpoint = '{url}'\noperations.text = 'read'"
    );
    let host = Trial::of(&["a"], &adapters);
    let get = |operation: &str, path: String, more: &str| {
        host.try_call(&format!("http.{operation}:site"), &format!("path = '{path}', timeout = '1m'{more}"))
    };
    host.both("truncated", (limits::CAPTURE_BYTES, 200 * MIB), |n| {
        get("get", format!("/bytes/{n}"), "").and_then(whole)
    });
    host.both("16 MiB", (limits::SCRAPE_BYTES, 200 * MIB), |n| {
        get("scrape", format!("/bytes/{n}"), ", metrics = ['up']")
    });
    host.both("10000", (limits::PROBE_EVENTS, 500_000), |n| {
        get("scrape", format!("/series/{n}"), ", metrics = ['up']")
    });
    host.both("1 MiB", (limits::OUTPUT_BYTES - 100, 200 * MIB), |n| host.try_call("app.text:app", &format!("n = {n}")));
}

#[test]
fn a_secret() {
    let trial = Trial::offline();
    trial.write("wvm.toml", "name = 'h'\n[secrets]\ns = { file = 'token' }");
    trial.both("8 KiB", (limits::SECRET_BYTES, 4 << 30), |n| {
        trial.write_sized("token", &x(limits::SECRET_BYTES), n);
        trial.order(&["check", "wvm.toml"])
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn processes() {
    let seconds = format!("600.{}", rand::random::<u32>());
    let trial = Trial::of(&["a"], &format!("[adapters.process.matchers]\nm = {{ cmdline = 'sleep {seconds}' }}"));
    trial.both("1000", (limits::PROCESSES, 3000), |n| {
        let _sleepers = Vec::from_iter((0..n).map(|_| Guard::spawn(Command::new("sleep").arg(&seconds))));
        let listed = until("all to start", || trial.try_call("process.list:m", "").ok().filter(|it| it["count"] == n));
        assert_eq!(count(&listed["processes"]), limits::PROCESSES);
        trial.try_call("process.signal:m", "signal = 'CONT'")
    });
}
