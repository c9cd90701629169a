//! `move`, `copy`, `checkpoint`, `restore` and `drain`. Each talks to the host that has the resident, or is to have it.

use std::{path::PathBuf, time::Duration};

use anstream::println;
use anyhow::{Context as _, Result, bail, ensure};
use bytes::Bytes;
use clap::Args;
use serde_json::json;
use wvm_fleet::{clock, files::write_private};
use wvm_protocol::{self as protocol, Resident, ResidentQuery, routes};
use wvm_types::{
    Digest, Name, RunId, Span, limits,
    text::{join, printable},
    to_json,
};
use wvm_worklet::{PlacementOrder, VerifiedResident, Verifier, custody::Arrival, topics, wire::Snapshot};

use super::{Exit, Remote, names::look_up, paint};
use crate::operator::{Operator, Trouble};
use wvm_author::files;

const LOOK_EVERY: Duration = Duration::from_millis(20);
/// How long one that follows a name is given to leave a drained host. It does so only if the name has another.
const FOLLOWERS: Span = Span::seconds(2);

#[derive(Args)]
struct Patience {
    /// How long to wait: a resident finishes its round first
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Span,
    #[command(flatten)]
    remote: Remote,
}

async fn find(operator: &Operator, id: RunId) -> Result<Resident> {
    let page = operator.call(routes::RESIDENTS.query(&ResidentQuery::page(Some(id), 1))).await?;
    match page.residents.into_iter().find(|it| it.id == id) {
        Some(resident) => Ok(resident),
        None if page.unreachable.is_empty() => bail!("no host has that resident, {id}: `wvm residents` lists them"),
        None => Err(Trouble::Unreachable(format!(
            "no host that answers has resident {id}, and {} did not",
            join(page.unreachable, ", ")
        ))
        .into()),
    }
}

/// `text` is an id, or a name that finds one resident.
pub(super) async fn identify(operator: &Operator, text: &str) -> Result<Resident> {
    if !text.starts_with('/') {
        return find(
            operator,
            text.parse().ok().with_context(|| format!("{text:?} is neither a resident's id nor a /name"))?,
        )
        .await;
    }
    let listed = look_up(operator, &text.parse().map_err(anyhow::Error::msg)?, None).await?;
    match &listed.names.iter().filter_map(|it| it.entry.resident).collect::<Vec<_>>()[..] {
        [id] => find(operator, *id).await,
        [] => bail!(listed.error.unwrap_or(format!("{text} finds no resident"))),
        ids => bail!("{text} finds several residents, so give one's id: {}", join(ids.iter().take(10), ", ")),
    }
}

async fn at(remote: &Remote, host: &Name) -> Result<Operator> {
    let operator = remote.operator().await?;
    operator.only_via(host.as_str()).await.map(|()| operator)
}

async fn save(remote: &Remote, resident: &Resident) -> Result<Bytes> {
    Ok(at(remote, &resident.host).await?.call(routes::CHECKPOINT.at(resident.id)).await?.0)
}

fn open(operator: &Operator, checkpoint: &[u8]) -> Result<VerifiedResident> {
    Ok(Verifier::new(operator.credentials.trust.clone()).open_snapshot(Snapshot::decode(checkpoint)?)?)
}

