//! A program whose parameter `take` says which of its routes to take.

use serde::Deserialize;
use wvm::{Context, Error, Result, Route, Value, bail, child, json};

#[derive(wvm::Params, Deserialize)]
struct Params {
    take: String,
    #[param(default = 0)]
    count: usize,
}

#[derive(wvm::Params, Deserialize)]
struct Answer {
    #[param(max = 9)]
    number: u8,
}

#[wvm::junction(within = "*")]
fn echo(_: &mut Context, value: Value) -> Result<Value> {
    Ok(value)
}

/// Appends a word to `data/log`, unless the host has the file `data/broken`.
#[wvm::junction(within = "fleet=test", needs = ["files.append:data/log", "files.stat:data/broken"])]
fn note(ctx: &mut Context, word: String) -> Result<String> {
    if ctx.files().stat("data/broken")?.exists {
        bail!("{} is broken", ctx.host_name());
    }
    ctx.files().append("data/log", &format!("{word} "))?;
    Ok(word)
}

#[wvm::junction(within = "fleet=test", needs = ["files.append:data/log"])]
fn take_back(ctx: &mut Context) -> Result<()> {
    let word: String = ctx.undone_output()?.unwrap_or_default();
    ctx.files().append("data/log", &format!("undo-{word} "))
}

#[wvm::junction(within = "*", wake = "go", retry = { attempts = 2 })]
fn wait(_: &mut Context) -> Result<()> {
    Ok(())
}

#[wvm::worklet(expires = "10m", children = { write = { worklet = "child.toml", within = "fleet=test" } })]
fn routes(route: &Route, Params { take, count }: Params) -> Result<Value> {
    let change = |host: &str, word: &str| route.on(host, note).with(word.to_owned()).undo(take_back, ()).run();
    match take.as_str() {
        "walk" => {
            for hop in 0..count {
                route.on(format!("host-{}", (hop + 1) % 3 + 1), echo).with(json!({})).run()?;
            }
            Ok(count.into())
        }
        "relay" => {
            let mut word = "${ run.id }".to_owned();
            for host in ["a", "b", "a", "b"] {
                word = change(host, &word)? + "+";
            }
            route.log("the word has come back");
            Ok(word.into())
        }
        "results" => {
            let results = route.each(["a", "b", "outside", "nobody"], note).with("x".to_owned()).results()?;
            let describe = |result: Result<String>| result.unwrap_or_else(|error| format!("{:?}", error.kind()));
            Ok(results.into_iter().map(|(host, result)| (host.to_string(), describe(result))).collect())
        }
        "roll" => {
            let rolled = route.all("fleet=test", note).with("roll".to_owned()).canary(1).batch(1).undo(take_back, ());
            Ok(rolled.run()?.len().into())
        }
        "ask" => {
            let Answer { number } = route.approval("how_many", "dev").message("How many?").ask()?;
            Ok(change("b", &number.to_string())?.into())
        }
        "wait" => {
            change("a", "first")?;
            route.on("b", wait).run()?;
            Ok(change("a", "last")?.into())
        }
        "child" => {
            route.on("b", child("write").param("text", "child ")).run()?;
            bail!("the parent fails")
        }
        mistake => {
            change("a", "before")?;
            match mistake {
                "loop" => loop {
                    std::hint::black_box(count);
                },
                "panic" => panic!("no route for {count}"),
                "no-batch" => Ok(route.all("*", echo).with(Value::Null).batch(0).run()?.len().into()),
                _ => Err(Error::new("it gives up").without_undo()),
            }
        }
    }
}
