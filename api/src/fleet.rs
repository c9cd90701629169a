//! The routes for members and enrolment.

use axum::{Extension, Json, body::Body};
use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{StatusCode, Uri};
use tracing::info;
use wvm_fleet::{Authority, Enrolment, GOSSIP_BYTES, Member};
use wvm_protocol::{Host, Hosts, Invite, Invited, Join, Joined, Renewed, peer::Daemon};
use wvm_store::{Conflict, Write};
use wvm_types::{Digest, Signed, Span, Time, limits};

use crate::{Caller, Error, Result, Shared, read, read_json};
use wvm_node::{Node, Settings};

const LONGEST_INVITATION: Span = Span::days(30);
const PEERS_GIVEN: usize = 8;
const SMALL_BODY: usize = 16 * limits::KIB;

pub async fn hosts(node: Shared) -> Json<Hosts> {
    let table = node.members().table();
    let host = |member: Member| {
        let is_suspect = table.is_suspect(&member.identity.name);
        Host::new(member, is_suspect)
    };
    Json(Hosts { hosts: table.all().into_iter().map(host).collect() })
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
    Ok(Json(Invited { token: invitation.to_string(), expires: invitation.credentials.signer.identity.not_after }))
}

pub async fn join(
    node: Shared,
    Extension(Caller { identity, address }): Extension<Caller>,
    body: Body,
) -> Result<Json<Joined>> {
    let Join { public_key } = read_json(body, "the request", SMALL_BODY).await?;
    let key = public_key[..].try_into().map_err(|_| Error::bad("`public_key` is not an Ed25519 key"))?;
    let who = Enrolment::from(&*identity);
    let certified = authority(&node.settings())?.certify(&who, &key, clear_of_revocation(&node, &who))?;
    // Keyed by the invitation's own key, since one certificate can have more than one encoding.
    let (used, keep_until) =
        (format!("invitation/{}", Digest::of(identity.key.as_bytes())), identity.not_after + LONGEST_INVITATION);
    let claimed =
        node.journal().try_commit(vec![Write::Claim { key: used, answer: public_key.to_vec(), keep_until }]).await?;
    // The same key may ask again, in case the answer was lost.
    if matches!(claimed, Err(Conflict::Claimed { answer, .. }) if answer != key.as_bytes()) {
        return Err(Error::new(StatusCode::FORBIDDEN, "this token has been used: run `wvm invite` for another"));
    }
    info!(%address, "enrolled {certified}");
    let others = node
        .members()
        .table()
        .all()
        .into_iter()
        .filter(|it| it.alive && ![node.name(), &identity.name].contains(&&it.identity.name));
    let peers =
        [node.settings().address.clone()].into_iter().chain(others.map(|it| it.address)).take(PEERS_GIVEN).collect();
    Ok(Json(Joined { certificate: certified.certificate.clone(), seen_at: address.ip().to_canonical(), peers }))
}

pub async fn find_copy(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Option<Daemon>>> {
    let other = read_json(body, "the question", limits::KIB).await?;
    Ok(Json(node.members().copies().answer(&caller.identity.name, &other)))
}

pub async fn gossip(node: Shared, body: Body) -> Result<()> {
    let packet = read(body, "the packet", GOSSIP_BYTES).await?;
    node.members()
        .take_packet(packet)
        .then_some(())
        .ok_or_else(|| Error::busy("gossip is arriving faster than it is read"))
}

pub async fn records(node: Shared, uri: Uri, body: Body) -> Result<Json<Vec<(Signed, bool)>>> {
    let (record, summary): (Signed, Digest) = read_json(body, "the card", SMALL_BODY).await?;
    let checksums = BASE64_URL_SAFE_NO_PAD.decode(uri.query().unwrap_or_default()).map_err(Error::bad)?;
    Ok(Json(node.members().swap_records(record, summary, &checksums)))
}
