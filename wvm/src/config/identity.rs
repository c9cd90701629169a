//! How a host's file stands to its state folder: what it may leave out, and what must agree with the certificate.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, Result, ensure};
use wvm_fleet::{Authority, Credentials, clock, files::write_private};
use wvm_types::{Kind, Labels, text::join};

use super::HostFile;

/// In the state folder: the file's `labels` at the time when `wvm label` gave the host others.
const SUPERSEDED_FILE: &str = "superseded-labels";
/// In the state folder: the address that `wvm join` came from, for a file that has no `name` and so fits any machine.
const SEEN_AT_FILE: &str = "seen-at";

impl HostFile {
    pub fn describe_labels(labels: &Labels) -> String {
        join(labels.iter().map(|(key, value)| format!("{key}={value}")), ", ")
    }

    pub(super) fn complete_from_state(&mut self) {
        self.is_nameless = self.name.is_none();
        if self.is_nameless {
            self.name = Credentials::load(&self.identity_dir()).ok().map(|it| it.signer.identity.name.clone());
        }
        let superseded = std::fs::read_to_string(self.state_dir.join(SUPERSEDED_FILE)).ok();
        self.superseded_labels = self.labels.take_if(|labels| superseded == Some(Self::describe_labels(labels)));
    }

    /// Notes that the certificate's labels count from now on, for as long as the file has the ones that it has.
    pub fn supersede_labels(&self) -> Result<()> {
        let Some(labels) = &self.labels else { return Ok(()) };
        write_private(&self.state_dir.join(SUPERSEDED_FILE), &Self::describe_labels(labels))
    }

    pub fn note_seen_at(&self, address: IpAddr) -> Result<()> {
        write_private(&self.state_dir.join(SEEN_AT_FILE), &address.to_string())
    }

    pub(super) fn address_seen(&self) -> Option<String> {
        if !self.is_nameless || !self.listen().ip().is_unspecified() {
            return None;
        }
        let seen_at = std::fs::read_to_string(self.state_dir.join(SEEN_AT_FILE)).ok()?.parse().ok()?;
        Some(SocketAddr::new(seen_at, self.listen().port()).to_string())
    }

    /// Refuses a file that does not go with these credentials, and gives its authority if it has one.
    pub fn check_identity(&self, credentials: &Credentials) -> Result<Option<Authority>> {
        let certified = &credentials.signer.identity;
        ensure!(
            certified.is(Kind::Host) && self.name.as_ref().is_none_or(|name| *name == certified.name),
            "the file is that of {}, but the identity in {} is that of {certified}",
            self.title(),
            self.identity_dir().display()
        );
        if let Some(key) = &self.authority {
            return Authority::load(key, credentials.trust.clone()).map(Some);
        }
        let labels = self.labels.as_ref().unwrap_or(&certified.labels);
        ensure!(
            *labels == certified.labels,
            "the file has the labels [{}] and the certificate [{}]. Labels are certified: to change them, run \
             `wvm label {} KEY=VALUE`, and leave `labels` out of the file",
            Self::describe_labels(labels),
            Self::describe_labels(&certified.labels),
            certified.name
        );
        certified.valid_at(clock::now()).context("run `wvm invite` and `wvm join` again to renew it")?;
        Ok(None)
    }

    /// What is allowed, and probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let superseded = "its `labels` no longer count, since `wvm label` has given the host others: remove them";
        let mut warnings = self.adapters.idle_grants(&self.grant);
        warnings.extend(self.superseded_labels.as_ref().map(|_| superseded.into()));
        warnings
    }
}
