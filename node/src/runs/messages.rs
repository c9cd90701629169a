//! Sends a message: finds its residents, and offers it to each until that has it or the time is up.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt as _, stream};
use serde_json::{Value, json};
use wvm_fleet::LinkError;
use wvm_protocol::{
    Delivered, Message, Progress, ResidentQuery, Sent, complaint,
    peer::{self, ForOperator, Offer, Taken},
};
use wvm_types::{Digest, Identity, Name, Path, Query, RunId, Span, Time, limits, text::join, to_json};

use super::{RunManager, mailbox::LONGEST_HOLD};
use crate::QUESTION;

/// How long a resident is looked for that nobody has: it may be starting, or between two hosts.
const GRACE: Span = Span::seconds(2);
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];
const AT_ONCE: usize = 64;

impl RunManager {
    /// The residents of a query, each with its own name. One that is down counts, since it may be back in time.
    fn recipients(
        &self,
        to: &Query,
        (all, id, only): (bool, &str, Option<RunId>),
    ) -> Result<Vec<(RunId, Path)>, String> {
        if let (Path(levels), true) = (to.stem(), to.0.len() == 2)
            && let [folder, id] = &levels[..]
            && folder.as_str() == "residents"
        {
            return Ok(vec![(id.as_str().parse()?, to.stem())]);
        }
        let mut found = self.tree().find(to)?;
        let broken = found.iter().find_map(|it| it.entry.error.clone());
        found.retain(|it| it.entry.resident.is_some_and(|it| only.is_none_or(|only| only == it)));
        // The same message goes to the same resident, whichever host is asked.
        found.sort_by_cached_key(|it| (it.entry.down, Digest::of(&to_json(&(id, it.entry.resident)))));
        found.dedup_by_key(|it| it.entry.resident);
        match found.len() {
            0 => Err(broken.unwrap_or(format!("{to} finds no resident: `wvm ls {to}` shows what is there"))),
            count if all && count > limits::RECIPIENTS => {
                Err(format!("{to} finds {count} residents, over the limit of {}", limits::RECIPIENTS))
            }
            count => Ok(found
                .iter()
                .take(if all { count } else { 1 })
                .filter_map(|it| Some((it.entry.resident?, it.own_name().clone())))
                .collect()),
        }
    }

    pub async fn send(
        self: Arc<Self>,
        (sender, source, chain): (Arc<Identity>, String, u64),
        message: Message,
    ) -> Result<Sent, String> {
        let Message { to, data, all, resident, id, reply, timeout } = message;
        let (id, start) = (id.unwrap_or_else(|| self.env.new_id()), self.env.steady());
        limits::check_json("the message", &json!([&data]), limits::EVENT_BYTES - 4 * limits::KIB)?;
        if timeout > limits::MESSAGE_WAIT || !(1..=limits::KEY_BYTES).contains(&id.len()) {
            return Err(format!(
                "a message has a `timeout` of at most {}, and an `id` of 1 to {} bytes",
                limits::MESSAGE_WAIT,
                limits::KEY_BYTES
            ));
        }
        let mut changes = self.names.changes();
        let recipients = loop {
            match self.recipients(&to, (all, &id, resident)) {
                Err(_)
                    if tokio::time::timeout(
                        (start + GRACE.min(timeout)).since(self.env.steady()).duration(),
                        changes.changed(),
                    )
                    .await
                    .is_ok() => {}
                found => break found?,
            }
        };
        let deliveries = stream::iter(recipients).map(|(resident, name)| {
            let offer = Offer {
                resident,
                name,
                id: id.clone(),
                source: source.clone(),
                data: data.clone(),
                chain,
                hold: Span::ZERO,
            };
            self.clone().deliver(sender.clone(), offer, (reply, start + timeout))
        });
        let mut residents: Vec<Delivered> = deliveries.buffer_unordered(AT_ONCE).collect().await;
        residents.sort_by_key(|it| it.resident);
        Ok(Sent { id, residents })
    }

