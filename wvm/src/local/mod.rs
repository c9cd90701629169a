//! A fleet of real daemons on loopback, in one folder: `wvm dev`, the demo and the tests.

pub(crate) mod demo;
pub(crate) mod demo_service;

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail, ensure};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use wvm_fleet::{Authority, Credentials, Enrolment, clock, files::write_private, new_key};
use wvm_protocol::{ADMIN_ROLE, routes};
use wvm_types::Name;

use crate::{
    config::HostFile,
    daemon::{LOCK_FILE, STOP_GRACE},
    enrol::Site,
    operator::Operator,
    pidfile,
};

pub const MOST_HOSTS: u16 = 200;
const FLEET_FILE: &str = "fleet.json";
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default, Serialize, Deserialize)]
pub struct Fleet {
    pub hosts: Vec<Host>,
    #[serde(skip)]
    pub dir: PathBuf,
    #[serde(skip)]
    children: Vec<(Name, Child)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub name: Name,
    pub pid: u32,
    pub config: PathBuf,
    pub address: String,
    pub ingest: String,
    pub ingest_token: String,
}

/// A free port below the range that the kernel hands out, so that it is still free after a restart.
pub fn free_port() -> Result<SocketAddr> {
    static TAKEN: parking_lot::Mutex<Vec<u16>> = parking_lot::Mutex::new(Vec::new());
    let mut taken = TAKEN.lock();
    let mut candidates = (0..1000).map(|_| SocketAddr::from((Ipv4Addr::LOCALHOST, rand::random_range(10_000..32_000))));
    let address = candidates
        .find(|it| !taken.contains(&it.port()) && TcpListener::bind(it).is_ok())
        .context("no port is free on 127.0.0.1")?;
    taken.push(address.port());
    Ok(address)
}

impl Fleet {
    /// The fleet in `dir`, which has no hosts if there is none yet.
    pub fn open(dir: &Path) -> Result<Self> {
        let (dir, file) = (std::path::absolute(dir)?, dir.join(FLEET_FILE));
        if !file.exists() {
            return Ok(Self { dir, ..Self::default() });
        }
        let read: Self = serde_json::from_slice(&std::fs::read(&file)?)
            .with_context(|| format!("cannot read {}", file.display()))?;
        Ok(Self { dir, ..read })
    }

    pub fn home(&self) -> PathBuf {
        self.dir.join("operator")
    }

    pub fn log(&self, host: &Name) -> PathBuf {
        self.dir.join(host.as_str()).join("wvm.log")
    }

    fn lock_file(&self, host: &Host) -> PathBuf {
        self.dir.join(host.name.as_str()).join("state").join(LOCK_FILE)
    }

    /// The fleet's CA, made now with its operator if there is none.
    pub fn authority(&self) -> Result<Authority> {
        let key = self.dir.join("authority.key");
        if key.exists() {
            return Authority::load(&key, Credentials::load_trust(&self.home())?.into());
        }
        ensure!(!Credentials::exist_in(&self.home()), "{} holds an operator of another fleet", self.home().display());
        let authority = Authority::new(clock::now())?;
        let [name, admin] = ["dev", ADMIN_ROLE].map(|name| name.parse::<Name>().expect("these are names"));
        authority
            .enrol(&Enrolment::operator(name.clone(), [admin, name]), new_key(), clock::now())?
            .save(&self.home())?;
        authority.save(&key)?;
        Ok(authority)
    }

    /// Adds a host that grants the operator all it has. `adapters` is more of its file.
    pub fn add(&mut self, host: &Enrolment, adapters: &str) -> Result<()> {
        let (dir, authority) = (self.dir.join(host.name.as_str()), self.authority()?);
        let (address, ingest, token) = (free_port()?, free_port()?, format!("{:032x}", rand::random::<u128>()));
        let site = Site {
            config: dir.join("wvm.toml"),
            state_dir: None,
            listen: Some(address),
            advertise: None,
            dial_out: false,
        };
        ensure!(!site.config.exists(), "{} exists already, and is not of this fleet", site.config.display());
        std::fs::create_dir_all(dir.join("data"))?;
        let rest = format!(
            "\n[ingest]\nlisten = \"{ingest}\"\ntoken = \"{token}\"\n\n[[grant]]\nto = \"role:dev\"\nallow = [\"*\"]\n\n\
             [adapters.files.roots]\ndata = \"data\"\n{adapters}"
        );
        let peers: Vec<String> = self.hosts.iter().take(3).map(|host| host.address.clone()).collect();
        // With the CA's key a host certifies its own labels, so that they can be edited here.
        site.settle(
            &authority.enrol(host, new_key(), clock::now())?,
            (&address.to_string(), &peers),
            Some(&authority),
            &rest,
        )?;
        let (name, address, ingest) = (host.name.clone(), address.to_string(), format!("http://{ingest}"));
        self.hosts.push(Host { name, pid: 0, config: site.config, address, ingest, ingest_token: token });
        Operator::save(
            &self.home(),
            &Credentials::load(&self.home())?,
            self.hosts.iter().map(|host| host.address.clone()).collect(),
        )?;
        self.save()
    }