impl Patience {
    /// Gives a summons to the host `to`, and waits until the resident has seen to it.
    async fn order_placement(
        &self,
        operator: &Operator,
        to: &Name,
        placement_order: PlacementOrder,
        checkpoint: &[u8],
    ) -> Result<Exit> {
        let (deadline, signed) = (placement_order.at + self.timeout, operator.signer().sign(&placement_order));
        let body = [&to_json(&signed)[..], b"\n", checkpoint].concat();
        let id = at(&self.remote, to).await?.call(routes::PLACE_RESIDENT.bytes(body)).await?.resident;
        let is_new = id != placement_order.resident;
        let resident = loop {
            match find(operator, id).await {
                Ok(it) if is_new || it.heeded >= Some(placement_order.at) => break it,
                found if clock::now() >= deadline => {
                    let why = found.map_or_else(
                        |why| format!("{why:#}"),
                        |it| it.waiting_for.map_or("its round has not ended".into(), |it| format!("it waits for {it}")),
                    );
                    return Err(Trouble::Unknown(format!(
                        "resident {id} has its orders, and has not carried them out: {why}"
                    ))
                    .into());
                }
                _ => tokio::time::sleep(LOOK_EVERY).await,
            }
        };
        let done = match placement_order.verb {
            Arrival::Moved => "Moved",
            Arrival::Copied => "Copied",
            Arrival::Restored => "Restored",
        };
        let error = resident.error.as_ref().filter(|_| !is_new);
        self.remote.output.show(&resident, |it| match error {
            Some(why) => println!("Resident {id} stays on {} as it was: {}", it.host, printable(why)),
            None => println!("{done} step {} of {}. It is resident {id}, on {}.", it.step, it.worklet, it.host),
        })?;
        Ok(if error.is_some() { Exit::Failed } else { Exit::Succeeded })
    }

    async fn copy(&self, operator: &Operator, (verb, host): (Arrival, Name), checkpoint: &[u8]) -> Result<Exit> {
        let resident = open(operator, checkpoint)?.lineage().context("its run has ended")?;
        let placement_order = PlacementOrder {
            resident,
            verb,
            at: clock::now(),
            host: Some(host.clone()),
            checkpoint: Some(Digest::of(checkpoint)),
        };
        self.order_placement(operator, &host, placement_order, checkpoint).await
    }
}

#[derive(Args)]
pub struct Place {
    /// Its id, or a name that it exports
    resident: String,
    host: Name,
    #[command(flatten)]
    patience: Patience,
}

impl Place {
    pub(super) async fn relocate(self) -> Result<Exit> {
        let operator = self.patience.remote.operator().await?;
        let resident = identify(&operator, &self.resident).await?;
        if let Some(name) = &resident.follow {
            bail!("it follows {name}, and would go straight back: bind that name instead");
        } else if resident.host == self.host {
            return self
                .patience
                .remote
                .output
                .show(&resident, |it| println!("Resident {} is on {} already.", it.id, it.host));
        }
        let placement_order = PlacementOrder {
            resident: resident.id,
            verb: Arrival::Moved,
            at: clock::now(),
            host: Some(self.host),
            checkpoint: None,
        };
        self.patience.order_placement(&operator, &resident.host, placement_order, &[]).await
    }

    pub(super) async fn copy(self) -> Result<Exit> {
        let operator = self.patience.remote.operator().await?;
        let resident = identify(&operator, &self.resident).await?;
        resident
            .follow
            .iter()
            .for_each(|name| paint::warn(format_args!("the copy follows {name} too, and will go there")));
        let checkpoint = save(&self.patience.remote, &resident).await?;
        self.patience.copy(&operator, (Arrival::Copied, self.host), &checkpoint).await
    }
}

#[derive(Args)]
pub struct Checkpoint {
    /// Its id, or a name that it exports
    resident: String,
    /// Where to save it
    file: PathBuf,
    #[command(flatten)]
    remote: Remote,
}

impl Checkpoint {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let resident = identify(&operator, &self.resident).await?;
        let checkpoint = save(&self.remote, &resident).await?;
        let saved = open(&operator, &checkpoint)?;
        let is_another = self.file.metadata().is_ok_and(|it| it.len() > 0)
            && Snapshot::decode(&files::read(&self.file, limits::SNAPSHOT_BYTES)?).is_err();
        ensure!(!is_another, "{} is there, and is no checkpoint: choose another name", self.file.display());
        write_private(&self.file, &checkpoint)?;
        let (messages, digest) =
            (saved.topic_records.iter().filter(|it| it.key.starts_with(topics::MESSAGES)).count(), saved.digest());
        let about = json!({
            "resident": resident.id, "host": resident.host, "file": self.file, "bytes": checkpoint.len(), "digest": digest,
            "state": saved.state(), "tuple_bytes": saved.work.tuple_bytes, "messages": messages,
        });
        self.remote.output.show(&about, |_| {
            println!(
                "Saved resident {} to {}: {} bytes of tuples, {messages} messages, contents {}.",
                resident.id,
                self.file.display(),
                saved.work.tuple_bytes,
                digest.short()
            );
        })
    }
}

