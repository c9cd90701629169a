use serde::{Deserialize, Serialize};
use wvm::{Context, Host, Result, Route, bail};

#[derive(wvm::Params, Deserialize)]
struct Failover {
    /// The address of the primary that has failed
    #[param(pattern = "[0-9a-f.:]+")]
    old_ip: String,
    #[param(default = 6379)]
    old_port: u16,
}

#[derive(Clone, Serialize, Deserialize)]
struct Address {
    ip: String,
    port: u16,
}

/// How much of the old primary's data this replica has, and where others reach it.
#[wvm::junction(within = "role=db", needs = ["tcp.check:redis"])]
fn offset(ctx: &mut Context) -> Result<(u64, Address)> {
    let info = ctx.tcp("redis").check()?.body;
    let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let Some(ip) = ctx.labels().get("ip").cloned() else { bail!("the host has no label `ip`") };
    if field("role:") != "slave" {
        bail!("it is no replica");
    }
    Ok((field("slave_repl_offset:").parse()?, Address { ip, port: field("tcp_port:").parse()? }))
}

/// Makes this server a replica of `primary`, or without one the primary.
#[wvm::junction(within = "role=db", needs = ["tcp.request:redis"], idempotent, reach = "5s")]
fn follow(ctx: &mut Context, primary: Option<Address>) -> Result<()> {
    let primary = primary.map_or("NO ONE".into(), |it| format!("{} {}", it.ip, it.port));
    expect(ctx, "redis", &format!("REPLICAOF {primary}\r\n"), "+OK")
}

#[wvm::junction(within = "role=lb", needs = ["tcp.request:haproxy"], idempotent)]
fn point(ctx: &mut Context, Address { ip, port }: Address) -> Result<()> {
    expect(ctx, "haproxy", &format!("set server redis/primary addr {ip} port {port}\n"), "change")
}

fn expect(ctx: &Context, server: &str, command: &str, word: &str) -> Result<()> {
    let answer = ctx.tcp(server).request(command, Some(word))?;
    if !answer.body.contains(word) {
        bail!("{server} said: {}", answer.error.unwrap_or(answer.body));
    }
    Ok(())
}

/// Promotes the replica of Redis that has the most data, and points the other replicas and haproxy at it
// Two failovers at once could leave two primaries. Any two of the keepers are enough.
#[wvm::worklet(expires = "10m", witnesses = 3, takeover_after = "10s",
    lock = { name = "redis", keeper = ["lb-1", "ops-1", "ops-2"] })]
fn redis_failover(route: &Route, params: Failover) -> Result<Host> {
    let old = Address { ip: params.old_ip, port: params.old_port };
    let mut replicas = route.all("role=db", offset).wait_at_most("10s").answered()?;
    replicas.sort_by_key(|(host, (offset, _))| (*offset, std::cmp::Reverse(host.clone())));
    // If the best replica is lost on the way, the next best takes its place.
    while let Some((best, (_, new))) = replicas.pop() {
        if route.on(&best, follow).with(None).undo(follow, Some(old.clone())).run().is_err() {
            continue;
        }
        // A replica that is left behind does not stop the failover. The report names it.
        let others = Vec::from_iter(replicas.iter().map(|(host, _)| host));
        route.each(others, follow).with(Some(new.clone())).undo(follow, Some(old.clone())).answered()?;
        route.each("role=lb", point).with(new).undo(point, old).run()?;
        return Ok(best);
    }
    bail!("no replica could be promoted")
}

#[cfg(test)]
mod tests;