    /// Has a host that is not running dial out from its next start.
    pub fn make_dial_out(&self, index: usize) -> Result<()> {
        let Host { config, address, .. } = &self.hosts[index];
        let text = std::fs::read_to_string(config)?.replace(&format!("listen = \"{address}\""), "dial_out = true");
        write_private(config, &Vec::from_iter(text.lines().filter(|line| !line.starts_with("authority ="))).join("\n"))
    }

    fn save(&self) -> Result<()> {
        write_private(&self.dir.join(FLEET_FILE), &(serde_json::to_string_pretty(self)? + "\n"))
    }

    /// Starts one host with a `wvm` command, unless it is running. With a `lifeline` it ends when that is let go.
    pub fn spawn(&mut self, index: usize, mut command: Command, lifeline: Option<&Path>) -> Result<()> {
        let host = &self.hosts[index];
        let pid = match pidfile::holder(&self.lock_file(host)) {
            Some(running) => running.as_raw_pid().unsigned_abs(),
            None => {
                HostFile::load(&host.config)?;
                let log = File::options().create(true).append(true).open(self.log(&host.name))?;
                command
                    .args(["serve", "--config"])
                    .arg(&host.config)
                    .args(lifeline.iter().flat_map(|it| ["--lifeline".as_ref(), *it]));
                let child =
                    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0).spawn()?;
                let pid = child.id();
                self.children.retain_mut(|(_, child)| matches!(child.try_wait(), Ok(None)));
                self.children.push((host.name.clone(), child));
                pid
            }
        };
        self.hosts[index].pid = pid;
        self.save()
    }

    /// Starts the hosts that are not running, and returns once all see each other.
    pub async fn start(&mut self, wvm: &Path, lifeline: Option<&Path>) -> Result<()> {
        (0..self.hosts.len()).try_for_each(|index| self.spawn(index, Command::new(wvm), lifeline))?;
        self.await_all().await
    }

    /// Returns once all hosts see each other.
    pub async fn await_all(&mut self) -> Result<()> {
        let (start, operator) = (Instant::now(), Operator::open(&self.home())?);
        for host in self.hosts.clone() {
            operator.only_via(&host.address).await?;
            loop {
                let seen = operator.call(routes::HOSTS).await.map(|it| it.hosts).unwrap_or_default();
                if self.hosts.iter().all(|host| seen.iter().any(|it| it.alive && it.name == host.name)) {
                    break;
                }
                let exited =
                    self.children.iter_mut().find_map(|(name, child)| child.try_wait().ok()?.map(|_| name.clone()));
                if let Some(name) = exited {
                    let log = std::fs::read_to_string(self.log(&name))?;
                    bail!("{name} has stopped: {}", log.lines().last().unwrap_or_default());
                }
                ensure!(
                    start.elapsed() < START_TIMEOUT,
                    "{} does not see every host: read {}",
                    host.name,
                    self.log(&host.name).display()
                );
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
        }
        Ok(())
    }

    /// Stops whichever daemons run from this folder, whoever started them, and says how many.
    pub async fn stop(&mut self) -> Result<usize> {
        let locks: Vec<PathBuf> = self.hosts.iter().map(|host| self.lock_file(host)).collect();
        let count = pidfile::stop(&locks, Signal::TERM, STOP_GRACE + Duration::from_secs(5)).await?;
        // One that had not yet taken its lock is still there.
        self.abandon().map(|()| count)
    }

    /// Kills the daemons that were started through this value, and no others.
    pub fn abandon(&mut self) -> Result<()> {
        Ok(self.children.drain(..).try_for_each(|(_, mut child)| child.kill().and_then(|()| child.wait().map(drop)))?)
    }
}
