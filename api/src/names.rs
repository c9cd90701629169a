//! The routes for the name tree, and for mirrors of stores.

use axum::{Extension, Json, body::Body};
use http::{StatusCode, Uri};
use wvm_protocol::{Listed, NameQuery, Spread, peer::MirroredChange};
use wvm_types::{Digest, Span, limits, to_json};

use crate::{Caller, Error, Result, Shared, query, read_json, whole};

const LONGEST_WAIT: Span = Span::minutes(5);

pub async fn list(node: Shared, uri: Uri) -> Result<Json<Listed>> {
    let (NameQuery { query, after, wait }, mut changes) = (query(&uri)?, node.names().changes());
    let until = tokio::time::Instant::now() + wait.min(LONGEST_WAIT).duration();
    loop {
        let found = node.names().list(&query);
        let json = to_json(&found);
        limits::check_size("what the query finds", json.len(), 2 * limits::PAGE_BYTES).map_err(Error::bad)?;
        let version = Digest::of(&json);
        if after != Some(version) || tokio::time::timeout_at(until, changes.changed()).await.is_err() {
            return Ok(Json(Listed {
                error: found.as_ref().err().cloned(),
                names: found.unwrap_or_default(),
                version,
            }));
        }
    }
}

pub async fn bind(node: Shared, body: Body) -> Result<Json<Spread>> {
    whole(&node, node.names().clone().bind(read_json(body, "the bindings", limits::PAGE_BYTES).await?)).await.map(Json)
}

pub async fn swap(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Vec<MirroredChange>>> {
    let swap = read_json(body, "the changes", limits::MIB).await?;
    whole(&node.0.clone(), async move { node.tuple_stores().swap(&caller.identity, swap).await })
        .await?
        .map(Json)
        .map_err(|why| Error::new(StatusCode::FORBIDDEN, why))
}
