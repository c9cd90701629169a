//! Names, and messages to residents.

use wvm_fleet::{Author, Binding, Meaning};

use super::*;

fn bind(trial: &Trial, aliases: impl Iterator<Item = (String, String)>) -> Tried {
    let client = trial.client();
    let sign = |(name, targets): (String, String)| {
        let meaning = Some(Meaning::Alias(targets.split(' ').map(|it| it.parse().unwrap()).collect()));
        let (name, at) = (name.parse().unwrap(), clock::now());
        client.0.signer().sign(&Binding { name, at, until: None, author: Author::Operator, meaning })
    };
    trial.runtime.block_on(client.post("/v1/names", &Vec::from_iter(aliases.map(sign))))
}

#[test]
fn aliases_and_exports() {
    let trial = Trial::of(&["a"], "");
    trial.both("32", (limits::ALIAS_TARGETS, 3000), |n| {
        let targets = each(n, " ", |it| format!("/hosts/h{it}"));
        trial.order(&Vec::from_iter(["bind", "/services/many"].into_iter().chain(targets.split(' '))))
    });
    trial.both("1 KiB", (limits::PATH_BYTES, 6000), |n| {
        trial.order(&["bind", &format!("/{}", x(63)).repeat(n / 64), "/hosts/a"])
    });
    trial.both("16 aliases", (limits::ALIAS_DEPTH, 200), |n| {
        let target = |it| if it == 1 { "/hosts/a".into() } else { format!("/row{n}/{}", it - 1) };
        bind(&trial, (1..=n).map(|it| (format!("/row{n}/{it}"), target(it))))?;
        trial.try_run(&note("s", &format!("/row{n}/{n}")))
    });
    trial.both("1 KiB", (limits::PATH_BYTES - 10, 500_000), |n| {
        let attributes = each(n / 50, ", ", |it| format!("k{it:05} = '{}'", x(38)));
        trial.write(
            "host.toml",
            &format!(
                "name = 'h'\nlisten = '127.0.0.1:1'\nexport = [{{ name = '/s', attributes = {{ {attributes} }} }}]"
            ),
        );
        trial.order(&["check", "host.toml"])
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn bindings_and_lookups() {
    let trial = Trial::of(&["a"], "");
    trial.both("1000000 places", (3, 10), |levels| {
        let below = |level| each(32, " ", |it| format!("/t{levels}/{level}/{it}"));
        let names = (0..=levels).flat_map(|level| (0..32).map(move |it| (level, it)));
        let target = |level| if level == 0 { "/hosts/a".into() } else { below(level - 1) };
        bind(&trial, names.map(|(level, it)| (format!("/t{levels}/{level}/{it}"), target(level))))?;
        trial.try_run(&note("s", &format!("/t{levels}/{levels}/0")))
    });

    let trial = Trial::of(&["a"], "");
    trial.both("20000", (limits::BINDINGS_SIGNED, 2 * limits::BINDINGS_SIGNED), |n| {
        let thousand = |first| (first..first + 1000).map(|it| (format!("/n/{it}"), "/hosts/a".to_owned()));
        (0..n).step_by(1000).try_for_each(|first| bind(&trial, thousand(first)).map(drop))
    });
    assert_eq!(count(&trial.order(&["ls", "/n/*", "--json"]).unwrap()["names"]), limits::BINDINGS_SIGNED);
}

#[test]
fn messages_and_replies() {
    let Some(trial) = Trial::of(&["a"], "").with_junctions() else { return };
    trial.launch(&listener("l", "a", &swell("what = 'output', bytes = '${ event.data[0] }'")));
    trial.await_resident(|_| true);
    let send = |data: Value, timeout: &str| {
        trial.order(&["send", "/services/l", "--data", &data.to_string(), "--timeout", timeout])
    };
    trial.both("60 KiB", (60 * KIB - 8, 130_000), |n| send(json!([0, x(n)]), "1m"));
    trial.both("64 KiB", (limits::EVENT_BYTES - 2, MIB - 2), |n| send(json!([n]), "1m"));
    trial.both("5m", (5, 100_000), |n| send(json!([0]), &format!("{n}m")));
}

#[test]
#[ignore = "xtask/limits runs it"]
fn mailboxes() {
    for (named, limit, bytes) in [("1000 messages", limits::MAILBOX, 0), ("8 MiB", 136, 60 * KIB - 8)] {
        let trial = Trial::of(&["a"], "");
        trial.launch(&listener("l", "a", "run = 'std#echo'"));
        let (id, client) = (trial.await_resident(|_| true), trial.client());
        trial.wvm(&["residents", "pause", &id]).code(0);
        trial.fill(named, (limit, 2 * limit), async |it| {
            let timeout = if it < limit { "1m" } else { "100ms" };
            let message = json!({"to": "/services/l", "data": x(bytes), "reply": false, "timeout": timeout});
            let sent = client.post("/v1/messages", &message).await?["residents"][0].take();
            if sent["status"] == "queued" { Ok(()) } else { Err(sent["error"].to_string()) }
        });
        trial.wvm(&["residents", "resume", &id]).code(0);
        trial.await_resident(|it| it["rounds"] == limit);
    }
}

#[test]
#[ignore = "xtask/limits runs it"]
fn recipients() {
    let (trial, next) = (Trial::of(&["a"], ""), Cell::new(0));
    trial.both("1000", (limits::RECIPIENTS, 3000), |n| {
        for first in (next.replace(n)..n).step_by(100) {
            trial.launch(&each(100, "", |it| listener(&format!("l{}", first + it), "a", "run = 'std#echo'")));
        }
        let names = || trial.order(&["ls", "/services/*", "--json"]);
        wait_for("the exports", || names().is_ok_and(|it| count(&it["names"]) == n));
        trial.order(&["send", "/services/*", "--all", "--timeout", "2m"])
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn moves() {
    let trial = Trial::of(&["a", "b"], "");
    let run = trial.launch(&(listener("l", "a", "run = 'std#echo'") + "within = '*'"));
    let id = trial.await_resident(|_| true);
    trial.both("4000 moves", (limits::MOVES as usize, 1), |n| {
        (0..n).try_for_each(|it| trial.order(&["move", &id, ["b", "a"][it % 2]]).map(drop))
    });
    trial.wvm(&["residents", "cancel", &id]).code(0);
    assert_eq!(trial.finish(&run)["status"], "succeeded");
}
