//! `rules`: a step or a probe fires a rule of its host that has `from = "junctions"`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Fault, RunId};

use crate::{Adapter, Operation, Resource, failed, operation::Call, work::Work};

pub fn adapter() -> Adapter {
    let dry_run = |_: &Launch| Launched { ok: true, run: None, error: None };
    let launch = Operation::change("launch", launch, dry_run).open_to_probes();
    Adapter::new("rules", Resource::Path, vec![launch]).of_the_daemon()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Launch {
    /// The data of the event that the rule sees.
    #[serde(default)]
    data: Value,
}

#[derive(Serialize, JsonSchema)]
struct Launched {
    ok: bool,
    run: Option<RunId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

fn launch(call: &Call<'_>, Launch { data }: Launch) -> Result<Work<Launched>, Fault> {
    let (_, [rule]) = call.capability.resource() else {
        return Err(failed("write it as `rules.launch:GAUGE/RULE`"));
    };
    let firing = call.caller.daemon.launch_rule(call.resource_name()?, rule.parse().map_err(Fault::Failed)?, data)?;
    Ok(Work::new(async move {
        Ok(match firing.await? {
            Ok(run) => Launched { ok: true, run, error: None },
            Err(why) => Launched { ok: false, run: None, error: Some(why) },
        })
    }))
}
