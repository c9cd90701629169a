use serde::{Deserialize, Serialize};
use wvm::{Context, Result};

/// The step's `with`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Greet {
    greeting: String,
}

/// The step's `output`.
#[derive(Serialize)]
struct Greeting {
    message: String,
    cpus: u32,
}

#[wvm::junction]
fn greet(ctx: &mut Context, args: Greet) -> Result<Greeting> {
    let facts = ctx.host().facts()?;
    ctx.set("last_seen", &facts.name)?;
    Ok(Greeting { message: format!("{} from {}", args.greeting, facts.name), cpus: facts.cpus })
}
