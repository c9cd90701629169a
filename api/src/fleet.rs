//! The routes for members and their gossip.

use axum::{Extension, Json, body::Body};
use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use http::Uri;
use wvm_fleet::{GOSSIP_BYTES, Member};
use wvm_protocol::{Host, Hosts, peer::Daemon};
use wvm_types::{Digest, Name, Signed, limits};

use crate::{Caller, Error, Result, Shared, read, read_json};

pub const SMALL_BODY: usize = 16 * limits::KIB;

pub async fn hosts(node: Shared) -> Json<Hosts> {
    let table = node.members().table();
    let host = |member: Member| {
        let is_suspect = table.is_suspect(&member.identity.name);
        Host::new(member, is_suspect)
    };
    Json(Hosts { hosts: table.all().into_iter().map(host).collect() })
}

pub async fn find_copy(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Option<Daemon>>> {
    let other = read_json(body, "the question", limits::KIB).await?;
    Ok(Json(node.members().copies().answer(&caller.identity.name, &other)))
}

pub async fn relayed(node: Shared) -> Json<Vec<Name>> {
    Json(node.members().relayed_hosts())
}

pub async fn take_relayed_news(node: Shared, body: Body) -> Result<()> {
    node.members().take_records(read_json(body, "the records", limits::PAGE_BYTES).await?);
    Ok(())
}

pub async fn gossip(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    node.members().note_call(&caller.identity.name);
    let packet = read(body, "the packet", GOSSIP_BYTES).await?;
    node.members()
        .take_packet(packet)
        .then_some(())
        .ok_or_else(|| Error::busy("gossip is arriving faster than it is read"))
}

pub async fn records(
    node: Shared,
    Extension(caller): Extension<Caller>,
    uri: Uri,
    body: Body,
) -> Result<Json<Vec<(Signed, bool)>>> {
    node.members().note_call(&caller.identity.name);
    let (record, summary): (Signed, Digest) = read_json(body, "the card", SMALL_BODY).await?;
    let checksums = BASE64_URL_SAFE_NO_PAD.decode(uri.query().unwrap_or_default()).map_err(Error::bad)?;
    Ok(Json(node.members().swap_records(record, summary, &checksums)))
}
