//! `names`: a junction looks at a name in the tree, or makes a query beneath it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Fault, Found, Query, limits};

use crate::{Adapter, Operation, Resource, operation::Call, work::Work};

pub fn adapter() -> Adapter {
    let operations = vec![Operation::read("list", list), Operation::right("bind", "bind a name with `wvm bind`")];
    Adapter::new("names", Resource::Path, operations).of_the_daemon()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Lookup {
    /// A query beneath the capability's name. The default is that name.
    query: Option<Query>,
}

#[derive(Serialize, JsonSchema)]
struct Names {
    ok: bool,
    names: Vec<Found>,
    truncated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

fn list(call: &Call<'_>, Lookup { query }: Lookup) -> Result<Work<Names>, Fault> {
    let name = call.capability.name().map_err(Fault::Failed)?;
    let query = query.unwrap_or(name.clone().into());
    if !query.stem().0.starts_with(&name.0) {
        return Err(Fault::Denied(format!("`{}` does not list {query}", call.capability)));
    }
    let answer = match call.caller.daemon.list_names(&query) {
        Ok(mut names) => {
            let truncated = names.len() > limits::PAGE;
            names.truncate(limits::PAGE);
            Names { ok: true, names, truncated, error: None }
        }
        Err(why) => Names { ok: false, names: Vec::new(), truncated: false, error: Some(why) },
    };
    Ok(Work::new(async { Ok(answer) }))
}
