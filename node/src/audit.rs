//! The audit log: what of a change's arguments goes into it, and the copies that let it outlive its host.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tracing::debug;
use wvm_protocol::peer;
use wvm_store::{AUDIT_TOPIC, AuditEntry, AuditProgress, Write};
use wvm_types::{Incarnation, Name, limits, text::clip, to_json};

use crate::{Basics, Journal, Machine, Members, Peers, QUESTION};

/// How many other hosts keep a copy of each host's log.
const COPIES: usize = 2;
/// Entries wait this long, so that a copy seldom needs a second request for an entry's outcome.
const GATHER: Duration = Duration::from_millis(250);
const TRY_AGAIN: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 500;
/// An argument whose name has one of these words in it is taken for a credential.
const SENSITIVE: [&str; 8] = ["authorization", "cookie", "password", "passwd", "secret", "token", "api-key", "api_key"];
const HIDDEN: &str = "[hidden]";

/// A change's arguments without the host's secrets and without credentials. Any that are too long become the start of their JSON.
pub(crate) fn redact(mut args: Value, machine: &dyn Machine) -> Value {
    hide_credentials(&mut args);
    machine.blank_secrets(&mut args);
    match to_json(&args) {
        json if json.len() <= limits::AUDIT_ARGUMENTS_BYTES => args,
        json => clip(&String::from_utf8_lossy(&json), limits::AUDIT_ARGUMENTS_BYTES).into(),
    }
}

fn hide_credentials(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(hide_credentials),
        Value::Object(fields) => {
            for (name, field) in fields {
                let name = name.to_lowercase();
                match SENSITIVE.iter().any(|word| name.contains(word)) {
                    true => *field = HIDDEN.into(),
                    false => hide_credentials(field),
                }
            }
        }
        _ => {}
    }
}

/// The body of [`peer::COPY_AUDIT`].
#[derive(Serialize, Deserialize)]
struct Entries {
    incarnation: Incarnation,
    entries: Vec<(i64, AuditEntry)>,
}

pub struct AuditCopies {
    /// This host.
    name: Name,
    journal: Arc<Journal>,
    peers: Arc<Peers>,
    members: Arc<Members>,
}

/// A host that keeps a copy, as it was when it said how much it has.
type Keeper = (Name, Option<Incarnation>);

impl AuditCopies {
    pub(crate) fn new(basics: &Basics, members: Arc<Members>) -> Arc<Self> {
        let Basics { name, journal, peers, .. } = basics;
        Arc::new(Self { name: name.clone(), journal: journal.clone(), peers: peers.clone(), members })
    }

    /// Keeps two other hosts' copies of this host's log current. When one of those goes, another is sent the whole log.
    pub(crate) async fn keep_copying(self: Arc<Self>) {
        let mut members = self.members.table().changes();
        let mut known = BTreeMap::<Keeper, AuditProgress>::new();
        loop {
            sleep(GATHER).await;
            let generation = self.journal.generation();
            members.mark_unchanged();
            let keepers = self.members.elect(COPIES, &self.name, Some(&self.name));
            let keepers =
                Vec::from_iter(keepers.into_iter().map(|it| (it.identity.name.clone(), it.flags.incarnation)));
            let copies = keepers.iter().map(|keeper| self.copy_to(&keeper.0, known.remove(keeper)));
            let copied = join_all(copies).await;
            known.clear();
            let mut has_failed = false;
            for (keeper, progress) in keepers.into_iter().zip(copied) {
                match progress {
                    Ok(progress) => known.extend(progress.map(|progress| (keeper, progress))),
                    Err(why) => {
                        debug!(host = %keeper.0, "cannot copy the audit log: {why:#}");
                        has_failed = true;
                    }
                }
            }
            let changed = async {
                tokio::select! {
                    biased;
                    () = self.journal.changed(AUDIT_TOPIC, generation), if !has_failed => {}
                    _ = members.changed() => {}
                }
            };
            if has_failed { drop(timeout(TRY_AGAIN, changed).await) } else { changed.await }
        }
    }

    /// Sends a host what it lacks, and gives how much it then has. Until it has said that once, it is sent nothing.
    async fn copy_to(&self, host: &Name, mut progress: Option<AuditProgress>) -> Result<Option<AuditProgress>> {
        loop {
            let (known, count) = (progress.clone().unwrap_or_default(), if progress.is_some() { AT_ONCE } else { 1 });
            let mut entries = self.journal.read(|journal| journal.audit_beyond(&known, count))?;
            if entries.is_empty() {
                return Ok(progress);
            }
            let is_first = progress.is_none();
            if is_first {
                entries.clear();
            }
            let is_all = !is_first && entries.len() < AT_ONCE;
            let body = to_json(&Entries { incarnation: self.members.incarnation(), entries });
            let answer =
                self.peers.ask(host, peer::COPY_AUDIT.bytes(body), QUESTION).await.map_err(|why| anyhow!(why))?;
            progress = Some(serde_json::from_slice(&answer.0)?);
            if is_all {
                return Ok(progress);
            }
        }
    }

    /// Answers [`peer::COPY_AUDIT`].
    pub async fn keep(&self, body: &[u8], sender: &Name) -> Result<Bytes> {
        let Entries { incarnation, entries } = serde_json::from_slice(body)?;
        ensure!(entries.iter().all(|(_, entry)| entry.host == *sender), "{sender} sent entries of another host");
        let author = format!("{sender} {incarnation}");
        if !entries.is_empty() {
            self.journal.commit_sparing_reserve(vec![Write::CopyAudit { author: author.clone(), entries }]).await?;
        }
        Ok(to_json(&self.journal.read(|journal| journal.audit_progress(&author))?).into())
    }
}
