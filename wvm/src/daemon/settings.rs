//! All that a reload can change, made from the host's file and its identity.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context as _, Result, bail, ensure};
use parking_lot::RwLock;
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};
use wvm_adapters::{Adapters, HostState};
use wvm_fleet::{Authority, Credentials, Enrolment, MemberFlags, RENEW_WITHIN, clock, tls};
use wvm_types::{Digest, Kind, Labels, Short, text::join};

use crate::config::{Endpoint, HostFile, Listening, Nats};

/// In the state folder: a note of each command that is running.
pub const COMMANDS_DIR: &str = "commands";

/// The settings that are in force.
pub type Current = Arc<RwLock<Arc<Settings>>>;

#[derive(Clone)]
pub struct Settings {
    pub fixed: Fixed,
    /// Those that the node is given.
    pub node: wvm_node::Settings,
    pub credentials: Credentials,
    pub acceptor: TlsAcceptor,
    pub adapters: Arc<Adapters>,
    pub ingest_token: Option<String>,
    pub idle_grants: Vec<String>,
    pub traces: Option<String>,
    pub listeners: Vec<Arc<Listening>>,
}

/// What only a restart can change.
#[derive(Clone, PartialEq)]
pub struct Fixed {
    pub listen: SocketAddr,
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
            listen: file.listen,
            address: file.address(),
            state_dir: file.state_dir.clone(),
            ingest,
            telemetry: file.telemetry.listen,
            listeners: file.listeners.iter().map(|it| it.listen).collect(),
            nats: file.nats.clone().map(|Short(nats)| nats),
        }
    }
}

impl Settings {
    /// On a reload, `running` has the settings in force, which know who has been revoked and which logs are open.
    pub fn new(file: HostFile, running: Option<&Self>) -> Result<Self> {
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
        let authority =
            file.authority.as_ref().map(|key| Authority::load(key, credentials.trust.clone())).transpose()?;
        let certified = credentials.signer.identity.clone();
        ensure!(
            certified.is(Kind::Host) && certified.name == file.name,
            "the file is that of {}, but the identity in {} is that of {certified}",
            file.name,
            dir.display()
        );
        let (labels, now) = (file.labels.as_ref().unwrap_or(&certified.labels), clock::now());
        match &authority {
            Some(authority) if *labels == certified.labels && now + RENEW_WITHIN > certified.not_after => {
                credentials = credentials.renewed(&authority.renew(&certified, now)?.certificate)?;
                credentials.save(&dir)?;
                info!("renewed this host's certificate");
            }
            Some(authority) if *labels != certified.labels => {
                credentials = authority.enrol(
                    &Enrolment::host(file.name.clone(), labels.clone()),
                    credentials.signer.key,
                    now,
                )?;
                credentials.save(&dir)?;
                info!("certified this host with the labels [{}]", describe(labels));
            }
            None if *labels != certified.labels => bail!(
                "the file has the labels [{}] and the certificate [{}]. Labels are certified at enrolment: to change \
                 them, run `wvm invite {} --label KEY=VALUE` and `wvm join` again",
                describe(labels),
                describe(&certified.labels),
                file.name
            ),
            _ => certified.valid_at(now).context("run `wvm invite` and `wvm join` again to renew it")?,
        }
        let (fixed, seeds) = (Fixed::of(&file), file.seeds());
        let idle_grants = file.adapters.idle_grants(&file.grant);
        idle_grants.iter().for_each(|idle| warn!("{idle}"));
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
            listeners: file.listeners,
            idle_grants,
            fixed,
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

fn describe(labels: &Labels) -> String {
    join(labels.iter().map(|(key, value)| format!("{key}={value}")), ", ")
}
