//! What a host does when the one that it calls is not what it should be. The test answers for a daemon that is down.

use std::{fs, sync::Arc};

use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    net::TcpListener,
    runtime::Handle,
    task::{JoinHandle, JoinSet},
};
use wvm_fleet::{Credentials, tls};

use crate::harness::*;

pub const ENVELOPES: &str = "/peer/v1/envelopes";

pub struct Impostor {
    asked: Arc<Mutex<Vec<String>>>,
    task: JoinHandle<()>,
    runtime: Handle,
}

impl Impostor {
    /// Listens at the address of one host with the key of one. `answer` gives a path's status and body, if any.
    pub fn start(fleet: &TestFleet, (place, key): (&str, &str), answer: fn(&str) -> Option<(u16, String)>) -> Self {
        let acceptor =
            tls::acceptor(&Credentials::load(&fleet.path(&format!("{key}/state/identity"))).unwrap()).unwrap();
        let listener = fleet.runtime.block_on(TcpListener::bind(&fleet.host(place).address)).unwrap();
        let asked = Arc::<Mutex<Vec<String>>>::default();
        let noted = asked.clone();
        let service = service_fn(move |request: http::Request<_>| {
            noted.lock().push(request.uri().path().into());
            let response = |(status, body)| http::Response::builder().status(status).body(body).unwrap();
            std::future::ready(answer(request.uri().path()).map(response).ok_or("gone"))
        });
        let task = fleet.runtime.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let Ok(stream) = acceptor.accept(stream).await else { continue };
                let server = http2::Builder::new(TokioExecutor::new());
                connections.spawn(server.serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        Self { asked, task, runtime: fleet.runtime.handle().clone() }
    }

    pub fn was_asked(&self, path: &str) -> bool {
        self.asked.lock().iter().any(|it| it.starts_with(path))
    }
}

impl Drop for Impostor {
    fn drop(&mut self) {
        self.task.abort();
        let _ = self.runtime.block_on(&mut self.task);
    }
}

#[test]
fn a_member_at_anothers_address_is_not_given_its_worklets() {
    let mut fleet = TestFleet::of(&["a", "b", "m"], "");
    ["b", "m"].iter().for_each(|host| fleet.kill(host));
    let impostor = Impostor::start(&fleet, ("b", "m"), |_| Some((200, String::new())));
    let id = fleet.launch(&note("go", "b"));
    fleet.await_waiting(&id, "m answers at");
    wait_for("the log to say so", || {
        fleet.log("a").lines().any(|it| it.contains("WARN") && it.contains("m answers at"))
    });
    assert!(!impostor.was_asked(ENVELOPES));
    drop(impostor);
    fleet.start("b");
    assert_eq!(trail(&fleet.finish(&id)), ["go@b ok"]);
}

#[test]
fn a_module_that_a_member_has_swapped_is_refused() {
    let Some(module) = build(&in_repository("agents/misbehave")) else { return };
    let mut fleet = TestFleet::of(&["m", "a", "b"], GATE);
    fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    fleet.kill("b");
    let id = fleet.launch(&(gate("a") + "[[step]]\nid = \"count\"\non = \"b\"\nrun = \"#count\""));
    wait_for("the first step", || !fleet.read("a/data/begun").is_empty());
    fleet.kill("m");
    let _impostor = Impostor::start(&fleet, ("m", "m"), |path| Some((200, path.into())));
    // That leaves the impostor as the only source.
    fs::read_dir(fleet.path("a/state/modules")).unwrap().flatten().for_each(|it| drop(fs::remove_file(it.path())));
    fleet.start("b");
    fleet.write("a/data/go", "");
    wait_for("the refusal", || {
        fleet.log("b").lines().any(|it| it.contains("refused a module") && it.contains("from=m"))
    });
    let run = fleet.wvm(&["status", &id, "--wait", "--json", "--via", &fleet.host("a").address]).json();
    assert_eq!((&run["status"], &run["state"]), (&json!("failed"), &json!({})));
}

#[test]
fn a_worklet_stays_with_its_sender_while_the_next_host_is_too_old_to_read_it() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.kill("b");
    let older = Impostor::start(&fleet, ("b", "b"), |path| match path {
        ENVELOPES => Some((422, json!({"reason": "version", "error": "upgrade wvm on this host"}).to_string())),
        _ => Some((200, String::new())),
    });
    let id = fleet.launch(&(undoable("one", "a") + &note("two", "b")));
    fleet.await_waiting(&id, "upgrade wvm on this host");
    drop(older);
    fleet.start("b");
    assert_eq!(trail(&fleet.finish(&id)), ["one@a ok", "two@b ok"]);
}