    async fn deliver(
        self: Arc<Self>,
        sender: Arc<Identity>,
        mut offer: Offer,
        (wants_reply, deadline): (bool, Time),
    ) -> Delivered {
        let mut it = Delivered {
            resident: offer.resident,
            name: offer.name.clone(),
            host: None,
            status: Progress::Undelivered,
            outcome: None,
            output: Value::Null,
            error: None,
        };
        let (mut pause, mut missed, mut host) = (PAUSES[0], None, self.exporter(&offer));
        loop {
            offer.hold = if wants_reply { deadline.since(self.env.steady()).min(LONGEST_HOLD) } else { Span::ZERO };
            let taken = match &host {
                Some(host) => self.offer(host, &sender, &offer).await,
                None => Ok(Taken::Absent),
            };
            let mut is_found = matches!(taken, Ok(Taken::Queued));
            match taken {
                Ok(Taken::Replied(reply)) => {
                    return Delivered {
                        status: Progress::Replied,
                        host,
                        outcome: Some(reply.outcome),
                        output: reply.output,
                        error: reply.error,
                        ..it
                    };
                }
                Ok(Taken::Refused(why)) => return Delivered { host, error: Some(why), ..it },
                Ok(Taken::Queued) if !wants_reply => {
                    return Delivered { status: Progress::Queued, host, error: None, ..it };
                }
                Ok(Taken::Queued) => {
                    (it.status, it.host, it.error) =
                        (Progress::Queued, host.clone(), Some("it has not replied in time".into()))
                }
                Ok(Taken::Absent) => match self.whereabouts(offer.resident).await {
                    Ok(Some(found)) => (is_found, missed) = (host.replace(found.clone()) != Some(found), None),
                    Ok(None) if self.env.steady() >= *missed.get_or_insert(self.env.steady()) + GRACE => {
                        return Delivered {
                            status: it.status.min(Progress::Unknown),
                            error: Some("no host has that resident: it has ended, or never was".into()),
                            ..it
                        };
                    }
                    Ok(None) => it.error = Some("no host has that resident".into()),
                    Err(why) => (it.error, missed) = (Some(why), None),
                },
                Ok(Taken::Busy(why)) => it.error = Some(why),
                // It may have left just before its host went down.
                Err(LinkError::NotSent(why)) => {
                    (it.error, host) = (Some(why), self.whereabouts(offer.resident).await.ok().flatten().or(host))
                }
                Err(LinkError::Unanswered(why)) => {
                    (it.status, it.error) = (it.status.max(Progress::Unknown), Some(why))
                }
            }
            if self.env.steady() >= deadline {
                return it;
            }
            if !is_found {
                tokio::time::sleep(pause).await;
                pause = PAUSES[1].min(2 * pause);
            }
        }
    }

    /// Where the tree has it.
    fn exporter(&self, offer: &Offer) -> Option<Name> {
        self.tree()
            .find(&offer.name.clone().into())
            .ok()?
            .into_iter()
            .find(|it| it.entry.resident == Some(offer.resident))?
            .entry
            .host
    }

    /// Asks every host. The error names those that did not say.
    async fn whereabouts(&self, id: RunId) -> Result<Option<Name>, String> {
        let page = self.residents(&ResidentQuery::page(Some(id), 1)).await.map_err(|why| format!("{why:#}"))?;
        match page.residents.into_iter().find(|it| it.id == id) {
            None if !page.unreachable.is_empty() => {
                Err(format!("no host that answers has that resident, and {} did not", join(page.unreachable, ", ")))
            }
            found => Ok(found.map(|it| it.host)),
        }
    }

    async fn offer(self: &Arc<Self>, host: &Name, sender: &Arc<Identity>, offer: &Offer) -> Result<Taken, LinkError> {
        let unknown = |why: String| LinkError::Unanswered(format!("{host}: {why}"));
        if *host == self.name {
            return self
                .clone()
                .take_message(sender.clone(), offer.clone())
                .await
                .map_err(|why| unknown(format!("{why:#}")));
        }
        let request = peer::OFFER_MESSAGE.json(&ForOperator::new(sender, offer));
        match self.peers.request(host, request, offer.hold.duration() + QUESTION).await? {
            reply if reply.status.is_success() => {
                serde_json::from_slice(&reply.body).map_err(|why| unknown(why.to_string()))
            }
            reply if reply.status.is_client_error() => Ok(Taken::Refused(complaint(&reply))),
            reply => Err(unknown(complaint(&reply))),
        }
    }
}
