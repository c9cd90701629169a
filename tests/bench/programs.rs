//! What a route function adds to a hop, and what Python adds to a junction.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use wvm::{local::Fleet, operator::Operator};
use wvm_author::{Own, Worklet};
use wvm_protocol::new_run_id;
use wvm_types::{Object, Span};
use wvm_worklet::Status;

use crate::{
    rig::{WVM, in_repository, memory, restart, round, sample, summary, worklet},
    runs,
};

const RESTARTS: usize = 9;
const EDITS: usize = 9;

const ECHO: &str = "import wvm\n\n@wvm.junction\ndef echo(ctx: wvm.Context) -> dict[str, int]:\n    return {}\n";

pub async fn measure(fleet: &mut Fleet) -> Result<Value> {
    let operator = Operator::open(&fleet.home())?;
    let program = Worklet::load(&in_repository("agents/routes"), Own::Build)?;
    let mut hop = json!({});
    for (hops, samples) in [(10, 101), (1000, 5)] {
        let params = Object::from_iter([("take".into(), json!("walk")), ("count".into(), json!(hops))]);
        let manifest = runs::round_trip(fleet, hops)?;
        let (mut of_manifest, mut of_program) = (Vec::new(), Vec::new());
        for _ in 0..samples {
            of_manifest.push(timed(&operator, &manifest, &Object::new()).await? / hops as u32);
            of_program.push(timed(&operator, &program, &params).await? / hops as u32);
        }
        hop[format!("of_{hops}_ms")] =
            json!({"manifest": summary(of_manifest)["p50_ms"], "program": summary(of_program)["p50_ms"]});
    }
    // The long routes have left memory behind, which is not Python's.
    restart(fleet, |_| Ok(Command::new(WVM))).await?;
    let operator = Operator::open(&fleet.home())?;
    Ok(json!({"hop": hop, "python": Box::pin(python(fleet, &operator)).await?}))
}

/// From signing a charter until its report is back.
async fn timed(operator: &Operator, worklet: &Worklet, params: &Object) -> Result<Duration> {
    let start = Instant::now();
    let run = operator.launch(worklet, params, (new_run_id(), false), Some(Span::seconds(25))).await?;
    ensure!(run.status == Status::Succeeded, "the run is {}: {:?}", run.status, run.error);
    Ok(start.elapsed())
}

async fn python(fleet: &mut Fleet, operator: &Operator) -> Result<Value> {
    let (dir, home) = (fleet.dir.clone(), fleet.home());
    let command = |args: &[&str]| {
        let start = Instant::now();
        let ended = Command::new(WVM).args(args).env("WVM_HOME", &home).current_dir(&dir).output()?;
        ensure!(ended.status.success(), "wvm {args:?}: {}", String::from_utf8_lossy(&ended.stderr));
        Ok(start.elapsed())
    };
    let one_step = |junction: &str| worklet(fleet, &format!("[[step]]\nid = 's'\non = 'host-1'\nrun = '{junction}'"));
    let (none, in_rust) = (Object::new(), one_step("std#echo")?);
    fs::write(dir.join("worklet.py"), ECHO)?;
    let in_python = one_step("#echo")?;

    let memory_before = memory(fleet.hosts[0].pid)?;
    let first = command(&["run", "scale.toml"])?;
    let warm = json!({
        "rust": sample(200, async || timed(operator, &in_rust, &none).await).await?,
        "python": sample(200, async || timed(operator, &in_python, &none).await).await?,
    });
    let memory_after = memory(fleet.hosts[0].pid)?;

    command(&["new", "mine", "--lang", "python"])?;
    command(&["run", "mine"])?;
    let mut edits = Vec::new();
    for edit in 0..EDITS {
        let script = dir.join("mine/worklet.py");
        fs::write(&script, fs::read_to_string(&script)? + &format!("EDIT = {edit}\n"))?;
        edits.push(command(&["run", "mine"])?);
    }

    let (mut of_rust, mut of_python) = (Vec::new(), Vec::new());
    for _ in 0..RESTARTS {
        restart(fleet, |_| Ok(Command::new(WVM))).await?;
        let operator = Operator::open(&home)?;
        operator.hosts().await?;
        of_rust.push(timed(&operator, &in_rust, &none).await?);
        of_python.push(timed(&operator, &in_python, &none).await?);
    }
    Ok(json!({
        "first_on_a_host_s": round(first.as_secs_f64()),
        "run_of_one_step": warm,
        "after_a_restart": {"rust": summary(of_rust), "python": summary(of_python)},
        "after_an_edit": summary(edits),
        "memory": {"before": memory_before, "after": memory_after},
    }))
}
