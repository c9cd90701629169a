//! The routes that say what hosts allow, and what has been applied.

use axum::{Extension, Json, body::Body};
use wvm_fleet::Member;
use wvm_node::{Gathered, Node, QUESTION};
use wvm_protocol::{AppliedDocuments, ByHost, GrantQuestion, HostGrants, peer};
use wvm_types::limits;

use crate::{Caller, Error, Result, Shared, read_json};

async fn read_question(body: Body) -> Result<GrantQuestion> {
    let question: GrantQuestion = read_json(body, "the question", limits::MIB).await?;
    if question.needs.len() > limits::NEEDS_ASKED {
        return Err(Error::bad(format!("a question has at most {} `needs`", limits::NEEDS_ASKED)));
    }
    Ok(question)
}

fn answer(node: &Node, question: &GrantQuestion) -> Result<HostGrants> {
    let operator = node.trust().identify(question.operator.as_deref().unwrap_or_default()).map_err(Error::bad)?;
    let machine = node.settings().machine.clone();
    let denial = |need| Some((format!("{need}"), machine.permits(&operator, need).err()?.to_string()));
    Ok(HostGrants {
        host: node.name().clone(),
        granted: machine.granted_to(&operator),
        defined: machine.defined(),
        denied: question.needs.iter().filter_map(denial).collect(),
        policies: node.deployments().policy_statuses(),
    })
}

pub async fn here(node: Shared, body: Body) -> Result<Json<HostGrants>> {
    answer(&node, &read_question(body).await?).map(Json)
}

pub async fn list(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<ByHost<HostGrants>>> {
    let mut question = read_question(body).await?;
    question.operator.get_or_insert_with(|| caller.identity.certificate.clone());
    let here = question.on.matches(&node.settings().signer.identity).then(|| answer(&node, &question)).transpose()?;
    let is_chosen = |member: &Member| question.on.matches(&member.identity);
    let Gathered { answers, unreachable } =
        node.peers().gather_from(is_chosen, peer::GRANTS.json(&question), QUESTION).await;
    let mut hosts = Vec::from_iter(answers.into_values().chain(here));
    hosts.sort_by(|a, b| a.host.cmp(&b.host));
    Ok(Json(ByHost { hosts, unreachable }))
}

pub async fn applied(node: Shared) -> Json<AppliedDocuments> {
    Json(AppliedDocuments { documents: node.deployments().applied() })
}
