//! `invite`, `tokens` and `label`: what an administrator asks of a host that has the CA's key.

use std::str::FromStr;

use anstream::{eprintln, println};
use anyhow::{Context as _, Result, bail, ensure};
use clap::{Args, Subcommand};
use futures_util::future::join_all;
use serde_json::json;
use wvm_fleet::Enrolment;
use wvm_protocol::{self as protocol, Host, InviteMany, Invited, Relabel, Token, routes};
use wvm_types::{Kind, Name, Span, text::join};

use super::{Exit, Remote, paint, pair};
use crate::{config::HostFile, operator::Operator};

#[derive(Args)]
pub struct Invite {
    /// The name of the host or the operator, or with --uses a pattern of hosts' names such as 'web-*'
    name: String,
    /// Make a token for this many hosts, which can be listed and withdrawn
    #[arg(long, value_name = "COUNT", conflicts_with = "operator")]
    uses: Option<u32>,
    /// A label to certify for the host
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = pair::<Name, Name>, conflicts_with = "operator")]
    labels: Vec<(Name, Name)>,
    /// Have the fleet forget the host once it has been down for this long
    #[arg(long, value_name = "DURATION", conflicts_with = "operator")]
    ephemeral: Option<Span>,
    /// Invite an operator, not a host
    #[arg(long)]
    operator: bool,
    /// A role of the operator: a name for grants, or `viewer`, `runner`, `approver` or `admin`
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<Name>,
    /// How long the token can be used
    #[arg(long, default_value = "1h", value_name = "DURATION")]
    expires: Span,
    #[command(flatten)]
    remote: Remote,
}

impl Invite {
    pub(super) async fn main(self) -> Result<Exit> {
        let Self { name, uses, labels, ephemeral, operator: is_operator, roles, expires: lifetime, remote } = self;
        ensure!(is_operator || roles.is_empty(), "only operators have roles: add --operator");
        let labels = labels.into_iter().collect();
        let request = match uses {
            Some(uses) => {
                let names = name.parse().map_err(anyhow::Error::msg)?;
                routes::INVITE_MANY.json(&InviteMany { names, labels, uses, lifetime, ephemeral })
            }
            None => {
                ensure!(!name.contains('*'), "a token for a pattern of names is for hosts, and takes --uses");
                let name = name.parse().map_err(anyhow::Error::msg)?;
                let who = match is_operator {
                    true => Enrolment::operator(name, roles),
                    false => Enrolment { ephemeral, ..Enrolment::host(name, labels) },
                };
                routes::INVITE.json(&protocol::Invite { who, lifetime })
            }
        };
        let operator = remote.operator().await?;
        let kind = if is_operator { Kind::Operator } else { Kind::Host };
        if remote.via.is_none()
            && operator.hosts().await?.hosts.iter().any(|host| kind == Kind::Host && host.name.as_str() == name)
            && uses.is_none()
        {
            paint::warn(format_args!("the fleet has a host called {name}: this token is for renewing or replacing it"));
        }
        remote.output.show(&operator.call(request).await?, |Invited { token, expires, id }| {
            match id.as_ref().zip(uses) {
                Some((id, uses)) => eprintln!(
                    "Token {id} enrols up to {uses} hosts called {name}, until {expires}. Give it to `wvm join` on each."
                ),
                None => eprintln!("This token enrols {name} once, until {expires}. Give it to `wvm join` there."),
            }
            println!("{token}");
        })
    }
}

#[derive(Args)]
pub struct Tokens {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Action {
    /// Let no further host join with a token; those that have joined stay
    Withdraw { id: Name },
}

/// The tokens of each host that enrols, and the hosts among those that do not answer.
async fn find_tokens(operator: &Operator) -> Result<(Vec<(Token, String)>, Vec<Name>)> {
    let mut issuers = operator.hosts().await?.hosts;
    issuers.retain(|host| host.enrols);
    let answers = join_all(issuers.iter().map(|host| operator.call_at(&host.address, routes::TOKENS))).await;
    let (mut tokens, mut unreachable) = (Vec::new(), Vec::new());
    for (Host { name, address, .. }, answer) in issuers.into_iter().zip(answers) {
        match answer {
            Ok(listed) => tokens.extend(listed.tokens.into_iter().map(|token| (token, address.clone()))),
            // A host of release 0.1 has none.
            Err(why) if why.is_not_found() => {}
            Err(why @ crate::operator::Trouble::Refused(..)) => bail!(why),
            Err(_) => unreachable.push(name),
        }
    }
    tokens.sort_by_key(|(token, _)| token.issued);
    Ok((tokens, unreachable))
}

fn row(token: &Token) -> [String; 6] {
    let state = match token.ephemeral {
        _ if token.withdrawn => "withdrawn".into(),
        _ if token.used >= token.uses => "spent".into(),
        Some(span) => format!("until {}, for hosts that are ephemeral after {span}", token.expires),
        None => format!("until {}", token.expires),
    };
    let (labels, used) = (HostFile::describe_labels(&token.labels), format!("{} of {}", token.used, token.uses));
    [token.id.to_string(), token.names.to_string(), labels, used, token.by.to_string(), state]
}

impl Tokens {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let (tokens, unreachable) = find_tokens(&operator).await?;
        if let Some(Action::Withdraw { id }) = self.action {
            let (_, issuer) =
                tokens.iter().find(|(token, _)| token.id == id).with_context(|| match &unreachable[..] {
                    [] => format!("there is no token {id}: `wvm tokens` lists them"),
                    hosts => {
                        format!("no host that answers has the token {id}, so ask again when {} does", join(hosts, ", "))
                    }
                })?;
            let token = operator.call_at(issuer, routes::WITHDRAW_TOKEN.at(&id)).await?;
            return self.remote.output.show(&token, |_| {
                println!("Withdrew token {id}, which had enrolled {} of {}.", token.used, token.uses)
            });
        }
        let tokens = Vec::from_iter(tokens.iter().map(|(token, _)| token));
        self.remote.output.show(&json!({"tokens": tokens, "unreachable": unreachable}), |_| {
            paint::warn_unreachable(&unreachable);
            match tokens.is_empty() {
                true => println!("No tokens for many hosts are known."),
                false => {
                    paint::table(["ID", "NAMES", "LABELS", "USED", "BY", "STATE"], tokens.iter().copied().map(row))
                }
            }
        })
    }
}

#[derive(Clone)]
enum LabelChange {
    Set(Name, Name),
    Remove(Name),
}

impl FromStr for LabelChange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_suffix('-').filter(|key| !key.contains('=')) {
            Some(key) => key.parse().map(Self::Remove),
            None => pair(text).map(|(key, value)| Self::Set(key, value)),
        }
    }
}

#[derive(Args)]
pub struct Label {
    host: Name,
    /// KEY=VALUE sets a label, and KEY- removes one; the others stay
    #[arg(required = true, value_name = "CHANGE")]
    changes: Vec<LabelChange>,
    #[command(flatten)]
    remote: Remote,
}

impl Label {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        super::operation::check_host(&operator, &self.host).await?;
        let mut request = Relabel { host: self.host, set: Default::default(), remove: Vec::new() };
        for change in self.changes {
            match change {
                LabelChange::Set(key, value) => drop(request.set.insert(key, value)),
                LabelChange::Remove(key) => request.remove.push(key),
            }
        }
        self.remote.output.show(&operator.call(routes::RELABEL.json(&request)).await?, |done| {
            println!("{} now has the labels [{}].", done.host, HostFile::describe_labels(&done.labels));
        })
    }
}