#[derive(Args)]
pub struct Restore {
    /// From `wvm checkpoint`
    file: PathBuf,
    /// Start it as a new resident on this host, if the one that was saved is gone
    #[arg(long, value_name = "HOST")]
    on: Option<Name>,
    #[command(flatten)]
    patience: Patience,
}

impl Restore {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, checkpoint) =
            (self.patience.remote.operator().await?, files::read(&self.file, limits::SNAPSHOT_BYTES)?);
        let id = open(&operator, &checkpoint)
            .with_context(|| format!("{} is not a checkpoint of this fleet", self.file.display()))?
            .run
            .resident();
        let id = id.context("it is no resident")?;
        match (find(&operator, id).await, self.on) {
            (Ok(live), Some(_)) => {
                bail!("resident {id} is alive on {}: leave --on out to put it back there, or use `wvm copy`", live.host)
            }
            (Ok(live), None) => {
                if live.messages > 0 {
                    paint::warn(format_args!(
                        "the {} messages that wait for it now are replaced by those that were saved",
                        live.messages
                    ));
                }
                let placement_order = PlacementOrder {
                    resident: id,
                    verb: Arrival::Restored,
                    at: clock::now(),
                    host: None,
                    checkpoint: Some(Digest::of(&checkpoint)),
                };
                self.patience.order_placement(&operator, &live.host, placement_order, &checkpoint).await
            }
            (Err(why), None) => Err(why.context("to start it as a new resident, add --on HOST")),
            (Err(why), Some(host)) => {
                if why.is::<Trouble>() {
                    paint::warn(format_args!(
                        "if its host comes back, end the old one with `wvm residents cancel {id}`"
                    ));
                }
                self.patience.copy(&operator, (Arrival::Restored, host), &checkpoint).await
            }
        }
    }
}

#[derive(Args)]
pub struct Drain {
    host: Name,
    /// Put it back in service
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    patience: Patience,
}

impl Drain {
    pub(super) async fn main(self) -> Result<Exit> {
        let (Patience { timeout, remote }, start) = (&self.patience, clock::now());
        let operator = at(remote, &self.host).await?;
        let drain: protocol::Drain =
            operator.call(routes::DRAIN.json(&protocol::Drain { draining: !self.undo })).await?;
        if !drain.draining {
            return remote.output.show(&json!({"host": self.host, "draining": false}), |_| {
                println!("{} is back in service.", self.host)
            });
        }
        let staying = loop {
            let here = operator.call(routes::RESIDENTS_HERE.query(&ResidentQuery::page(None, limits::PAGE))).await?;
            let is_going = |it: &Resident| it.may_move && (it.follow.is_none() || clock::now() < start + FOLLOWERS);
            if clock::now() >= start + *timeout || !here.iter().any(is_going) {
                break here;
            }
            tokio::time::sleep(5 * LOOK_EVERY).await;
        };
        let why = |it: &Resident| match (&it.error, &it.follow, &it.waiting_for) {
            _ if !it.may_move => "it is tied to this host".to_owned(),
            (Some(why), ..) => printable(why),
            (_, Some(name), _) => format!("it follows {name}, which finds no other host"),
            (.., None) => "its round has not ended".into(),
            _ => "no other host in its range is up".into(),
        };
        remote.output.show(
            &json!({"host": self.host, "draining": true, "residents": staying}),
            |_| match &staying[..] {
                [] => println!("{} is drained. `wvm drain {0} --undo` puts it back in service.", self.host),
                _ => paint::table(
                    ["RESIDENT", "WORKLET", "STEP", "STAYS BECAUSE"],
                    staying.iter().map(|it| [it.id.to_string(), it.worklet.to_string(), it.step.clone(), why(it)]),
                ),
            },
        )?;
        Ok(if staying.is_empty() { Exit::Succeeded } else { Exit::Failed })
    }
}
