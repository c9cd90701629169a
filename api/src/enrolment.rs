//! The routes that issue certificates: invitations, joining, renewals and new labels.

use axum::{Extension, Json, body::Body, extract::Path};
use http::StatusCode;
use tracing::info;
use wvm_fleet::{Authority, Enrolment};
use wvm_node::{Node, Reconfiguration, Settings, TokenError};
use wvm_protocol::{Invite, InviteMany, Invited, Join, Joined, Relabel, Relabelled, Renewed, Token, Tokens, peer};
use wvm_store::{Conflict, Write};
use wvm_types::{Digest, Identity, Name, Span, Time, limits, text::hint};

use crate::{Caller, Error, Result, Shared, fleet::SMALL_BODY, read_json};

const LONGEST_INVITATION: Span = Span::days(30);
/// One for many hosts may be built into the template of machines that come and go.
const LONGEST_TOKEN: Span = Span::days(365);
const PEERS_GIVEN: usize = 8;
/// How long a host may take to put new labels in force.
const RELABELLING: std::time::Duration = std::time::Duration::from_secs(20);

impl From<TokenError> for Error {
    fn from(error: TokenError) -> Self {
        match error {
            TokenError::Refused(why) => Self::new(StatusCode::FORBIDDEN, why),
            TokenError::Failed(why) => why.into(),
        }
    }
}

fn authority(settings: &Settings) -> Result<&Authority> {
    let name = &settings.signer.identity.name;
    settings
        .authority
        .as_deref()
        .ok_or_else(|| Error::busy(format!("{name} enrols nobody: its file has no `authority`")))
}

/// Now, unless that is the very second of a revocation: a certificate's dates are no finer.
fn clear_of_revocation(node: &Node, who: &Enrolment) -> Time {
    node.env().now().max(node.trust().revocations.latest(who.kind, &who.name).unwrap_or_default() + Span::seconds(1))
}

pub async fn renew(node: Shared, Extension(caller): Extension<Caller>) -> Result<Json<Renewed>> {
    let renewed = authority(&node.settings())?.renew(&caller.identity, node.env().now())?;
    info!("renewed the certificate of {renewed}");
    Ok(Json(Renewed { certificate: renewed.certificate.clone() }))
}

