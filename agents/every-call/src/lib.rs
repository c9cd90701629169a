//! Makes each typed call of the SDK once. It must not use `Context::call`, which would hide a missing one.

use std::time::Duration;

use wvm::{Context, Result, Value, adapters::Follow, json};

/// Gives each answer that the SDK has a struct for, as the SDK has read it, under the name of its operation.
#[wvm::junction]
fn every_call(ctx: &mut Context) -> Result<Value> {
    let files = ctx.files();
    files.read("x")?;
    files.tail("x", 1)?;
    files.append("x", "text")?;
    files.remove("x")?;
    let service = ctx.service("x");
    service.start()?;
    service.stop()?;
    service.restart()?;
    service.reload()?;
    ctx.process("x").signal("HUP")?;
    for tuples in [ctx.tuples(), ctx.store("x")] {
        tuples.put("key", 1)?;
        tuples.read::<Value>("key")?;
        tuples.query::<Value>("", json!({}))?;
        tuples.batch().expect("key", None).put("key", json!(2), Some(Duration::from_secs(1))).delete("old").apply()?;
        tuples.delete("key")?;
    }
    ctx.app::<Value>("x", "anything", json!({}))?;
    ctx.send::<Value>("x", 1)?;
    ctx.move_to("x")?;
    ctx.route().insert("spare").before("end").on(["x"]).apply()?;
    let http = ctx.http("x").header("accept", "*/*");
    Ok(json!({
        "host.facts": ctx.host().facts()?,
        "host.metrics": ctx.host().metrics()?,
        "files.list": files.list_after("x", None)?,
        "files.follow": files.follow_with("x", None, &Follow::default().pattern("*").record_start("^x"))?,
        "files.stat": files.stat("x")?,
        "files.certificate": files.certificate("x")?,
        "files.write": files.replace("x", "text")?,
        "exec.run": ctx.exec("x").arg(1).stdin("text").run()?,
        "service.status": service.status()?,
        "process.list": {"count": 1, "processes": ctx.process("x").list()?},
        "http.get": http.get("/")?,
        "http.head": http.head("/")?,
        "http.scrape": http.scrape("/", &["up"], &[("job", "x")])?,
        "http.post": http.post("/", "text")?,
        "http.put": http.put("/", "text")?,
        "http.patch": http.patch("/", "text")?,
        "http.delete": http.delete("/")?,
        "tcp.check": ctx.tcp("x").check()?,
        "tcp.certificate": ctx.tcp("x").certificate(Some("x"))?,
        "tcp.request": ctx.tcp("x").request("text", Some("end"))?,
        "names.list": ctx.names("x", None)?,
        "runs.list": ctx.runs("x").list(None)?,
        "runs.edit": ctx.runs("x").edit("run", &[ctx.route().set(json!({"key": 1}))])?,
        "rules.launch": ctx.launch("x", "rule", 1)?,
    }))
}
