//! One host that is offered ten times what it can do.

use std::{
    collections::BTreeMap,
    fs,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt as _, stream::FuturesUnordered};
use serde_json::{Value, json};
use wvm::{
    local::Fleet,
    operator::{Operator, Trouble},
};
use wvm_protocol::{RunQuery, routes};
use wvm_types::Span;
use wvm_types::limits;
use wvm_worklet::{Report, Status};

use crate::rig::{held, launch, memory, worklet};

/// A step takes a second, so a host can do as many in each as it runs at once.
pub const ADAPTERS: &str = "[adapters.exec.commands.work]\nargv = [\"sleep\", \"1\"]\n";
const OFFERED: u32 = 10 * limits::JUNCTIONS_RUNNING as u32;
const SECONDS: u32 = 60;
const LOOK_EVERY: Duration = Duration::from_secs(10);

pub async fn measure(fleet: &Fleet) -> Result<Value> {
    let (operator, step) = (Operator::open(&fleet.home())?, "[[step]]\nid = \"work\"\ncall = \"exec.run:work\"\n");
    let (usual, urgent) = (worklet(fleet, step)?, worklet(fleet, &format!("{step}jacket.priority = 100"))?);
    let (mut answers, mut latest, start) = (BTreeMap::<&str, u32>::new(), None, Instant::now());
    let flood = async {
        let (mut pace, mut calls) = (tokio::time::interval(Duration::from_secs(1) / OFFERED), FuturesUnordered::new());
        let mut left = OFFERED * SECONDS;
        loop {
            tokio::select! {
                _ = pace.tick(), if left > 0 => (calls.push(Box::pin(launch(&operator, &usual, None))), left -= 1).0,
                Some(answer) = calls.next() => {
                    let kind = match answer.map_err(anyhow::Error::downcast) {
                        Ok(run) => ("taken", latest = Some(run.id)).0,
                        Err(Ok(Trouble::Unreachable(why))) if why.contains("limit") => "shed",
                        Err(other) => bail!("a launch was neither taken nor shed: {other:?}"),
                    };
                    *answers.entry(kind).or_default() += 1;
                }
                else => return Ok(start.elapsed().as_secs()),
            }
        }
    };
    let watch = async {
        let (operator, mut looks) = (Operator::open(&fleet.home())?, Vec::new());
        for _ in 1..u64::from(SECONDS) / LOOK_EVERY.as_secs() {
            tokio::time::sleep_until((start + LOOK_EVERY * (looks.len() as u32 + 1)).into()).await;
            let asked = Instant::now();
            ensure!(
                launch(&operator, &urgent, Some(Span::seconds(20))).await?.status == Status::Succeeded,
                "urgent work failed"
            );
            let (urgent_ms, doomed, asked) =
                (asked.elapsed().as_millis(), launch(&operator, &urgent, None).await?.id, Instant::now());
            operator.cancel(doomed).await?;
            ensure!(
                operator
                    .call(
                        routes::RUN
                            .at(doomed)
                            .query(&RunQuery { wait: Some(Span::seconds(20)), ..RunQuery::default() })
                    )
                    .await?
                    .status
                    == Status::Cancelled
            );
            looks.push(json!({"urgent_ms": urgent_ms, "cancel_ms": asked.elapsed().as_millis(), "memory": memory(fleet.hosts[0].pid)?}));
        }
        Ok(looks)
    };
    let (seconds, looks) = tokio::try_join!(Box::pin(flood), Box::pin(watch))?;

    let ended = Instant::now();
    while held(fleet)? > 0 {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let drained = ended.elapsed().as_secs();
    let last: Report = operator.report(latest.ok_or_else(|| anyhow::anyhow!("no run was launched"))?).await?;
    ensure!(
        last.status == Status::Succeeded
            && launch(&operator, &usual, Some(Span::seconds(20))).await?.status == Status::Succeeded
    );
    ensure!(!fs::read_to_string(fleet.log(&fleet.hosts[0].name))?.contains("panicked"), "the daemon panicked");
    Ok(json!({"seconds": seconds, "launches": answers, "every_10s": looks, "drained_s": drained}))
}