pub async fn invite(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Invited>> {
    let Invite { who, lifetime } = read_json(body, "the invitation", SMALL_BODY).await?;
    if !(Span::seconds(1)..=LONGEST_INVITATION).contains(&lifetime) {
        return Err(Error::bad(format!("an invitation lasts from 1s to {LONGEST_INVITATION}")));
    }
    let settings = node.settings();
    let invitation = authority(&settings)?
        .invite(&who, settings.address.clone(), clear_of_revocation(&node, &who), lifetime)
        .map_err(Error::bad)?;
    info!(by = %caller.identity.name, "invited {} {}", who.kind, who.name);
    Ok(Json(Invited {
        token: invitation.to_string(),
        expires: invitation.credentials.signer.identity.not_after,
        id: None,
    }))
}

async fn spend_only_use(node: &Node, invitation: &Identity, key: &[u8]) -> Result<()> {
    // Keyed by the invitation's own key, since one certificate can have more than one encoding.
    let used = format!("invitation/{}", Digest::of(invitation.key.as_bytes()));
    let claim = Write::Claim { key: used, answer: key.to_vec(), keep_until: invitation.not_after + LONGEST_INVITATION };
    // The same key may ask again, in case the answer was lost.
    match node.journal().try_commit(vec![claim]).await? {
        Err(Conflict::Claimed { answer, .. }) if answer != key => {
            Err(Error::new(StatusCode::FORBIDDEN, "this token has been used: run `wvm invite` for another"))
        }
        _ => Ok(()),
    }
}

pub async fn join(
    node: Shared,
    Extension(Caller { identity, address }): Extension<Caller>,
    body: Body,
) -> Result<Json<Joined>> {
    let Join { public_key, name } = read_json(body, "the request", SMALL_BODY).await?;
    let key = public_key[..].try_into().map_err(|_| Error::bad("`public_key` is not an Ed25519 key"))?;
    let mut who = Enrolment::from(&*identity);
    if identity.is_for_many {
        who.name = name.ok_or_else(|| Error::bad("this token is for many hosts: give the `name` to join under"))?;
    } else if name.is_some_and(|name| name != who.name) {
        return Err(Error::new(StatusCode::FORBIDDEN, format!("this token is for {} alone", who.name)));
    }
    let certified = authority(&node.settings())?.certify(&who, &key, clear_of_revocation(&node, &who));
    let certified = certified.map_err(|why| Error::bad(format!("{why:#}")))?;
    match identity.is_for_many {
        true => node.tokens().spend(&identity.name, &who.name, Digest::of(&public_key)).await?,
        false => spend_only_use(&node, &identity, &public_key).await?,
    }
    info!(%address, "enrolled {certified}");
    let others = node
        .members()
        .table()
        .all()
        .into_iter()
        .filter(|it| it.alive && !it.dials_out() && ![node.name(), &who.name].contains(&&it.identity.name));
    let peers =
        [node.settings().address.clone()].into_iter().chain(others.map(|it| it.address)).take(PEERS_GIVEN).collect();
    Ok(Json(Joined { certificate: certified.certificate.clone(), seen_at: address.ip().to_canonical(), peers }))
}

pub async fn invite_many(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Invited>> {
    let InviteMany { names, labels, uses, lifetime, ephemeral } = read_json(body, "the invitation", SMALL_BODY).await?;
    if !(Span::seconds(1)..=LONGEST_TOKEN).contains(&lifetime) || !(1..=limits::TOKEN_USES).contains(&uses) {
        let most = limits::TOKEN_USES;
        return Err(Error::bad(format!("a token lasts from 1s to {LONGEST_TOKEN}, and has from 1 to {most} uses")));
    }
    let id: Name = format!("{:.12}", node.env().new_id()).parse().map_err(Error::bad)?;
    let who = Enrolment { ephemeral, ..Enrolment::host(id.clone(), labels.clone()) };
    let (settings, issued) = (node.settings(), node.env().now());
    let invitation =
        authority(&settings)?.invite_many(&who, settings.address.clone(), issued, lifetime).map_err(Error::bad)?;
    let expires = invitation.credentials.signer.identity.not_after;
    let by = caller.identity.name.clone();
    let token = Token { id, names, labels, ephemeral, uses, used: 0, by, issued, expires, withdrawn: false };
    node.tokens().add(&token).await?;
    info!(by = %token.by, token = %token.id, "invited {uses} hosts called {}", token.names);
    Ok(Json(Invited { token: invitation.to_string(), expires, id: Some(token.id) }))
}

pub async fn tokens(node: Shared) -> Result<Json<Tokens>> {
    Ok(Json(Tokens { tokens: node.tokens().list()? }))
}

pub async fn withdraw(
    node: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Token>> {
    let token = node.tokens().withdraw(&id.parse().map_err(Error::bad)?).await?;
    info!(by = %caller.identity.name, token = %token.id, "withdrew a token");
    Ok(Json(token))
}

/// Certifies a member's own key again, and has that member take the certificate.
pub async fn relabel(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Relabelled>> {
    let Relabel { host, set, remove } = read_json(body, "the labels", SMALL_BODY).await?;
    let settings = node.settings();
    let authority = authority(&settings)?;
    let member = node.members().table().get(&host);
    let member = member.ok_or_else(|| Error::bad(format!("the fleet has no host called {host}")))?;
    if member.flags.incarnation.is_none() {
        return Err(Error::bad(format!("{host} runs wvm 0.1: upgrade it, or invite it again with the new labels")));
    }
    let mut who = Enrolment::from(&*member.identity);
    for key in &remove {
        if who.labels.remove(key).is_none() {
            return Err(Error::bad(format!("{host} has no label `{key}`: {}", hint(key.as_str(), who.labels.keys()))));
        }
    }
    who.labels.extend(set);
    let certified = authority.certify(&who, &member.identity.key, clear_of_revocation(&node, &who));
    let certificate = certified.map_err(Error::bad)?.certificate.clone();
    let taken = match host == *node.name() {
        true => node.reconfigurer().ask(Reconfiguration::Certificate(certificate)).await,
        false => node.peers().ask(&host, peer::NEW_CERTIFICATE.json(&certificate), RELABELLING).await.map(drop),
    };
    let untaken = |why| format!("{host} has not said that it has the new labels, so see `wvm hosts`: {why}");
    taken.map_err(|why| Error::new(StatusCode::BAD_GATEWAY, untaken(why)))?;
    info!(by = %caller.identity.name, %host, "certified new labels");
    Ok(Json(Relabelled { host, labels: who.labels }))
}

pub async fn take_certificate(node: Shared, body: Body) -> Result<()> {
    let certificate = read_json(body, "the certificate", SMALL_BODY).await?;
    node.reconfigurer().ask(Reconfiguration::Certificate(certificate)).await.map_err(Error::bad)
}
