//! The console: a page on loopback that acts with the operator's identity.

mod actions;
mod forms;
mod gauges;
mod guard;
mod incidents;
mod overview;
mod roll_call;
mod route;
mod runs;
mod shelf;

use std::{fmt::Display, path::PathBuf, process::Stdio, str::FromStr, sync::Arc};

use anyhow::{Result, anyhow};
use axum::{
    Json, Router,
    extract::{Path, Query, State},
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use bytes::Bytes;
use http::{Method, StatusCode, Uri, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use wvm_protocol::{Listed, NameQuery, routes};
use wvm_types::{Power, Span};

use self::{guard::Guard, roll_call::RollCalls};
use crate::{
    cli::paint,
    operator::{Operator, Trouble, parse_name_query},
};

macro_rules! assets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../console/", $name)))),*] };
}

const ASSETS: &[(&str, &str)] = assets!(
    "vendor/preact.js",
    "vendor/hooks.js",
    "vendor/LICENSE",
    "index.html",
    "style.css",
    "icon.svg",
    "app.js",
    "api.js",
    "dom.js",
    "parts.js",
    "forms.js",
    "incidents.js",
    "run-actions.js",
    "overview.js",
    "map.js",
    "runs.js",
    "run.js",
    "route.js",
    "gauges.js",
    "plot.js",
    "events.js",
    "names.js",
    "launch.js"
);

struct Console {
    operator: Operator,
    roll_calls: RollCalls,
    /// Where worklets are looked for. The page can launch no other.
    worklets: Vec<PathBuf>,
}

type Shared = State<Arc<Console>>;
type Reply<T> = Result<Json<T>, Problem>;

/// How the page colours something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Tone {
    Plain,
    Good,
    Busy,
    Warn,
    Bad,
}

#[derive(Serialize)]
struct Badge {
    text: String,
    tone: Tone,
}

impl Badge {
    fn new(text: impl ToString, tone: Tone) -> Self {
        Self { text: text.to_string(), tone }
    }
}

/// What a person has typed into a field, unless they have left it empty. A mistake is named by the field's label.
fn typed<T: FromStr<Err: Display>>(label: &str, text: Option<&str>) -> Result<Option<T>> {
    let text = text.map(str::trim).filter(|text| !text.is_empty());
    text.map(|text| text.parse().map_err(|why| anyhow!("{label}: {why}"))).transpose()
}

