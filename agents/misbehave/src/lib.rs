//! Junctions that the end-to-end tests run against the sandbox's limits.

use std::hint::black_box;

use wvm::{Context, Result, Value, json};

#[wvm::junction]
fn spin(ctx: &mut Context) -> Result<()> {
    ctx.log("spinning");
    loop {
        black_box(());
    }
}

#[wvm::junction]
fn panic(ctx: &mut Context) -> Result<()> {
    panic!("no disk called {}", ctx.step());
}

#[wvm::junction]
fn hoard(_: &mut Context) -> Result<()> {
    loop {
        std::mem::forget(black_box(vec![1_u8; 1 << 20]));
    }
}

#[wvm::junction]
fn recurse(_: &mut Context) -> Result<u64> {
    fn deeper(depth: u64) -> u64 {
        if black_box(depth) == u64::MAX { 0 } else { black_box(deeper(depth + 1)) + 1 }
    }
    Ok(deeper(0))
}

#[wvm::junction]
fn gush(_: &mut Context) -> Result<String> {
    Ok("x".repeat(2 << 20))
}

#[wvm::junction]
fn chatter(ctx: &mut Context) -> Result<()> {
    (0..100_000).for_each(|line| ctx.log(format_args!("line {line} \u{1b}[2J")));
    Ok(())
}

#[wvm::junction]
fn shout(ctx: &mut Context) -> Result<()> {
    loop {
        let _ = ctx.emit("noise", json!({}));
    }
}

#[wvm::junction]
fn pester(ctx: &mut Context) -> Result<()> {
    loop {
        let _ = ctx.call::<Value>("host.facts", json!({}));
    }
}

/// Makes whatever call it is told to, whether or not its step asked for it.
#[wvm::junction]
fn reach(ctx: &mut Context, args: Value) -> Result<Value> {
    ctx.call(args["capability"].as_str().unwrap_or_default(), json!({}))
}

/// Gives how often this instance has run, and counts its visits in the state.
#[wvm::junction]
fn count(ctx: &mut Context) -> Result<u32> {
    static RUNS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(1);
    let mut visited: Vec<String> = ctx.get("visited")?.unwrap_or_default();
    visited.push(ctx.host_name().to_owned());
    ctx.set("visited", visited)?;
    Ok(RUNS.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
}

/// An operator that adds its events up, and panics at one that it cannot.
#[wvm::junction]
fn total(ctx: &mut Context, args: Value) -> Result<i64> {
    let numbers =
        args["events"].as_array().into_iter().flatten().map(|event| event["data"].as_i64().expect("not a number"));
    let total = ctx.get("total")?.unwrap_or(0) + numbers.sum::<i64>();
    ctx.set("total", total)?;
    Ok(total)
}

/// Says where it is and what has happened to it, and goes where it is told.
#[wvm::junction]
fn roam(ctx: &mut Context, args: Value) -> Result<Value> {
    args["to"].as_str().into_iter().try_for_each(|host| ctx.move_to(host))?;
    Ok(json!([ctx.host_name(), ctx.arrival()]))
}

/// A bundle's packager: `ID;STATUS`, of which some never end.
#[wvm::junction]
fn unpack(ctx: &mut Context, args: Value) -> Result<Value> {
    let line = args["data"]["line"].as_str().unwrap_or_default();
    let Some((id, status)) = line.split_once(';') else { return Ok(Value::Null) };
    while black_box(status) == "spin" {}
    let seen = ctx.get::<u64>("seen")?.unwrap_or_default() + 1;
    ctx.set("seen", seen)?;
    Ok(json!({"id": id.parse::<u64>()?, "status": status, "seen": seen}))
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Swell {
    what: String,
    times: Option<usize>,
    bytes: usize,
    /// The arguments of a call that get the text, and a key that differs each time.
    text: Option<String>,
    key: Option<String>,
}

/// Does one thing as often as it is told, with a text of some size. In a capability, `N` stands for the count.
#[wvm::junction]
fn swell(ctx: &mut Context, Swell { what, times, bytes, text: text_at, key }: Swell) -> Result<Value> {
    let (text, times) = (black_box("x".repeat(bytes)), times.unwrap_or(1));
    for time in 0..times {
        match what.as_str() {
            "memory" => {}
            "output" => return Ok(text.into()),
            "list" => return Ok(vec![text; times].into()),
            "error" => wvm::bail!("{text}"),
            "state" => ctx.set("text", &text)?,
            "log" => ctx.log(&text),
            "emit" => ctx.emit("swelling", &text)?,
            capability => {
                let args =
                    text_at.iter().map(|at| (at, text.clone())).chain(key.iter().map(|at| (at, format!("n{time}"))));
                ctx.call::<Value>(&capability.replace('N', &time.to_string()), Value::from_iter(args))?;
            }
        }
    }
    Ok(Value::Null)
}
