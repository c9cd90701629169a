//! An operator's home, and requests to whichever of its hosts answers.

mod applied;
mod denials;
mod finding;
mod launching;
mod orders;
mod silences;

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use wvm_author::{Uploads, files};
use wvm_fleet::{Credentials, Link, LinkError, Links, RENEW_WITHIN, Reply, clock, files::write_private};
use wvm_protocol::{self as protocol, Hosts, Problem, Request, complaint, routes};
use wvm_types::{Kind, Name, Problems, Signer, Span, text::join, to_json};

pub use self::{
    applied::AppliedDocument,
    denials::{Denials, Route, without_advice},
    finding::parse_name_query,
    launching::{Launched, RerunChoices},
    orders::{Answer, Cancelling, Decided, OrderResult, Resolving},
    silences::{Silence, is_by_host},
};
use crate::config::check_address;

const HOSTS_FILE: &str = "operator.toml";
/// The members last seen, tried after those of [`HOSTS_FILE`].
const SEEN_FILE: &str = "seen.json";
const SEEN_KEPT: usize = 8;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// For a request that carries a module or a checkpoint, or that replays dead letters.
const LONG_REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const RENEWAL: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    /// Nothing was done.
    #[error("no host could take the request: {0}")]
    Unreachable(String),
    /// It may have been done.
    #[error("{0}")]
    Unknown(String),
    #[error("{1}")]
    Refused(StatusCode, String),
}

impl Trouble {
    /// Whether the host has no such thing, or is of a release that has no such route.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused(StatusCode::NOT_FOUND, _))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct HostsFile {
    version: Option<u32>,
    hosts: Vec<String>,
}

pub struct Operator {
    home: PathBuf,
    pub credentials: Credentials,
    links: Links,
    /// In the order in which they are tried.
    contacts: Mutex<Vec<String>>,
    /// Whether the user has named the one host to talk to.
    is_pinned: AtomicBool,
    /// Whether its requests may take the places that a host keeps for urgent work.
    pub is_urgent: bool,
}

impl Operator {
    pub fn save(home: &Path, credentials: &Credentials, hosts: Vec<String>) -> Result<()> {
        credentials.save(home)?;
        let file = toml::to_string(&HostsFile { version: Some(1), hosts })?;
        write_private(&home.join(HOSTS_FILE), &format!("# The hosts that wvm talks to, tried in this order.\n{file}"))
    }

    pub fn open(home: &Path) -> Result<Self> {
        ensure!(
            Credentials::exist_in(home),
            "there is no operator in {}: set WVM_HOME, or make one with `wvm init`, `wvm join` or `wvm dev`",
            home.display()
        );
        let credentials = Credentials::load(home)?;
        let identity = &credentials.signer.identity;
        ensure!(identity.is(Kind::Operator), "{} holds the identity of {identity}, not of an operator", home.display());
        identity.valid_at(clock::now()).context("have an administrator run `wvm invite --operator` again")?;
        let mut contacts = files::source(&home.join(HOSTS_FILE))?.load(|file: HostsFile| {
            let mut problems = Problems::default();
            problems.check_version(file.version);
            let hosts = file
                .hosts
                .iter()
                .enumerate()
                .filter_map(|(index, it)| problems.take(format!("hosts/{index}"), check_address(it)));
            let hosts: Vec<String> = hosts.collect();
            problems.finish(hosts)
        })?;
        let mut seen: Vec<String> = std::fs::read(home.join(SEEN_FILE))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default();
        seen.retain(|address| !contacts.contains(address));
        contacts.extend(seen);
        Ok(Self {
            home: home.to_owned(),
            links: Links::new(&credentials)?,
            credentials,
            contacts: Mutex::new(contacts),
            is_pinned: AtomicBool::new(false),
            is_urgent: false,
        })
    }

    /// The same, with a new certificate if the old one is near its end and a host will renew it.
    pub async fn open_renewed(home: &Path) -> Result<Self> {
        let operator = Self::open(home)?;
        let is_due = clock::now() + RENEW_WITHIN > operator.signer().identity.not_after;
        // A failure shows in `wvm doctor` while there are still months to go.
        match is_due && tokio::time::timeout(RENEWAL, operator.renew()).await.is_ok_and(|it| it.is_ok()) {
            true => Self::open(home),
            false => Ok(operator),
        }
    }

