//! A host: its requests, and what it knows of the fleet. `crate::overload` has its runs and its connections.

use std::{io::Write as _, net::TcpStream};

use futures_util::stream::FuturesUnordered;
use wvm::operator::Trouble;
use wvm_author::{Own, Worklet};
use wvm_gauges::Directive;
use wvm_types::{Object, to_json};

use super::*;

/// Launches one run by `count` requests at once, each of at least `bytes`, which wait for its end. Past `limit` they
/// wait until the rest have been refused and the urgent commands have got through.
fn crowd(trial: &Trial, (count, limit): (usize, usize), bytes: usize) -> Tried<()> {
    let file = trial.write("worklet.toml", &format!("name = 'w'\n{}jacket.wake = 'never'", note("s", "a")));
    let (clients, id) = ([(); 8].map(|()| trial.client()), wvm_protocol::new_run_id());
    let charter = Worklet::load(&file, Own::Skip).unwrap().charter_for(Object::new(), id, "a".parse().unwrap(), false);
    let mut body = to_json(&clients[0].0.signer().sign(&charter));
    body.resize(bytes.max(body.len()), b' ');
    let (body, path) = (bytes::Bytes::from(body), if count > limit { "/v1/runs?wait=2m" } else { "/v1/runs?wait=2s" });
    // On a busy machine an unoptimised daemon may fall silent for so long that its link is given up, before or after
    // a request has been sent on it. That is no refusal.
    let request = async |it: usize| {
        let ask = || clients[it % clients.len()].0.exchange(http::Method::POST, path, body.clone());
        for _ in 0..10 {
            match ask().await {
                Err(Trouble::Unknown(_)) => {}
                Err(Trouble::Unreachable(why)) if !why.contains("limit of") => {}
                answer => return answer,
            }
        }
        ask().await
    };
    let mut answers = FuturesUnordered::from_iter((0..count).map(request));
    let refused: Vec<_> = trial.runtime.block_on((&mut answers).take(count.saturating_sub(limit)).collect());
    assert!(refused.iter().all(Result::is_err));
    if count > limit {
        // An unoptimised daemon takes seconds to verify the crowd's charters, and a new connection may time out meanwhile.
        // The crowd keeps its places until the cancellation, so whatever gets through before then had a place of its own.
        wait_for("an urgent run", || trial.try_run(&(note("s", "a") + "jacket.priority = 1")).is_ok());
        wait_for("the freeze", || trial.order(&["freeze", "a", "--via", "a"]).is_ok());
        wait_for("the end of the freeze", || trial.order(&["freeze", "a", "--lift"]).is_ok());
        wait_for("the cancellation", || trial.order(&["cancel", &id.to_string()]).is_ok());
    }
    let rest: Vec<_> = trial.runtime.block_on(answers.collect());
    refused.into_iter().chain(rest).try_for_each(|it| it.map(drop)).map_err(|why| why.to_string())
}

#[test]
fn requests_under_way() {
    let trial = Trial::of(&["a"], "");
    trial.both("limit of requests", (limits::REQUESTS, 4 * limits::REQUESTS), |n| {
        crowd(&trial, (n, limits::REQUESTS), 0)
    });
}

#[test]
fn their_bodies() {
    let (trial, bytes) = (Trial::of(&["a"], ""), 2 * limits::CHARTER_BYTES);
    let limit = limits::BUFFER_BYTES / bytes;
    trial.both("limit of bytes", (limit, 4 * limit), |n| crowd(&trial, (n, limit), bytes));

    let host = trial.host("a");
    let (token, body) = (&host.ingest_token, x(limits::INGEST_BYTES - KIB));
    let unfinished = |_| {
        let mut stream = TcpStream::connect(host.ingest.trim_start_matches("http://")).unwrap();
        let head = format!("Authorization: Bearer {token}\r\nContent-Length: {}", limits::INGEST_BYTES);
        write!(stream, "POST /v1/events HTTP/1.1\r\n{head}\r\n\r\n{body}").map(|()| stream).unwrap()
    };
    let post = || trial.try_events(0..1, &json!(x(32 * KIB)).to_string());
    let mut senders = Vec::from_iter((1..limits::INGEST_BUFFER_BYTES / limits::INGEST_BYTES).map(unfinished));
    post().unwrap();
    senders.push(unfinished(0));
    wait_for("a refusal", || {
        post().is_err_and(|why| why.contains("limit of bytes")) || (senders.push(unfinished(0)), false).1
    });
    drop(senders);
    wait_for("room", || post().is_ok());
}

#[test]
fn roles_and_pages() {
    let trial = Trial::of(&["a"], "");
    trial.both("32", (limits::LABELS, 2000), |n| {
        let roles = each(n, " ", |it| format!("--role r{it}"));
        trial.order(&Vec::from_iter(["invite", "kim", "--operator"].into_iter().chain(roles.split(' '))))
    });
    trial.both("1000", (limits::PAGE, 1 << 30), |n| trial.order(&["runs", "--limit", &n.to_string()]));
}

#[test]
#[ignore = "xtask/limits runs it"]
fn freezes() {
    let trial = Trial::of(&["a"], "");
    let client = trial.client();
    trial.fill("10000", (limits::DIRECTIVES, 2 * limits::DIRECTIVES), async |it| {
        let freeze = Directive::Freeze { host: format!("h{it}").parse().ok(), reason: None };
        client.post_signed("/v1/decrees", &freeze.issue(clock::now())).await
    });
    trial.try_run(&note("s", "a")).unwrap();
}
