//! Tokens that enrol many hosts. The host that issues one counts its uses, so it is good on that host alone.

use std::sync::Arc;

use anyhow::Result;
use wvm_fleet::Membership;
use wvm_protocol::{Token, routes};
use wvm_store::Write;
use wvm_types::{Blob, Digest, Kind, Name, Span, Time, Trust, limits, to_json};
use wvm_worklet::topics::{RecordChange, TopicRecord};

use crate::{Basics, Env, Journal, Peers, QUESTION};

const TOKENS: &str = "tokens";
/// One record for each use, under the token's id, the host's name and its key.
const USES: &str = "token-uses";
/// The key that each name was last given to, until that host has had the time to start.
const RESERVED: &str = "reserved-names";
const TIME_TO_START: Span = Span::minutes(10);

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

pub struct Tokens {
    env: Arc<Env>,
    /// This host.
    name: Name,
    trust: Arc<Trust>,
    journal: Arc<Journal>,
    members: Arc<Membership>,
    peers: Arc<Peers>,
    /// Held from the reading of a token to the commit that changes it.
    turn: tokio::sync::Mutex<()>,
}

fn put(topic: &str, key: String, body: Vec<u8>, keep_until: Time) -> Write {
    Write::ChangeRecords(RecordChange::Put(TopicRecord { topic: topic.into(), key, body, keep_until }))
}

impl Tokens {
    pub(crate) fn new(basics: &Basics) -> Self {
        Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            trust: basics.trust.clone(),
            journal: basics.journal.clone(),
            members: basics.members.clone(),
            peers: basics.peers.clone(),
            turn: Default::default(),
        }
    }

    /// The bodies of a topic's records under a prefix.
    fn read(&self, topic: &str, prefix: &str) -> Result<Vec<Blob>> {
        let records = self.journal.read(|journal| journal.live_records(topic, prefix, self.env.now()))?;
        Ok(records.into_iter().map(|(_, _, body)| body).collect())
    }

    fn save(token: &Token) -> Write {
        put(TOKENS, token.id.to_string(), to_json(token), token.expires)
    }

    /// Those that have not expired.
    pub fn list(&self) -> Result<Vec<Token>> {
        self.read(TOKENS, "")?.iter().map(|json| Ok(serde_json::from_slice(json)?)).collect()
    }

    fn get(&self, id: &Name) -> Result<Token, TokenError> {
        let token = self.list()?.into_iter().find(|token| token.id == *id);
        token.ok_or_else(|| TokenError::Refused(format!("{} has no token {id}: `wvm tokens` lists them", self.name)))
    }

    pub async fn add(&self, token: &Token) -> Result<(), TokenError> {
        let _turn = self.turn.lock().await;
        if self.list()?.len() >= limits::TOKENS {
            return Err(TokenError::Refused(format!(
                "a host keeps at most {} tokens, until they expire",
                limits::TOKENS
            )));
        }
        self.journal.commit(vec![Self::save(token)]).await?;
        Ok(())
    }

    pub async fn withdraw(&self, id: &Name) -> Result<Token, TokenError> {
        let _turn = self.turn.lock().await;
        let token = Token { withdrawn: true, ..self.get(id)? };
        self.journal.commit(vec![Self::save(&token)]).await?;
        Ok(token)
    }

    /// Counts a use of a token, unless this key has made that use already and its answer was lost.
    pub async fn spend(&self, id: &Name, host: &Name, key: Digest) -> Result<(), TokenError> {
        // A member that is believed to be down may have just come back.
        let answers = self.members.get(host).is_some() && self.peers.ask(host, routes::PING, QUESTION).await.is_ok();
        let _turn = self.turn.lock().await;
        let mut token = self.get(id)?;
        let this_use = format!("{id} {host} {key}");
        let is_repeat = !self.read(USES, &this_use)?.is_empty();
        let is_revoked = |kind, name| self.trust.revocations.latest(kind, name).is_some_and(|at| at >= token.issued);
        let member = self.members.get(host);
        let members_key = member.as_ref().map(|member| Digest::of(member.identity.key.as_bytes()));
        let is_anothers = |reserved: &Blob| [key].iter().chain(&members_key).all(|it| it.as_bytes() != &reserved[..]);
        let is_reserved = self.read(RESERVED, &format!("{host} "))?.iter().any(is_anothers);
        let is_as_it_joined =
            member.as_ref().is_none_or(|it| members_key == Some(key) && it.identity.labels == token.labels);
        let why = match member {
            _ if token.withdrawn => "has been withdrawn".into(),
            _ if is_revoked(Kind::Operator, &token.by) => format!("was issued by {}, who has been revoked", token.by),
            _ if !token.names.matches(host) => {
                format!("is for the names `{}`, and not for {host}: give --name", token.names)
            }
            _ if is_revoked(Kind::Host, host) => format!("cannot enrol {host}, which has been revoked since"),
            _ if is_repeat && is_as_it_joined && !is_reserved => return Ok(()),
            _ if token.used >= token.uses => format!("is spent: it has enrolled {} hosts", token.uses),
            Some(member) if member.alive || answers => {
                format!("cannot enrol {host}, since a live member has that name")
            }
            Some(member) if member.identity.labels != token.labels => {
                format!("cannot take the place of {host}, which has other labels")
            }
            _ if is_reserved => {
                format!("cannot enrol {host}, since another machine has just joined under that name")
            }
            _ => {
                token.used += 1;
                let reserve =
                    put(RESERVED, format!("{host} "), key.as_bytes().to_vec(), self.env.now() + TIME_TO_START);
                self.journal
                    .commit(vec![Self::save(&token), put(USES, this_use, Vec::new(), token.expires), reserve])
                    .await?;
                return Ok(());
            }
        };
        Err(TokenError::Refused(format!("token {id} {why}")))
    }
}
