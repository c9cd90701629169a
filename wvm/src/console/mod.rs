//! The console: a page on loopback that acts with the operator's identity.

mod actions;
mod guard;
mod shelf;

use std::{path::PathBuf, process::Stdio, sync::Arc};

use anyhow::Result;
use axum::{
    Json, Router,
    extract::Path,
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{StatusCode, header::CONTENT_TYPE};
use serde_json::json;
use tokio::net::TcpListener;

use self::guard::Guard;
use crate::{
    cli::paint,
    operator::{Operator, Trouble},
};

macro_rules! assets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../console/", $name)))),*] };
}

const ASSETS: &[(&str, &str)] = assets!(
    "index.html",
    "style.css",
    "icon.svg",
    "app.js",
    "api.js",
    "dom.js",
    "parts.js",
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
    /// Where worklets are looked for. The page can launch no other.
    worklets: Vec<PathBuf>,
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
        _ => "text/html; charset=utf-8",
    };
    match ASSETS.iter().find(|(known, _)| *known == name) {
        Some((_, text)) => ([(CONTENT_TYPE, kind)], *text).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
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
            actions::router(Console { operator, worklets })
                .layer(from_fn_with_state(guard.clone(), guard::check_session)),
        )
        .route("/session", post(guard::sign_in).with_state(guard.clone()))
        .route("/", get(async || asset("index.html")))
        .route("/{name}", get(async |Path(name): Path<String>| asset(&name)))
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
