//! `resident` and `route`: a junction asks to move its own resident, or to edit its own route.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use wvm_types::{Edit, Fault, Name, limits};

use super::Attempt;
use crate::{
    Adapter, Operation, Resource,
    operation::{DONE, Done},
};

pub fn resident_adapter() -> Adapter {
    Adapter::new("resident", Resource::None, vec![Operation::on_attempt("move", move_to)]).of_the_daemon()
}

pub fn route_adapter() -> Adapter {
    Adapter::new("route", Resource::None, vec![Operation::on_attempt("edit", edit)]).of_the_daemon()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Destination {
    to: Name,
}

fn move_to(attempt: &mut dyn Attempt, Destination { to }: Destination) -> Result<Done, Fault> {
    attempt.move_to(to).map(|()| DONE)
}

fn edit(attempt: &mut dyn Attempt, edit: Edit) -> Result<Done, Fault> {
    limits::check_json("the edit", &json!(edit), limits::DECISION_BYTES).map_err(Fault::Failed)?;
    attempt.edit_route(edit).map(|()| DONE)
}
