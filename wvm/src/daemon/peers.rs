//! Requests to other hosts, by name.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt as _, future::ready, stream};
use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use wvm_fleet::{Link, LinkError, Member, Reply};
use wvm_types::{Identity, Name, text::clip, to_json};

use super::Node;
use crate::protocol::Problem;

/// How long a question may take, when there are other hosts to ask or a person is waiting.
pub const QUESTION: Duration = Duration::from_secs(3);
/// How long a request may take that moves a module or ends in a commit.
pub const TRANSFER: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 64;
const TELL_AGAIN: Duration = Duration::from_secs(3);
const KEEP_TELLING: Duration = Duration::from_secs(3600);

impl Node {
    /// The other members that are believed to be up.
    pub fn live_others(&self) -> Vec<Name> {
        let others = self.members.all().into_iter().filter(|it| it.alive && it.identity.name != self.name);
        others.map(|it| it.identity.name.clone()).collect()
    }

    fn member(&self, host: &Name) -> Result<Member, LinkError> {
        self.members.get(host).ok_or_else(|| LinkError::NotSent("the fleet has no host of that name".into()))
    }

    async fn link(&self, host: &Name) -> Result<Link, LinkError> {
        self.links.to_member(&self.member(host)?).await
    }

    /// A link for a request whose arrival must not be left in doubt.
    pub async fn live_link(&self, host: &Name) -> Result<Link, LinkError> {
        Box::pin(self.links.to_live_member(&self.member(host)?)).await
    }

    pub async fn request(
        &self,
        host: &Name,
        method: Method,
        path: &str,
        body: Bytes,
        limit: Duration,
    ) -> Result<Reply, LinkError> {
        self.link(host).await?.request(method, path, body, limit).await
    }

    /// The body of a successful answer.
    pub async fn ask(&self, host: &Name, path: &str, body: Option<Bytes>, limit: Duration) -> Result<Bytes, String> {
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let reply = self
            .request(host, method, path, body.unwrap_or_default(), limit)
            .await
            .map_err(|error| error.to_string())?;
        if reply.status.is_success() { Ok(reply.body) } else { Err(complaint(&reply)) }
    }

    /// Asks every other member. Those believed down are asked too, since they may have just come back.
    pub async fn ask_all(
        &self,
        path: &str,
        body: Option<Bytes>,
        limit: Duration,
    ) -> Vec<(Name, Result<Bytes, String>)> {
        const BELIEVED_DOWN: Duration = Duration::from_millis(300);
        let others = self.members.all().into_iter().filter(|member| member.identity.name != self.name);
        let answers = stream::iter(others.collect::<Vec<_>>()).map(|member| {
            let (host, body) = (member.identity.name.clone(), body.clone());
            async move {
                if !member.alive && tokio::time::timeout(BELIEVED_DOWN, self.link(&host)).await.is_err() {
                    return (host, Err("it is down".to_owned()));
                }
                let answer = self.ask(&host, path, body, limit).await;
                (host, answer)
            }
        });
        let mut answers: Vec<_> = answers.buffer_unordered(AT_ONCE).collect().await;
        answers.sort_by(|a, b| a.0.cmp(&b.0));
        answers
    }

    /// Tells every other member, and gives those that are cut off. For a while it goes on telling them.
    pub async fn tell_all(self: Arc<Self>, path: &'static str, body: Bytes) -> Vec<Name> {
        let answers = self.ask_all(path, Some(body.clone()), QUESTION).await;
        let unreachable: Vec<Name> =
            answers.into_iter().filter(|(_, answer)| answer.is_err()).map(|(host, _)| host).collect();
        let mut untold = unreachable.clone();
        self.clone().tasks.spawn(
            "telling hosts again",
            tokio::time::timeout(KEEP_TELLING, async move {
                while !untold.is_empty() {
                    tokio::time::sleep(TELL_AGAIN).await;
                    let again =
                        async |host| self.ask(&host, path, Some(body.clone()), QUESTION).await.err().map(|_| host);
                    untold =
                        stream::iter(untold).map(again).buffer_unordered(AT_ONCE).filter_map(ready).collect().await;
                }
            }),
        );
        unreachable
    }

    /// What each other member has at `path`, and the members that did not say.
    pub async fn gather<T: DeserializeOwned>(&self, path: &str) -> (Vec<(Name, T)>, Vec<Name>) {
        self.gather_with(path, None, QUESTION).await
    }

    pub async fn gather_with<T: DeserializeOwned>(
        &self,
        path: &str,
        body: Option<Bytes>,
        limit: Duration,
    ) -> (Vec<(Name, T)>, Vec<Name>) {
        sort(self.ask_all(path, body, limit).await)
    }

    /// The same for a question on an operator's behalf, since each host has its own grants.
    pub async fn gather_for<T: DeserializeOwned>(
        &self,
        (operator, question): (&Identity, &impl Serialize),
        path: &str,
        limit: Duration,
    ) -> (Vec<T>, Vec<Name>) {
        let (answers, unreachable) =
            sort(self.ask_all(path, Some(to_json(&(&operator.certificate, question)).into()), limit).await);
        (answers.into_iter().map(|(_, answer)| answer).collect(), unreachable)
    }
}

fn sort<T: DeserializeOwned>(replies: Vec<(Name, Result<Bytes, String>)>) -> (Vec<(Name, T)>, Vec<Name>) {
    let (mut answers, mut unreachable) = (Vec::new(), Vec::new());
    for (host, reply) in replies {
        match reply.ok().and_then(|body| serde_json::from_slice(&body).ok()) {
            Some(value) => answers.push((host, value)),
            None => unreachable.push(host),
        }
    }
    (answers, unreachable)
}

/// What an answer that is not 2xx says.
pub fn complaint(reply: &Reply) -> String {
    serde_json::from_slice::<Problem>(&reply.body).map_or_else(
        |_| format!("it answered {}: {}", reply.status, clip(&String::from_utf8_lossy(&reply.body), 200)),
        |problem| problem.error,
    )
}