struct Problem(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Problem {
    fn from(why: E) -> Self {
        Self(why.into())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = match self.0.downcast_ref::<Trouble>() {
            Some(Trouble::Refused(status, _)) => *status,
            Some(Trouble::Unreachable(_)) => StatusCode::SERVICE_UNAVAILABLE,
            Some(Trouble::Unknown(_)) => StatusCode::GATEWAY_TIMEOUT,
            None => StatusCode::BAD_REQUEST,
        };
        (status, Json(json!({"error": format!("{:#}", self.0)}))).into_response()
    }
}

fn asset(name: &str) -> Response {
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript",
        Some("css") => "text/css",
        Some("svg") => "image/svg+xml",
        Some("html") => "text/html; charset=utf-8",
        _ => "text/plain; charset=utf-8",
    };
    match ASSETS.iter().find(|(known, _)| *known == name) {
        Some((_, text)) => ([(CONTENT_TYPE, kind)], *text).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}

/// What the page asks for. It works nothing out for itself: these routes say how things stand, and sign its orders.
fn api(console: Console) -> Router {
    Router::new()
        .route("/v1/{*route}", get(relay))
        .route("/v1/subscriptions", post(relay))
        .route("/me", get(me))
        .route("/overview", get(overview::show))
        .route("/incidents", get(incidents::list))
        .route("/incidents/{id}", get(incidents::show))
        .route("/incidents/{id}/acknowledgement", post(actions::acknowledge))
        .route("/gauges", get(gauges::list))
        .route("/gauges/{name}", get(gauges::show))
        .route("/silences", post(actions::silence))
        .route("/names", get(names))
        .route("/worklets", get(shelf::list))
        .route("/runs", get(runs::list).post(actions::launch))
        .route("/runs/{id}", get(runs::show))
        .route("/runs/{id}/decision", post(actions::decide))
        .route("/runs/{id}/cancellation", post(actions::cancel))
        .route("/runs/{id}/resolution", post(actions::resolve))
        .route("/runs/{id}/rerun", post(actions::rerun))
        .route("/runs/{id}/edit", post(actions::reroute))
        .with_state(Arc::new(console))
}

async fn relay(console: Shared, method: Method, uri: Uri, body: Bytes) -> Result<impl IntoResponse, Problem> {
    let path = uri.path_and_query().map_or("/", |it| it.as_str());
    Ok(([(CONTENT_TYPE, "application/json")], console.operator.exchange(method, path, body).await?))
}

async fn me(console: Shared) -> Json<Value> {
    let me = &console.operator.signer().identity;
    let powers = [Power::Run, Power::Approve, Power::Administer].into_iter().filter(|power| me.may(*power).is_ok());
    Json(json!({"name": me.name, "roles": me.roles, "powers": Vec::from_iter(powers)}))
}

#[derive(Deserialize)]
struct NameSearch {
    query: String,
}

async fn names(console: Shared, Query(search): Query<NameSearch>) -> Reply<Listed> {
    let query = parse_name_query(search.query.trim()).map_err(anyhow::Error::msg)?;
    Ok(Json(console.operator.call(routes::NAMES.query(&NameQuery { query, after: None, wait: Span::ZERO })).await?))
}

pub fn announce(link: &str) {
    anstream::println!(
        "The console is at {}\n{}",
        paint::bold(link),
        paint::dim("That link signs one browser in. Ctrl-C stops.")
    );
}

/// `tell` is given the first link, and another each time that one is used.
pub async fn serve(
    (operator, worklets): (Operator, Vec<PathBuf>),
    listener: TcpListener,
    opens: bool,
    tell: impl Fn(&str),
) -> Result<()> {
    let guard = Arc::new(Guard::new(listener.local_addr()?.port()));
    let mut links = guard.links();
    let router = Router::new()
        .nest(
            "/api",
            api(Console { operator, worklets, roll_calls: RollCalls::default() })
                .layer(from_fn_with_state(guard.clone(), guard::check_session)),
        )
        .route("/session", post(guard::sign_in).with_state(guard.clone()))
        .route("/", get(async || asset("index.html")))
        .route("/{*name}", get(async |Path(name): Path<String>| asset(&name)))
        .layer(from_fn_with_state(guard, guard::check_origin));
    let link = links.borrow_and_update().clone();
    tell(&link);
    // Through a file that only this user can read, since a command's arguments are for all to see.
    let page = opens.then(|| open_browser(&link)).transpose()?;
    let tell_more = async {
        while links.changed().await.is_ok() {
            tell(&links.borrow_and_update());
        }
    };
    tokio::join!(crate::daemon::serve_plain(listener, router), tell_more);
    drop(page);
    Ok(())
}

fn open_browser(link: &str) -> Result<Option<tempfile::NamedTempFile>> {
    if ["DISPLAY", "WAYLAND_DISPLAY", "BROWSER"].iter().all(|name| std::env::var_os(name).is_none()) {
        return Ok(None);
    }
    let page = tempfile::Builder::new().prefix("wvm-console-").suffix(".html").tempfile()?;
    std::fs::write(&page, format!("<meta http-equiv=\"refresh\" content=\"0; url={link}\">"))?;
    let mut browser = tokio::process::Command::new(std::env::var_os("BROWSER").unwrap_or("xdg-open".into()));
    // If there is none, the link has been printed.
    drop(browser.arg(page.path()).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn());
    Ok(Some(page))
}
