//! A healthy service never samples as down.

use std::{
    io::{Read as _, Write as _},
    net::{SocketAddr, TcpListener},
    process::Command,
};

use axum::{Router, routing};
use serde_json::{Value, json};
use wvm::local::free_port;

use crate::{
    harness::*,
    servers::{Nginx, serve},
};

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

/// Makes `NAME.pem` and `NAME.key`. Without `-CA` among the options, it is self-signed.
fn certificate(fleet: &TestFleet, name: &str, subject: &str, options: &str) {
    fleet.shell(&format!(
        "openssl req -x509 {NEW_KEY} -keyout {name}.key -out {name}.pem -subj /CN={subject} {options}"
    ));
}

/// Python's own HTTPS server, which gives no length and closes without a word.
fn https(fleet: &TestFleet, chain: &str, key: &str) -> (Guard, SocketAddr) {
    const SERVER: &str = "
import http.server, ssl, sys
class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers['Host'].encode())
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[2], sys.argv[3])
server = http.server.HTTPServer(('127.0.0.1', int(sys.argv[1])), Page)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()";
    let address = free_port().unwrap();
    let mut python = Command::new("python3");
    python.args(["-c", SERVER, &address.port().to_string(), chain, key]).current_dir(&fleet.fleet.dir);
    (serve(&mut python, address), address)
}

fn with_tls_tools() -> Option<TestFleet> {
    program(&["openssl"]).and_then(|_| program(&["python3"])).map(|_| TestFleet::empty())
}

#[test]
fn a_self_signed_certificate_is_trusted_when_it_is_the_ca_and_only_for_its_own_name() {
    let Some(mut fleet) = with_tls_tools() else { return };
    certificate(&fleet, "named", "x", "-addext subjectAltName=IP:127.0.0.1");
    certificate(&fleet, "plain", "localhost", "");
    let [(_named, named), (_plain, plain)] =
        ["named", "plain"].map(|it| https(&fleet, &format!("{it}.pem"), &format!("{it}.key")));
    let endpoints = format!(
        "[adapters.http.endpoints]\nnamed = {{ url = 'https://{named}', ca = '../named.pem' }}\n\
         plain = {{ url = 'https://localhost:{}', ca = '../plain.pem' }}\n\
         stranger = {{ url = 'https://{named}', ca = '../plain.pem' }}\n\
         misnamed = {{ url = 'https://{plain}', ca = '../plain.pem' }}\nuntrusted = 'https://{named}'",
        plain.port()
    );
    fleet.add("a", "fleet=test", &endpoints);
    fleet.start_all();
    for name in ["named", "plain"] {
        assert_eq!(fleet.answer(&format!("http.get:{name}"), "")["status"], 200);
    }
    for name in ["stranger", "misnamed", "untrusted"] {
        has(&fleet.call(&format!("http.get:{name}"), "")["error"], "certificate");
    }
}

#[test]
fn the_host_header_names_the_tls_server_and_the_chain_has_its_own_days_left() {
    let Some(mut fleet) = with_tls_tools() else { return };
    let leaf = |names: &str| {
        format!(
            "-CA middle.pem -CAkey middle.key -days 90 -addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
        )
    };
    certificate(&fleet, "root", "root", "-days 900");
    certificate(&fleet, "unused", "unused", "-days 1");
    certificate(&fleet, "middle", "middle", "-CA root.pem -CAkey root.key -days 3");
    certificate(&fleet, "shop", "shop", &leaf("DNS:www.shop.test"));
    certificate(&fleet, "local", "local", &leaf("IP:127.0.0.1"));
    fleet.shell("mkdir -p a/data; cat shop.pem unused.pem middle.pem > a/data/shop.pem; cat middle.pem >> local.pem");
    let (_shop, shop) = https(&fleet, "a/data/shop.pem", "shop.key");
    let (_local, local) = https(&fleet, "local.pem", "local.key");
    let endpoint = |name: &str, address, keys: &str| {
        format!("{name} = {{ url = 'https://{address}', ca = '../root.pem', {keys} }}\n")
    };
    let endpoints = [
        endpoint("header", shop, "headers = { Host = 'www.shop.test' }"),
        endpoint("key", shop, "headers = { Host = 'other.test' }, server_name = 'www.shop.test'"),
        endpoint("address", local, "headers = { Host = 'www.shop.test' }"),
        endpoint("wrong", shop, "headers = { Host = 'www.shop.test' }, server_name = 'other.test'"),
    ];
    fleet.add(
        "a",
        "fleet=test",
        &format!("[adapters.tcp.endpoints]\nshop = '{shop}'\n[adapters.http.endpoints]\n{}", endpoints.concat()),
    );
    fleet.start_all();
    let hosts = ["header", "key", "address"].map(|name| fleet.answer(&format!("http.get:{name}"), "")["body"].take());
    assert_eq!(hosts, ["www.shop.test", "other.test", "www.shop.test"]);
    has(&fleet.call("http.get:wrong", "")["error"], "not valid for name");

    for call in ["tcp.certificate:shop", "files.certificate:data/shop.pem"] {
        let answer = fleet.answer(call, "");
        assert_eq!(["days_left", "chain_days_left"].map(|key| answer[key].as_f64().unwrap().round()), [90.0, 3.0]);
    }
}

