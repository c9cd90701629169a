//! Requests to other hosts, by name.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt as _, stream};
use rand::seq::SliceRandom as _;
use wvm_fleet::{LinkError, Member, Membership, Reply};
use wvm_protocol::{Answer, Request, complaint};
use wvm_types::Name;

use crate::{Connection, Env, Transport};

/// How long a question may take, when there are other hosts to ask or a person is waiting.
pub const QUESTION: Duration = Duration::from_secs(3);
/// How long a request may stand still that moves a module or ends in a commit.
pub const TRANSFER: Duration = Duration::from_secs(60);
/// How long a member that is believed to be down is given to take a connection.
const BELIEVED_DOWN: Duration = Duration::from_millis(300);
const AT_ONCE: usize = 64;

/// What the other members answered, and those that did not.
pub struct Gathered<A> {
    pub answers: BTreeMap<Name, A>,
    pub unreachable: Vec<Name>,
}

pub struct Peers {
    env: Arc<Env>,
    /// This host.
    name: Name,
    members: Arc<Membership>,
    transport: Arc<dyn Transport>,
}

impl Peers {
    pub(crate) fn new(env: Arc<Env>, name: Name, members: Arc<Membership>, transport: Arc<dyn Transport>) -> Arc<Self> {
        Arc::new(Self { env, name, members, transport })
    }

    /// Up to `count` of [`Peers::live_others`], in a random order. A host that dials out has its relays first, since it has
    /// connections to those anyway.
    pub fn sample(&self, count: usize) -> Vec<Name> {
        let mut others = self.live_members();
        self.env.with_rng(|rng| others.shuffle(rng));
        if let Some(me) = self.members.get(&self.name).filter(Member::dials_out) {
            let relays = me.relays();
            others.sort_by_key(|it| relays.iter().position(|relay| *relay == it.address).unwrap_or(usize::MAX));
        }
        others.iter().take(count).map(|it| it.identity.name.clone()).collect()
    }

    /// The other members that listen and are believed to be up.
    pub fn live_others(&self) -> Vec<Name> {
        self.live_members().iter().map(|it| it.identity.name.clone()).collect()
    }

    fn live_members(&self) -> Vec<Member> {
        let mut others = self.members.all();
        others.retain(|it| it.alive && !it.dials_out() && it.identity.name != self.name);
        others
    }

    /// Whether this host dials out.
    pub fn is_relayed(&self) -> bool {
        self.members.get(&self.name).is_some_and(|me| me.dials_out())
    }

    fn member(&self, host: &Name) -> Result<Member, LinkError> {
        self.members.get(host).ok_or_else(|| LinkError::NotSent("the fleet has no host of that name".into()))
    }

    async fn connect(&self, host: &Name) -> Result<Box<dyn Connection>, LinkError> {
        self.transport.connect(&self.member(host)?).await
    }

    /// A connection for a request whose arrival must not be left in doubt.
    pub async fn connect_live(&self, host: &Name) -> Result<Box<dyn Connection>, LinkError> {
        self.transport.connect_live(&self.member(host)?).await
    }

    /// Whether [`Peers::connect_live`] would end at once.
    pub fn is_live(&self, host: &Name) -> bool {
        self.members.get(host).is_some_and(|member| self.transport.is_live(&member))
    }

    /// Sends a request for a caller who must tell the kinds of failure apart.
    pub async fn request<A>(&self, host: &Name, request: Request<A>, limit: Duration) -> Result<Reply, LinkError> {
        self.connect(host).await?.send(request, limit).await
    }

    /// A host's answer, or in words why there is none.
    pub async fn ask<A: Answer>(&self, host: &Name, request: Request<A>, limit: Duration) -> Result<A, String> {
        let reply = self.request(host, request, limit).await.map_err(|error| error.to_string())?;
        if !reply.status.is_success() {
            return Err(complaint(&reply));
        }
        A::decode(reply.body).map_err(|why| format!("its answer cannot be read: {why}"))
    }

    pub async fn ask_all<A: Answer>(&self, request: Request<A>, limit: Duration) -> BTreeMap<Name, Result<A, String>> {
        self.ask_each(|_| true, request, limit).await
    }

    /// Asks each other member that is chosen. Those believed down are asked too, since they may have just come back.
    async fn ask_each<A: Answer>(
        &self,
        is_chosen: impl Fn(&Member) -> bool,
        request: Request<A>,
        limit: Duration,
    ) -> BTreeMap<Name, Result<A, String>> {
        let mut others = self.members.all();
        others.retain(|member| member.identity.name != self.name && is_chosen(member));
        let answers = stream::iter(others).map(|member| {
            let host = member.identity.name.clone();
            let request = request.clone();
            async move {
                if !member.alive && tokio::time::timeout(BELIEVED_DOWN, self.connect(&host)).await.is_err() {
                    return (host, Err("it is down".to_owned()));
                }
                let answer = self.ask(&host, request, limit).await;
                (host, answer)
            }
        });
        answers.buffer_unordered(AT_ONCE).collect().await
    }

    pub async fn gather<A: Answer>(&self, request: Request<A>, limit: Duration) -> Gathered<A> {
        self.gather_from(|_| true, request, limit).await
    }

    pub async fn gather_from<A: Answer>(
        &self,
        is_chosen: impl Fn(&Member) -> bool,
        request: Request<A>,
        limit: Duration,
    ) -> Gathered<A> {
        let mut gathered = Gathered { answers: BTreeMap::new(), unreachable: Vec::new() };
        for (host, answer) in self.ask_each(is_chosen, request, limit).await {
            match answer {
                Ok(answer) => drop(gathered.answers.insert(host, answer)),
                Err(_) => gathered.unreachable.push(host),
            }
        }
        gathered
    }
}