    async fn renew(&self) -> Result<()> {
        let enroller =
            self.hosts().await?.hosts.into_iter().find(|it| it.alive && it.enrols).context("no host enrols")?;
        let renewed = self.call_at(&enroller.address, routes::RENEW).await?;
        self.credentials.renewed(&renewed.certificate)?.save(&self.home)
    }

    /// A request to one address, whatever the operator's hosts are.
    pub async fn call_at<A: protocol::Answer>(&self, address: &str, request: Request<A>) -> Result<A, Trouble> {
        let link = self.links.to_address(address).await.map_err(|error| Trouble::Unreachable(error.to_string()))?;
        call_over(&link, request).await
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn signer(&self) -> &Signer {
        &self.credentials.signer
    }

    /// Talks only to this host, given by its name or as `host:port`.
    pub async fn only_via(&self, host: &str) -> Result<()> {
        let address = if host.contains(':') {
            check_address(host).map_err(anyhow::Error::msg)?
        } else {
            let hosts = self.hosts().await?.hosts;
            let hint = || wvm_types::text::hint(host, hosts.iter().map(|it| &it.name));
            let found = hosts.iter().find(|it| it.name.as_str() == host);
            found.with_context(|| format!("the fleet has no host called {host}: {}", hint()))?.address.clone()
        };
        *self.contacts.lock() = vec![address];
        self.is_pinned.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Talks from now on to any host but this one.
    pub async fn avoid(&self, host: &Name) -> Result<()> {
        let others = self.hosts().await?.hosts.into_iter().filter(|it| it.name != *host && it.alive && !it.dial_out);
        *self.contacts.lock() = others.map(|it| it.address).collect();
        ensure!(!self.contacts.lock().is_empty(), "no host but {host} is up");
        Ok(())
    }

    /// Talks from now on only to the first host that answers, and gives its name.
    pub async fn settle_on_one(&self) -> Result<Name> {
        let name = self.first_that_answers(|link| async move { Ok(link.peer.name.clone()) }).await?;
        self.contacts.lock().truncate(1);
        Ok(name)
    }

    /// The fleet's members. A few are remembered, for when the hosts of the operator's file are down.
    pub async fn hosts(&self) -> Result<Hosts, Trouble> {
        let hosts = self.call(routes::HOSTS).await?;
        let alive: Vec<&String> =
            hosts.hosts.iter().filter(|it| it.alive && !it.dial_out).map(|it| &it.address).take(SEEN_KEPT).collect();
        let mut contacts = self.contacts.lock();
        let new: Vec<String> =
            alive.iter().filter(|address| !contacts.contains(address)).map(|it| it.to_string()).collect();
        if !new.is_empty() && !self.is_pinned.load(Ordering::Relaxed) {
            contacts.extend(new);
            // A home may be read-only.
            let _ = std::fs::write(self.home.join(SEEN_FILE), to_json(&alive));
        }
        Ok(hosts)
    }

    /// Tries each host in turn for as long as `exchange` says that it could not be reached.
    async fn first_that_answers<T, F>(&self, exchange: impl Fn(Link) -> F) -> Result<T, Trouble>
    where
        F: Future<Output = Result<T, Trouble>>,
    {
        let (contacts, mut reasons) = (self.contacts.lock().clone(), Vec::new());
        for address in contacts {
            let result = match self.links.to_address(&address).await {
                Ok(link) => exchange(link).await,
                Err(error) => Err(Trouble::Unreachable(error.to_string())),
            };
            if matches!(result, Err(Trouble::Unreachable(_) | Trouble::Unknown(_))) {
                self.contacts.lock().sort_by_key(|other| *other == address);
            }
            match result {
                Err(Trouble::Unreachable(why)) => reasons.push(why),
                result => return result,
            }
        }
        reasons.extend(reasons.is_empty().then(|| format!("{HOSTS_FILE} lists none")));
        Err(Trouble::Unreachable(join(reasons.iter().take(4), "; ")))
    }

    /// Gives up on reads that take longer than `limit`. The host that was being asked is then tried last.
    pub async fn within<T>(
        &self,
        limit: Duration,
        reads: impl Future<Output = Result<T, Trouble>>,
    ) -> Result<T, Trouble> {
        let asked = self.contacts.lock().first().cloned().unwrap_or_default();
        tokio::time::timeout(limit, reads).await.unwrap_or_else(|_| {
            self.contacts.lock().sort_by_key(|address| *address == asked);
            Err(Trouble::Unknown(format!("the host at {asked} has not answered for {}", Span::of(limit))))
        })
    }

    /// Sends a request to the first host that takes it.
    pub async fn call<A: protocol::Answer>(&self, request: Request<A>) -> Result<A, Trouble> {
        self.call_with(request, &Uploads::new()).await
    }

    /// The same, with any modules that the host turns out to lack.
    pub async fn call_with<A: protocol::Answer>(&self, request: Request<A>, uploads: &Uploads) -> Result<A, Trouble> {
        let request = &request;
        let attempt = |link: Link| async move {
            match call_uploading(&link, request, self.is_urgent, uploads).await {
                // A read changes nothing, so another host can be asked.
                Err(Trouble::Unknown(why)) if request.method == Method::GET => Err(Trouble::Unreachable(why)),
                result => result,
            }
        };
        self.first_that_answers(attempt).await
    }

    /// Sends a request that has no type, as when the console relays one, and gives the body of the answer.
    pub async fn exchange(&self, method: Method, path: &str, body: Bytes) -> Result<Bytes, Trouble> {
        let (method, body) = (&method, &body);
        self.first_that_answers(|link| async move {
            success(&link, link.request(method.clone(), path, body.clone(), LONG_REQUEST_TIMEOUT).await)
        })
        .await
    }
}

async fn send<A>(link: &Link, request: Request<A>) -> Result<Reply, LinkError> {
    let long =
        [routes::CHECKPOINT.at("").path, routes::MODULE.at("").path, routes::PLACE_RESIDENT.path, routes::REPLAY.path];
    let is_long = long.iter().any(|path| request.path.starts_with(&**path));
    let timeout = if is_long { LONG_REQUEST_TIMEOUT } else { REQUEST_TIMEOUT };
    link.request(request.method, &request.path, request.body, timeout).await
}

/// Sends a request over one link, and reads the answer.
pub async fn call_over<A: protocol::Answer>(link: &Link, request: Request<A>) -> Result<A, Trouble> {
    answer(link, send(link, request).await)
}

/// The same, but if the host lacks modules that the request names, uploads them and asks again.
async fn call_uploading<A: protocol::Answer>(
    link: &Link,
    request: &Request<A>,
    is_urgent: bool,
    uploads: &Uploads,
) -> Result<A, Trouble> {
    let request = request.clone().urgent_if(is_urgent);
    let reply = send(link, request.clone()).await;
    let Ok(Reply { status: StatusCode::FAILED_DEPENDENCY, body }) = &reply else { return answer(link, reply) };
    let missing = serde_json::from_slice::<Problem>(body).map(|problem| problem.missing).unwrap_or_default();
    for (digest, bytes) in uploads.iter().filter(|(digest, _)| missing.contains(digest)) {
        let upload = routes::UPLOAD_MODULE.at(digest).bytes(bytes.clone()).urgent_if(is_urgent);
        call_over(link, upload).await.map_err(|trouble| match trouble {
            // Whatever became of the upload, the request itself has not been done.
            Trouble::Unknown(why) => Trouble::Unreachable(why),
            other => other,
        })?;
    }
    call_over(link, request).await
}

fn success(link: &Link, reply: Result<Reply, LinkError>) -> Result<Bytes, Trouble> {
    let host = &link.peer.name;
    match reply {
        Ok(reply) if reply.status.is_success() => Ok(reply.body),
        Ok(reply) if reply.status == StatusCode::SERVICE_UNAVAILABLE => Err(Trouble::Unreachable(complaint(&reply))),
        Ok(reply) if reply.status.is_server_error() => Err(Trouble::Unknown(format!("{host}: {}", complaint(&reply)))),
        Ok(reply) => Err(Trouble::Refused(reply.status, complaint(&reply))),
        Err(LinkError::NotSent(why)) => Err(Trouble::Unreachable(format!("{host}: {why}"))),
        Err(LinkError::Unanswered(why)) => Err(Trouble::Unknown(format!("{host} did not answer: {why}"))),
    }
}

fn answer<A: protocol::Answer>(link: &Link, reply: Result<Reply, LinkError>) -> Result<A, Trouble> {
    A::decode(success(link, reply)?)
        .map_err(|why| Trouble::Unknown(format!("the answer of {} may need a newer wvm: {why}", link.peer.name)))
}