#[test]
fn a_probe_can_ping_and_can_reach_http_on_a_unix_socket() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let redis = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for (mut stream, answer) in listener.incoming().flatten().zip(["+PONG\r\n", "-LOADING\r\n"]) {
            let mut request = [0; 6];
            stream.read_exact(&mut request).unwrap();
            assert_eq!(&request, b"PING\r\n");
            stream.write_all(answer.as_bytes()).unwrap();
        }
    });
    let mut fleet = TestFleet::empty();
    let socket = fleet.path("web.sock");
    let server = format!("listen unix:{}; location /healthz {{ return 200 well; }}", socket.display());
    let Some(_nginx) = Nginx::start(&fleet, "a", &server) else { return };
    let adapters = format!(
        "[adapters.tcp.endpoints]\nredis = {{ address = '{redis}', send = \"PING\\r\\n\", until = '+PONG' }}\n\
         [adapters.http.endpoints]\nshort = {socket:?}\nlong = {{ socket = '../web.sock', url = 'http://web/healthz' }}"
    );
    fleet.add("a", "fleet=test", &adapters);
    fleet.start_all();
    fleet.apply("name = 'g'\non = 'a'\nprobe = [{ id = 'p', call = 'tcp.check:redis', active = false }]");
    assert_eq!([(); 2].map(|()| fleet.sample("g/p")["events"][0]["data"]["ok"].take()), [true, false]);
    has(&fleet.call("tcp.check:redis", "send = 'FLUSHALL'")["error"], "use `tcp.request`");
    assert_eq!(fleet.answer("http.get:short", "path = '/healthz'")["body"], "well");
    assert_eq!(fleet.answer("http.get:long", "")["body"], "well");
}

#[test]
fn a_large_scrape_is_read_and_chosen_by_label_and_nan_fires_nothing() {
    let mut fleet = TestFleet::empty();
    let listener = fleet.runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let endpoint = format!("[adapters.http.endpoints]\nexporter = 'http://{}'", listener.local_addr().unwrap());
    let id = "/kubepods/burstable/".repeat(30);
    let series = |n| format!("memory{{id=\"{id}\",name=\"c{n}\"}} {n}\n");
    let page = (0..10_000).map(series).collect::<String>() + "errors{on=\"a\"} NaN\nerrors{on=\"\\foo\"} 1\n";
    fleet.runtime.spawn(axum::serve(listener, Router::new().route("/", routing::get(page))).into_future());
    fleet.add("a", "fleet=test", &endpoint);
    fleet.start_all();
    fleet.apply(
        r#"name = "g"
on = "a"
probe = [
    { id = "all", call = "http.scrape:exporter", with = { metrics = "memory", timeout = "1m" }, every = "1h" },
    { id = "errors", call = "http.scrape:exporter", with = { metrics = "errors", timeout = "1m" }, every = "1h" },
]
rule = [
    { id = "last", from = "all", when = "event.data.memory == 9999.0", emit = "last" },
    { id = "errors", from = "errors", when = "event.data.errors != 0.0", emit = { type = "errors", data = "${ event.data.labels.on }" } },
]"#,
    );
    wait_for("both rules", || !fleet.events("last").is_empty() && !fleet.events("errors").is_empty());
    assert_eq!(fleet.node("a", "rule g/last").unwrap()["taken"], 10_000);
    assert_eq!(Vec::from_iter(fleet.events("errors").iter().map(|it| it["data"].clone())), ["\\foo"]);
    fleet.wvm(&["gauges"]).says("values left out as NaN: 1");

    let scrape =
        |keys: &str| fleet.call("http.scrape:exporter", &format!("metrics = 'memory', timeout = '1m', {keys}"));
    let values = |keys| {
        Value::from_iter(scrape(keys)["output"]["series"].as_array().unwrap().iter().map(|it| it["memory"].clone()))
    };
    assert_eq!(values("labels = { name = ['c1', 'c2'] }"), json!([1.0, 2.0]));
    assert_eq!(values("label_patterns = { name = 'c999[89]' }"), json!([9998.0, 9999.0]));
    has(&scrape("labels = { name = 'gone' }")["error"], "no series of `memory` has those labels");
}
