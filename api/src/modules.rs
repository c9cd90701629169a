//! The routes for modules and bundles, by their digests.

use std::{collections::BTreeMap, time::Duration};

use axum::{Extension, Json, body::Body, extract::Path};
use bytes::Bytes;
use http::{StatusCode, Uri};
use wvm_node::{Gathered, QUESTION};
use wvm_protocol::{
    ByHost, Module, ModuleQuery, Modules, Tend, Tended,
    peer::{self, ForOperator},
};
use wvm_registry::Error as ModuleError;
use wvm_types::{Digest, limits};
use wvm_worklet::Refusal;

use crate::{Caller, Error, Node, Result, Shared, check_host, query, read, read_for, read_json};

const CHORE_TIME: Duration = Duration::from_secs(25);

pub async fn get_module(node: Shared, Path(digest): Path<String>, uri: Uri) -> Result<Bytes> {
    let digest = digest.parse().map_err(Error::bad)?;
    let ModuleQuery { fetch, from, length } = query(&uri)?;
    let module = match fetch {
        true => node.modules().fetch(digest, &node.modules().keepers(digest)).await.map_err(|why| why.to_string()),
        false => node.modules().held(digest).await.ok_or_else(|| "it does not have it".into()),
    };
    let module = module.map_err(|why| Error::new(StatusCode::NOT_FOUND, why))?;
    let mut piece = module.slice(from.unwrap_or(0).min(module.len())..);
    piece.truncate(length.unwrap_or(usize::MAX));
    Ok(piece)
}

pub async fn put_module(node: Shared, Path(digest): Path<String>, body: Body) -> Result<()> {
    let digest = digest.parse().map_err(Error::bad)?;
    let bytes =
        read(body, "the module (see `limits.module_size` in the host's file)", node.modules().largest()).await?;
    node.modules().store(digest, bytes).await.map_err(|error| match error {
        ModuleError::Final(why) => wvm_worklet::Reason::Module.because(why).into(),
        ModuleError::Passing(why) => Error::busy(why),
    })
}

pub async fn prefetch(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    let (charter, signer, _) =
        node.runs().verifier().charter(&read_json(body, "the charter", limits::CHARTER_BYTES).await?)?;
    signer.valid_at(node.env().now()).map_err(Refusal::from)?;
    let modules: Vec<Digest> = charter.modules.into_values().collect();
    // Answered at the end, so that the limit on requests bounds this work too.
    super::whole(&node.0.clone(), async move {
        node.modules().prefetch(&modules, std::slice::from_ref(&caller.identity.name)).await;
        anyhow::Ok(())
    })
    .await
}

async fn held_here(node: &Node) -> Vec<Module> {
    let schemas = node.deployments().schemas();
    let bundle = |digest: &Digest| {
        let schema = schemas.iter().find(|schema| schema.listing.digest == *digest)?;
        Some((schema.listing.to_string(), node.schemas().is_compiled(digest)))
    };
    node.modules().list(bundle).await
}

async fn tend_if_wanted(node: &Node, Tend { chore, host }: Tend) -> Option<Tended> {
    if host.is_some_and(|host| host != *node.name()) {
        return None;
    }
    Some(node.modules().tend(chore).await)
}

pub async fn list_here(node: Shared) -> Json<Vec<Module>> {
    Json(held_here(&node).await)
}

pub async fn list(node: Shared) -> Json<Modules> {
    let (here, Gathered { answers, unreachable }) =
        tokio::join!(held_here(&node), node.peers().gather(peer::MODULES, QUESTION));
    let mut all = BTreeMap::<Digest, Module>::new();
    for mut module in answers.into_values().flatten().chain(here) {
        module.holders.extend(all.remove(&module.digest).into_iter().flat_map(|known| known.holders));
        all.insert(module.digest, module);
    }
    all.values_mut().for_each(|module| module.holders.sort_by(|a, b| a.host.cmp(&b.host)));
    Json(Modules { modules: all.into_values().collect(), unreachable })
}

pub async fn tend_here(node: Shared, body: Body) -> Result<Json<Option<Tended>>> {
    Ok(Json(tend_if_wanted(&node, read_for(&node, body).await?.1).await))
}

pub async fn tend(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<ByHost<Tended>>> {
    let tend: Tend = read_json(body, "the request", limits::KIB).await?;
    check_host(&node, tend.host.as_ref())?;
    let (here, Gathered { answers, unreachable }) = tokio::join!(
        tend_if_wanted(&node, tend.clone()),
        node.peers().gather(peer::TEND_MODULES.json(&ForOperator::new(&caller.identity, &tend)), CHORE_TIME),
    );
    let mut hosts: Vec<Tended> = answers.into_values().chain([here]).flatten().collect();
    hosts.sort_by(|a, b| a.host.cmp(&b.host));
    Ok(Json(ByHost { hosts, unreachable }))
}
