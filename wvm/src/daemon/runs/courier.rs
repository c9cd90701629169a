//! What hosts send each other about a run: its envelope, and news for its origin.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use http::{Method, StatusCode};
use tracing::debug;
use wvm_fleet::{Link, LinkError, Reply};
use wvm_types::{Name, RunId, Signed, to_json};
use wvm_worklet::{Reason, Refusal, Run, Situation, custody::Input};

use super::{Held, JOINS_PATH, NotTaken};
use crate::{
    daemon::{
        Node,
        peers::{QUESTION, TRANSFER, complaint},
    },
    journal::runs::{self, News},
    protocol::{Problem, URGENT},
};

pub const ENVELOPES_PATH: &str = "/peer/v1/envelopes";
pub const NEWS_PATH: &str = "/peer/v1/news";

/// A run that passes through more quickly than this sends no progress home.
const NEWS_DELAY: Duration = Duration::from_millis(200);
const NEWS_RETRY: Duration = Duration::from_secs(3);

/// News on the wire: the situation as a line of JSON, then the envelope.
pub fn frame(news: &News) -> Bytes {
    [&to_json(&news.situation), &b"\n"[..], &news.envelope.whole().encode()].concat().into()
}

/// What an answer says about whether the receiver has committed what was sent.
pub(super) fn outcome(reply: Result<Reply, LinkError>) -> Input {
    match reply {
        Ok(reply) if reply.status.is_success() => Input::Acknowledged,
        Ok(reply) if reply.status == StatusCode::UNPROCESSABLE_ENTITY => {
            let reason = serde_json::from_slice::<Problem>(&reply.body).ok().and_then(|problem| problem.reason);
            match reason.unwrap_or(Reason::Other) {
                // The same may be taken once the host has been upgraded.
                Reason::Version => Input::NotSent(complaint(&reply)),
                reason => Input::Refused(reason.because(complaint(&reply))),
            }
        }
        Ok(reply) if reply.status == StatusCode::SERVICE_UNAVAILABLE || reply.status.is_client_error() => {
            Input::NotSent(complaint(&reply))
        }
        Ok(reply) => Input::Unanswered(complaint(&reply)),
        Err(LinkError::NotSent(why)) => Input::NotSent(why),
        Err(LinkError::Unanswered(why)) => Input::Unanswered(why),
    }
}

impl Held {
    pub(super) async fn deliver(&self, host: &Name, link: Option<Link>) -> Input {
        let Some(link) = link else { return Input::NotSent("there is no connection".into()) };
        let path = if self.run().plan.is_urgent() { &format!("{ENVELOPES_PATH}?{URGENT}") } else { ENVELOPES_PATH };
        let send = async |bytes: Vec<u8>| outcome(link.request(Method::POST, path, bytes.into(), TRANSFER).await);
        if let Some(sequel) = self.run().sequel_for(host) {
            match send(sequel.encode()).await {
                Input::Refused(refusal) if refusal.reason == Reason::Abridged => {}
                answer => return answer,
            }
        }
        send(self.run().envelope().encode()).await
    }

    /// Tells a host that the run, or this clone of it, has ended.
    pub(super) async fn report(&self, host: &Name) -> Input {
        let (node, news, is_clone) = (&self.node, self.news(), self.run().branch().is_some());
        let heard = match (*host == node.name, is_clone) {
            (false, true) => {
                return outcome(
                    node.request(host, Method::POST, JOINS_PATH, news.envelope.whole().encode().into(), TRANSFER).await,
                );
            }
            (false, false) => {
                return outcome(node.request(host, Method::POST, NEWS_PATH, frame(&news), TRANSFER).await);
            }
            (true, true) => node.take_back(self.run()).await,
            (true, false) => node.hear(self.run(), &news.situation).await.map(drop),
        };
        match heard {
            Ok(()) => Input::Acknowledged,
            Err(NotTaken::Refused(refusal)) => Input::Refused(refusal),
            Err(why) => Input::NotSent(why.to_string()),
        }
    }
}

impl Node {
    /// Sends a run's progress home for as long as this is polled. The answer may be that it was cancelled.
    pub(super) async fn keep_informed(&self, origin: &Name, id: RunId) -> Infallible {
        let seat = self.board.seat(id);
        let mut latest = seat.news.subscribe();
        loop {
            tokio::time::sleep(NEWS_DELAY).await;
            let news = latest.borrow_and_update().clone().filter(|news| !news.heading.is_final());
            let told = match news {
                Some(news) => {
                    self.tell(origin, &news).await.inspect_err(|why| debug!(run = %id, "progress: {why:#}")).is_ok()
                }
                None => true,
            };
            tokio::select! {
                _ = latest.changed() => {}
                () = tokio::time::sleep(NEWS_RETRY), if !told => {}
            }
        }
    }

    async fn tell(&self, origin: &Name, news: &News) -> Result<()> {
        let answer = self.ask(origin, NEWS_PATH, Some(frame(news)), QUESTION).await.map_err(anyhow::Error::msg)?;
        if let Some(cancellation) = serde_json::from_slice::<Option<Signed>>(&answer)? {
            self.cancel(cancellation).await?;
        }
        Ok(())
    }

    /// Verifies news from another host.
    pub fn open_news(&self, framed: &Bytes) -> Result<(Run, Situation), Refusal> {
        let mut parts = framed.splitn(2, |byte| *byte == b'\n');
        let situation =
            serde_json::from_slice(parts.next().unwrap_or_default()).map_err(|why| Reason::Malformed.because(why))?;
        Ok((self.verifier.open(parts.next().unwrap_or_default())?, situation))
    }

    /// Keeps news of a run that began here, has a lock from here or is awaited here, and gives its cancellation if it has one.
    pub async fn hear(&self, run: &Run, situation: &Situation) -> Result<Option<Signed>, NotTaken> {
        self.check_epoch(run).await?;
        let is_awaited = self.announce_ending(run, situation).await?;
        match run.lock_kept_by(&self.name).filter(|_| run.verdict().is_some()) {
            Some(lock) => self.end_lease(lock, run.id).await?,
            None if run.origin == self.name || is_awaited => {}
            None => {
                return Err(Reason::Unauthorized.because(format!("the run began on {}, not here", run.origin)).into());
            }
        }
        let news = News::of(run, situation);
        let kept = news.clone();
        if self.journal.write(move |db| runs::record(db, &kept)).await? {
            self.board.seat(run.id).show(news);
            if situation.custodian != self.name {
                self.note_ending(run);
            }
        }
        if run.verdict().is_none() {
            return Ok(self.cancellation(run)?);
        }
        if let Some((_, letter)) = run.homecoming().filter(|(host, _)| run.parent().is_some() && **host == self.name) {
            self.welcome(letter).await?;
        }
        Ok(None)
    }
}
