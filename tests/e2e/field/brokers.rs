//! A broker that loses a server, and a registry that is busy.

use std::{
    fs,
    os::unix::fs::PermissionsExt as _,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
};

use axum::{Router, http::StatusCode, routing};
use parking_lot::Mutex;
use serde_json::{Value, json};
use wvm::local::free_port;

use crate::{harness::*, servers::serve};

#[test]
fn events_go_on_when_the_nats_server_with_the_stream_stops_and_doctor_says_so() {
    let Some(nats) = program(&["nats-server"]) else { return };
    let mut fleet = TestFleet::empty();
    let ports = [(); 3].map(|()| [(); 3].map(|()| free_port().unwrap()));
    let urls = |index: usize| Vec::from_iter(ports.iter().map(|it| format!("nats://{}", it[index]))).join(",");
    let start = |(index, [client, route, monitor]): (usize, &[std::net::SocketAddr; 3])| {
        let mut command = Command::new(&nats);
        command.args(["-js", "-a", "127.0.0.1", "-p", &client.port().to_string(), "-m", &monitor.port().to_string()]);
        command.args(["-n", &index.to_string(), "--cluster_name", "c", "--cluster", &format!("nats://{route}")]);
        Some(serve(command.args(["--routes", &urls(1), "-sd"]).arg(fleet.path(&format!("nats-{index}"))), *monitor))
    };
    let mut servers = Vec::from_iter(ports.iter().enumerate().map(start));
    for name in ["a", "b"] {
        fleet.add(name, "fleet=test", "");
        let file = format!("{name}/wvm.toml");
        fleet.write(&file, &format!("nats = '{}'\n{}", urls(0), fleet.read(&file)));
    }
    fleet.start_all();
    wait_for("both hosts to use the broker", || {
        ["a", "b"].iter().all(|it| fleet.log(it).contains("taking events through"))
    });
    fleet.apply("name = 'g'\non = '*'\nhub = 'a'\nrule = [{ id = 'r', from = 'events', scope = 'fleet', when = \"event.type == 'n'\", budget = '1000/1h', emit = 'crossed' }]");
    let mut sent = 0;
    let mut cross = || {
        fleet.emit("b", "n", &json!({}));
        sent += 1;
        wait_for("the event to cross", || fleet.events("crossed").len() == sent);
    };
    cross();
    wait_for("the receipt", || fleet.graph("b")["links"]["a"]["waiting"] == 0);
    fleet.wvm(&["doctor"]).code(0);

    let has_the_stream = |it: &[std::net::SocketAddr; 3]| {
        serde_json::from_str::<Value>(&http(it[2], "GET /jsz", "", "").unwrap().1).unwrap()["streams"] == 1
    };
    servers[ports.iter().position(has_the_stream).unwrap()] = None;
    cross();
    cross();
    fleet.wvm(&["doctor"]).code(1).says("its link to a through the broker is stuck");
}

/// A registry that has nothing, whose token server and whose other routes each answer with a status that can be set.
struct Registry {
    address: String,
    token_status: Arc<AtomicU16>,
    status: Arc<AtomicU16>,
    /// The paths that were asked for, but for the greeting.
    asked: Arc<Mutex<Vec<String>>>,
}

impl Registry {
    fn start(fleet: &TestFleet) -> Self {
        let listener = fleet.runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let [token_status, status] = [200, 404].map(|status| Arc::new(AtomicU16::new(status)));
        let asked = Arc::<Mutex<Vec<String>>>::default();
        let answer = |status: &Arc<AtomicU16>| {
            let (status, asked) = (status.clone(), asked.clone());
            async move |uri: axum::http::Uri| {
                asked.lock().push(uri.path().into());
                let status = StatusCode::from_u16(status.load(Ordering::Relaxed)).unwrap();
                let code = if status == 429 { "TOOMANYREQUESTS" } else { "BLOB_UNKNOWN" };
                (status, json!({"token": "t", "errors": [{"code": code, "message": status.to_string()}]}).to_string())
            }
        };
        let challenge = [("www-authenticate", format!("Bearer realm=\"http://{address}/token\",service=\"s\""))];
        let routes = Router::new()
            .route("/v2/", routing::get((StatusCode::UNAUTHORIZED, challenge)))
            .route("/token", routing::get(answer(&token_status)))
            .fallback(answer(&status));
        fleet.runtime.spawn(axum::serve(listener, routes).into_future());
        Self { address, token_status, status, asked }
    }
}

#[test]
fn a_busy_registry_or_token_server_is_tried_again_and_a_refusal_is_not() {
    let fleet = TestFleet::empty();
    wvm_fleet::tls::install_provider();
    let registry = Registry::start(&fleet);
    let address = format!("oci://{}/w", registry.address).parse().unwrap();
    for (token_status, status, is_passing, why) in [
        (200, 429, true, "too many requests"),
        (503, 404, true, "token server failed"),
        (429, 404, true, "token server failed"),
        (401, 404, false, "docker login"),
        (200, 404, false, "404 Not Found"),
    ] {
        registry.token_status.store(token_status, Ordering::Relaxed);
        registry.status.store(status, Ordering::Relaxed);
        registry.asked.lock().clear();
        let error = fleet.runtime.block_on(wvm_registry::oci::blob(&address, wvm_types::Digest::of(b""))).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
        assert_eq!(matches!(error, wvm_registry::Error::Passing(_)), is_passing, "{error}");
        assert_eq!(registry.asked.lock().len() > 2, is_passing, "{error}");
    }
}

#[test]
fn a_credential_helper_is_asked_for_docker_hub_by_the_name_that_docker_stores() {
    let fleet = TestFleet::empty();
    // An identity token is refused before any connection is made.
    let script = "#!/bin/sh\nread name\n[ \"$name\" = https://index.docker.io/v1/ ] && secret=found || secret=wrong\n\
        echo $secret > asked\necho '{\"Username\": \"<token>\", \"Secret\": \"x\"}'\n";
    fs::set_permissions(fleet.write("bin/docker-credential-test", script), fs::Permissions::from_mode(0o755)).unwrap();
    fleet.write("docker/config.json", r#"{"auths": {"https://index.docker.io/v1/": {}}, "credsStore": "test"}"#);
    let mut pull = fleet.command(&["pull", "oci://docker.io/team/w:1", "pulled"]);
    wvm(pull.env("DOCKER_CONFIG", fleet.path("docker")).env("PATH", fleet.path("bin"))).code(2).says("identity token");
    assert_eq!(fleet.read("asked"), "found\n");
}
