//! The outside programs that several tests run.

use std::{
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::Command,
    sync::Arc,
};

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;
use wvm::local::free_port;

use crate::harness::*;

/// One process, so that killing it kills the server. Its files are in the folder `nginx` of its host.
pub struct Nginx {
    pub address: SocketAddr,
    /// The table of a host's file that makes it the service `nginx`.
    pub unit: String,
    prefix: PathBuf,
    /// Its pid file must outlast the fleet.
    _dir: Arc<TempDir>,
}

impl Nginx {
    pub fn start(fleet: &TestFleet, host: &str, server: &str) -> Option<Self> {
        let (nginx, address, prefix) =
            (program(&["nginx"])?, free_port().unwrap(), fleet.path(&format!("{host}/nginx")));
        let temporary =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path tmp;")).concat();
        let http = format!("http {{ access_log access.log; {temporary} server {{ listen {address}; {server} }} }}");
        let config = format!("master_process off; pid nginx.pid; error_log error.log notice;\nevents {{}}\n{http}\n");
        fleet.write(&format!("{host}/nginx/nginx.conf"), &config);
        let start = [nginx.to_str().unwrap(), "-p", prefix.to_str().unwrap(), "-c", "nginx.conf", "-e", "error.log"];
        let stop = [&start[..], &["-s", "stop"]].concat();
        let unit = format!("[adapters.service.units.nginx]\nstart = {}\nstop = {}\n", json!(start), json!(stop));
        assert!(Command::new(start[0]).args(&start[1..]).status().unwrap().success());
        Some(Self { address, unit, prefix, _dir: fleet.dir.clone() })
    }

    pub fn pid(&self) -> Option<u32> {
        std::fs::read_to_string(self.prefix.join("nginx.pid"))
            .ok()?
            .trim()
            .parse()
            .ok()
            .filter(|pid: &u32| is_running(pid))
    }

    /// Gives the id that it had.
    pub fn kill(&self) -> u32 {
        let pid = until("nginx to run", || self.pid());
        signal(pid, Signal::KILL);
        pid
    }

    pub fn status(&self, path: &str) -> Option<u16> {
        http(self.address, &format!("GET {path}"), "", "").map(|(status, _)| status)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        self.pid().into_iter().for_each(|pid| signal(pid, Signal::KILL));
    }
}

/// An Alertmanager that sends every alert to a host at once, and the address of its API.
pub fn alertmanager(
    fleet: &TestFleet,
    host: &str,
    group_interval: &str,
    repeat_interval: &str,
) -> Option<(Guard, SocketAddr)> {
    let mut command = Command::new(program(&["prometheus-alertmanager", "alertmanager"])?);
    let (host, api) = (fleet.host(host), free_port().unwrap());
    let hook = json!({"url": format!("{}/v1/alerts", host.ingest), "http_config": {"authorization": {"credentials": host.ingest_token}}});
    let config = json!({
        "route": {"receiver": "wvm", "group_wait": "0s", "group_interval": group_interval, "repeat_interval": repeat_interval},
        "receivers": [{"name": "wvm", "webhook_configs": [hook]}],
    });
    command.arg("--config.file").arg(fleet.write("alertmanager.yml", &config.to_string()));
    command.arg("--storage.path").arg(fleet.path("alertmanager"));
    Some((serve(command.args([&format!("--web.listen-address={api}"), "--cluster.listen-address="]), api), api))
}

/// Starts a program, and waits until it listens.
pub fn serve(command: &mut Command, address: SocketAddr) -> Guard {
    let guard = Guard::spawn(command);
    wait_for("the server to listen", || TcpStream::connect(address).is_ok());
    guard
}
