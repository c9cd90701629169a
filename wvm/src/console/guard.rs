//! Keeps other sites, other names for this address and other users of the machine out of the console.
//!
//! A session is a header and no cookie: a browser would send a cookie to every port of the machine, and for any site.

use std::{collections::VecDeque, sync::Arc};

use axum::{
    Json,
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse as _, Response},
};
use http::{HeaderValue, StatusCode, header};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::watch;
use wvm_protocol::new_id;
use wvm_types::Digest;

const SESSIONS: usize = 32;
const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        // The digest is that of the import map in `index.html`.
        "default-src 'none'; script-src 'self' 'sha256-TAbL/PMcbst52m8vRAQcMRctBHB80QBeDX6pe5L8t0A='; \
         style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub struct Guard {
    port: u16,
    /// With the token that has not been used.
    link: watch::Sender<String>,
    /// By their digests, so the time that a comparison takes says nothing of them.
    sessions: Mutex<VecDeque<Digest>>,
}

fn link(port: u16, token: &str) -> String {
    // A fragment is sent to no server, and is in no log.
    format!("http://127.0.0.1:{port}/#token={token}")
}

impl Guard {
    pub fn new(port: u16) -> Self {
        Self { port, link: watch::Sender::new(link(port, &new_id())), sessions: Mutex::default() }
    }

    pub fn links(&self) -> watch::Receiver<String> {
        self.link.subscribe()
    }
}

fn refuse(status: StatusCode, why: &str) -> Response {
    (status, Json(json!({"error": why}))).into_response()
}

fn header_of<'a>(request: &'a Request, name: &header::HeaderName) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

pub async fn check_origin(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let host = header_of(&request, &header::HOST).unwrap_or_default();
    let is_ours = ["127.0.0.1", "localhost"].iter().any(|name| host == format!("{name}:{}", guard.port));
    if !is_ours || header_of(&request, &header::ORIGIN).is_some_and(|origin| origin != format!("http://{host}")) {
        return refuse(StatusCode::FORBIDDEN, "the console only answers its own page, at 127.0.0.1 and its own port");
    }
    let mut response = next.run(request).await;
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (header::HeaderName::from_static(name), HeaderValue::from_static(value))));
    response
}

pub async fn check_session(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let session =
        header_of(&request, &header::AUTHORIZATION).and_then(|it| it.strip_prefix("Bearer ")).unwrap_or_default();
    if !guard.sessions.lock().contains(&Digest::of(session.as_bytes())) {
        return refuse(StatusCode::UNAUTHORIZED, "open the link that `wvm console` has printed");
    }
    next.run(request).await
}

#[derive(Deserialize)]
pub struct SignIn {
    token: String,
}

pub async fn sign_in(State(guard): State<Arc<Guard>>, Json(SignIn { token }): Json<SignIn>) -> Response {
    let is_right = guard.link.send_if_modified(|unused| {
        let is_right = Digest::of(unused.as_bytes()) == Digest::of(link(guard.port, &token).as_bytes());
        if is_right {
            *unused = link(guard.port, &new_id());
        }
        is_right
    });
    if !is_right {
        return refuse(StatusCode::UNAUTHORIZED, "that link has been used: `wvm console` has printed another");
    }
    let (session, mut sessions) = (new_id(), guard.sessions.lock());
    sessions.push_front(Digest::of(session.as_bytes()));
    sessions.truncate(SESSIONS);
    Json(json!({"session": session})).into_response()
}
