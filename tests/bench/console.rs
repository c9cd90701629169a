//! How quickly the console answers its page, in a large fleet with a long history.

use std::{
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt as _, BufReader};
use wvm::{local::Fleet, operator::Operator};
use wvm_types::{Object, Span};

use crate::{
    members::add_absent,
    rig::{QUIET, WVM, launch, restart, sample, worklet},
    scale::lengthen,
};

const HOSTS: usize = 1000;
const RUNS: u32 = 100_000;
const SAMPLES: usize = 20;

pub async fn measure(fleet: &mut Fleet) -> Result<Value> {
    let everywhere = worklet(fleet, "[[step]]\nid = \"each\"\non = \"*\"\nvisit = \"each\"\nrun = \"std#echo\"\n")?;
    launch(&Operator::open(&fleet.home())?, &everywhere, Some(Span::seconds(25))).await?;
    fleet.stop().await?;
    add_absent(fleet, HOSTS)?;
    // Only the host that the console asks has them, since it would not believe another's copies under new ids.
    lengthen(&fleet.dir.join("host-1"), RUNS)?;
    restart(fleet, |_| Ok(Command::new(WVM))).await?;
    tokio::time::sleep(QUIET).await;

    let mut console = tokio::process::Command::new(WVM);
    console.args(["console", "--port=0", "--no-open", "--json"]).env("WVM_HOME", fleet.home());
    let mut console = console.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(console.stdout.take().context("it has no output")?).lines();
    let link: Value = serde_json::from_str(&lines.next_line().await?.context("it printed no link")?)?;
    let (origin, token) = link["url"].as_str().and_then(|url| url.split_once("/#token=")).context("no token")?;
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let sign_in = client.post(format!("{origin}/session")).header("content-type", "application/json");
    let given = sign_in.body(json!({"token": token}).to_string()).send().await?.bytes().await?;
    let given: Value = serde_json::from_slice(&given)?;
    let session = given["session"].as_str().context("it gave no session")?;

    let mut times = Object::new();
    for path in ["overview", "incidents", "runs", "runs?show=failed"] {
        let once = async || {
            let start = Instant::now();
            let answer = client.get(format!("{origin}/api/{path}")).bearer_auth(session).send().await?;
            ensure!(answer.status().is_success(), "{path}: {}", answer.text().await?);
            answer.bytes().await?;
            Ok(start.elapsed())
        };
        times.insert(path.into(), sample(SAMPLES, once).await?);
    }
    Ok(times.into())
}
