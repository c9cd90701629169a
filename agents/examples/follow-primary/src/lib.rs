use serde::{Deserialize, Serialize};
use wvm::{Context, Result};

#[derive(Deserialize)]
struct Write {
    number: u64,
}

#[derive(Serialize)]
struct Tally {
    /// Of all messages, and of those with this number.
    total: u64,
    times: u64,
    /// Where it has worked, in order.
    hosts: Vec<String>,
}

#[wvm::junction]
fn count(ctx: &mut Context, write: Write) -> Result<Tally> {
    let mut hosts: Vec<String> = ctx.get("hosts")?.unwrap_or_default();
    if hosts.is_empty() || ctx.arrival().is_some() {
        hosts.push(ctx.host_name().to_owned());
        ctx.set("hosts", &hosts)?;
    }
    let key = format!("write/{}", write.number);
    let (total, times) = (ctx.get("total")?.unwrap_or(0) + 1, ctx.tuples().read(&key)?.unwrap_or(0) + 1);
    ctx.tuples().put(&key, times)?;
    ctx.set("total", total)?;
    Ok(Tally { total, times, hosts })
}
