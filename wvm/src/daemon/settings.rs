//! All that a reload can change, made from the host's file and its identity.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};
use parking_lot::RwLock;
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};
use wvm_adapters::{Adapters, HostState};
use wvm_fleet::{Authority, Credentials, Enrolment, MemberFlags, RENEW_WITHIN, clock, files::write_private, tls};
use wvm_types::{Digest, Selector, Short, text::join, to_json};

use crate::config::{Endpoint, HostFile, HostSources, Listening, Nats};
use crate::pidfile;

/// In the state folder: a note of each command that is running.
pub const COMMANDS_DIR: &str = "commands";

/// In the state folder: a digest of the [`Fixed`] settings that the daemon was started with.
const RUNNING_FILE: &str = "started-with";
pub const TAKES_A_RESTART: &str = "`name`, `listen`, `advertise`, `dial_out`, `state_dir`, `nats` and every other `listen` change only with a restart";

/// The settings that are in force.
pub type Current = Arc<RwLock<Arc<Settings>>>;

#[derive(Clone)]
pub struct Settings {
    pub fixed: Fixed,
    pub sources: Arc<HostSources>,
    /// Those that the node is given.
    pub node: wvm_node::Settings,
    pub credentials: Credentials,
    pub acceptor: TlsAcceptor,
    pub adapters: Arc<Adapters>,
    pub ingest_token: Option<String>,
    pub idle_grants: Vec<String>,
    pub traces: Option<String>,
    pub relays: Option<Selector>,
    pub listeners: Vec<Arc<Listening>>,
}

/// What only a restart can change.
#[derive(Clone, PartialEq)]
pub struct Fixed {
    /// Nothing if the host dials out.
    pub listen: Option<SocketAddr>,
    pub address: String,
    pub state_dir: PathBuf,
    pub ingest: Option<SocketAddr>,
    pub telemetry: Option<SocketAddr>,
    pub listeners: Vec<Endpoint>,
    pub nats: Option<Nats>,
}

impl Fixed {
    pub fn of(file: &HostFile) -> Self {
        let ingest = file.ingest.as_ref().map(|ingest| ingest.listen);
        Self {
            listen: (!file.dial_out).then(|| file.listen()),
            address: file.address(),
            state_dir: file.state_dir.clone(),
            ingest,
            telemetry: file.telemetry.listen,
            listeners: file.listeners.iter().map(|it| it.listen).collect(),
            nats: file.nats.clone().map(|Short(nats)| nats),
        }
    }

    fn digest(&self) -> String {
        let Self { listen, address, state_dir: _, ingest, telemetry, listeners, nats } = self;
        Digest::of(&to_json(&(listen, address, ingest, telemetry, join(listeners, " "), nats))).to_string()
    }

    /// Notes these as the settings that the daemon runs with, for `wvm check`.
    pub fn note_running(&self) -> Result<()> {
        write_private(&self.state_dir.join(RUNNING_FILE), &self.digest())
    }

    /// Refuses settings that the daemon which is running could not take up with a reload.
    pub fn check_against_running(&self) -> Result<()> {
        let is_running = pidfile::holder(&self.state_dir.join(super::LOCK_FILE)).is_some();
        let noted = std::fs::read_to_string(self.state_dir.join(RUNNING_FILE)).ok().filter(|_| is_running);
        ensure!(noted.is_none_or(|noted| noted == self.digest()), "a reload would be refused: {TAKES_A_RESTART}");
        Ok(())
    }
}

impl Settings {
    /// The host's credentials, which an `authority` renews or gives the file's labels. On a reload, `running` has the
    /// settings in force, which know who has been revoked.
    pub fn certify(file: &HostFile, running: Option<&Self>) -> Result<Credentials> {
        let dir = file.identity_dir();
        ensure!(
            Credentials::exist_in(&dir),
            "this host has no identity in {}: run `wvm init` or `wvm join`",
            dir.display()
        );
        let mut credentials = Credentials::load(&dir)?;
        if let Some(running) = running {
            let is_same_fleet = credentials.trust.certificate() == running.credentials.trust.certificate();
            ensure!(is_same_fleet, "the identity is that of another fleet");
            credentials.trust = running.credentials.trust.clone();
        }
        let Some(authority) = file.check_identity(&credentials)? else { return Ok(credentials) };
        let (certified, now) = (credentials.signer.identity.clone(), clock::now());
        if let Some(labels) = file.labels.as_ref().filter(|labels| **labels != certified.labels) {
            let who = Enrolment { labels: labels.clone(), ..Enrolment::from(&*certified) };
            credentials = authority.enrol(&who, credentials.signer.key, now)?;
            credentials.save(&dir)?;
            info!("certified this host with the labels [{}]", HostFile::describe_labels(labels));
        } else if now + RENEW_WITHIN > certified.not_after {
            credentials = credentials.renewed(&authority.renew(&certified, now)?.certificate)?;
            credentials.save(&dir)?;
            info!("renewed this host's certificate");
        }
        Ok(credentials)
    }

    /// `file` was loaded from `sources`. The settings that are `running` know which logs are open.
    pub fn new(
        file: HostFile,
        sources: Arc<HostSources>,
        credentials: Credentials,
        running: Option<&Self>,
    ) -> Result<Self> {
        let authority =
            file.authority.as_ref().map(|key| Authority::load(key, credentials.trust.clone())).transpose()?;
        let (fixed, seeds) = (Fixed::of(&file), file.seeds());
        let idle_grants = file.adapters.idle_grants(&file.grant);
        for warning in file.warnings().iter().filter(|it| running.is_none_or(|old| !old.idle_grants.contains(it))) {
            warn!("{warning}");
        }
        let state = HostState {
            identity: credentials.signer.identity.clone(),
            revocations: credentials.trust.revocations.clone(),
            command_notes: file.state_dir.join(COMMANDS_DIR),
            cursor_key: Digest::of_parts(&[b"cursors of files.follow", credentials.signer.key.as_bytes()]),
            open_logs: running.map(|running| running.adapters.open_logs().clone()).unwrap_or_default(),
        };
        let adapters = Arc::new(file.adapters.build(file.grant, state));
        let node = wvm_node::Settings {
            signer: credentials.signer.clone(),
            address: fixed.address.clone(),
            flags: MemberFlags {
                interest: file.interest.to_vec().into(),
                brokered: fixed.nats.is_some(),
                enrols: authority.is_some(),
                ..MemberFlags::default()
            },
            authority: authority.map(Arc::new),
            machine: adapters.clone(),
            maintenance: file.maintenance,
            exports: file.export.iter().filter_map(|Short(export)| export.parse().ok()).collect(),
            registries: file.registries.to_vec(),
            limits: file.limits,
            seeds,
        };
        Ok(Self {
            acceptor: tls::acceptor(&credentials)?,
            ingest_token: file.ingest.map(|ingest| ingest.token),
            traces: file.telemetry.traces,
            relays: file.relays,
            listeners: file.listeners,
            idle_grants,
            fixed,
            sources,
            node,
            credentials,
            adapters,
        })
    }

    /// The same settings with a renewed certificate.
    pub fn with_credentials(&self, credentials: Credentials) -> Result<Self> {
        let node = wvm_node::Settings { signer: credentials.signer.clone(), ..self.node.clone() };
        Ok(Self { acceptor: tls::acceptor(&credentials)?, node, credentials, ..self.clone() })
    }
}
