//! The demo's web server and its balancer: small, but real processes that can really be killed.

use std::{
    net::SocketAddr,
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use anyhow::{Result, ensure};
use axum::{Router, extract::State, routing::get};
use http::StatusCode;
use rustix::process::Signal;

use crate::pidfile;

#[derive(Clone, clap::Args)]
pub struct Service {
    /// Stops the one that is running, starts another in the background, and returns
    #[arg(long)]
    restart: bool,
    #[arg(long)]
    name: String,
    #[arg(long)]
    listen: SocketAddr,
    /// The demo's folder
    #[arg(long)]
    dir: PathBuf,
    /// NAME=ADDRESS: makes it a balancer
    #[arg(long)]
    backend: Vec<String>,
}

pub fn pid_file(dir: &Path, name: &str) -> PathBuf {
    dir.join(name).join("service.pid")
}

pub fn lifeline(dir: &Path) -> PathBuf {
    dir.join("demo.pid")
}

/// The status and the text of a page.
pub async fn fetch(address: impl std::fmt::Display) -> Result<(StatusCode, String)> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(5)).build()?;
    let response = client.get(format!("http://{address}/")).send().await?;
    Ok((response.status(), response.text().await?))
}

impl Service {
    pub async fn main(self) -> Result<()> {
        let pid_file = pid_file(&self.dir, &self.name);
        if self.restart {
            pidfile::stop(&[pid_file], Signal::TERM, Duration::from_secs(2)).await?;
            let mut command = Command::new(std::env::current_exe()?);
            command.args(std::env::args_os().skip(1).filter(|arg| arg != "--restart")).process_group(0);
            let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
            while tokio::net::TcpStream::connect(self.listen).await.is_err() {
                ensure!(child.try_wait()?.is_none(), "the service cannot listen on {}", self.listen);
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            return Ok(());
        }
        let (_held, lifeline) = (pidfile::hold(&pid_file)?, lifeline(&self.dir));
        let listener = tokio::net::TcpListener::bind(self.listen).await?;
        tokio::select! {
            served = axum::serve(listener, Router::new().route("/", get(answer)).with_state(self)) => Ok(served?),
            () = pidfile::outlive(Some(&lifeline)) => Ok(()),
        }
    }
}

async fn answer(State(service): State<Service>) -> (StatusCode, String) {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    if service.backend.is_empty() {
        return (StatusCode::OK, format!("hello from {}, process {}", service.name, std::process::id()));
    }
    let drained = service.dir.join(&service.name).join("data/drained");
    let pool: Vec<_> = service
        .backend
        .iter()
        .filter_map(|it| it.split_once('='))
        .filter(|(name, _)| !drained.join(name).exists())
        .collect();
    match pool.get(TURN.fetch_add(1, Ordering::Relaxed) % pool.len().max(1)) {
        Some((name, address)) => {
            fetch(address).await.unwrap_or_else(|_| (StatusCode::BAD_GATEWAY, format!("{name} does not answer")))
        }
        None => (StatusCode::SERVICE_UNAVAILABLE, "every backend is drained".into()),
    }
}
