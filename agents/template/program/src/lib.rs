use serde::{Deserialize, Serialize};
use wvm::{Context, Result, Route};

/// What `wvm run -p NAME=VALUE` sets.
#[derive(wvm::Params, Deserialize)]
struct Params {
    #[param(default = "hello")]
    greeting: String,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    message: String,
    cpus: u32,
}

// `within` says where it may ever run, such as "role=web", and `needs` has every adapter call that it makes.
#[wvm::junction(within = "*", needs = ["host.facts"], timeout = "10s")]
fn greet(ctx: &mut Context, greeting: String) -> Result<Greeting> {
    let facts = ctx.host().facts()?;
    Ok(Greeting { message: format!("{greeting} from {}", facts.name), cpus: facts.cpus })
}

/// Greets from every host, and counts their processors
#[wvm::worklet(name = "WORKLET_NAME", expires = "10m")]
fn main_route(route: &Route, params: Params) -> Result<u32> {
    let greetings = route.all("*", greet).with(params.greeting).run()?;
    Ok(greetings.iter().map(|(_, greeting)| greeting.cpus).sum())
}

#[test]
fn it_counts_the_processors_of_all_hosts() {
    let facts = wvm::json!({"name": "web", "cpus": 4});
    let fleet = wvm::testing::Fleet::new().host("web-1", "").host("web-2", "").answer("*", "host.facts", facts);
    let run = fleet.run(|route| main_route(route, Params { greeting: "hi".into() }));
    assert_eq!(run.result.unwrap(), 8);
}
