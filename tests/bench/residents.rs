//! The workloads of names and residents.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Error, Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use http::Method;
use serde_json::{Value, json};
use wvm::{local::Fleet, operator::Operator};
use wvm_fleet::{Author, Binding, Meaning, clock};
use wvm_protocol::{Listed, NameQuery, Resident, Sent, routes};
use wvm_types::Span;
use wvm_types::{Signed, to_json};
use wvm_worklet::{PlacementOrder, custody::Arrival};

use crate::{
    floor,
    rig::{launch, summary, worklet},
};

const SAMPLES: usize = 21;
const TUPLE_BYTES: usize = 8_000_000;
const NAMES: usize = 10_000;
const PAUSE: Duration = Duration::from_millis(300);

/// An operator for each host, who talks to that one alone.
async fn at_each(fleet: &Fleet) -> Result<Vec<Operator>> {
    let open = async |host: &wvm::local::Host| {
        let operator = Operator::open(&fleet.home())?;
        operator.only_via(&host.address).await.map(|()| operator)
    };
    try_join_all(fleet.hosts.iter().map(open)).await
}

/// From posting the summons until the other host lists the resident, by turns with the floor.
pub async fn moving(fleet: &Fleet) -> Result<Value> {
    let step = "[[step]]\nid = \"s\"\non = \"host-1\"\nwithin = \"*\"\ncall = \"tuples.batch\"\nwith = { put = \"${ event.data }\" }\n\
        jacket = { drop_off = true, export = \"/keeper\", wake = { message = true }, repeat = \"forever\" }";
    let (operators, mut count) = (at_each(fleet).await?, 0);
    launch(&operators[0], &worklet(fleet, step)?, None).await?;
    let resident = loop {
        let tuple = |n: usize| json!({"key": format!("item/{n}"), "value": format!("{n:0>80}")});
        let message = json!({"to": "/keeper", "data": (count..count + 500).map(tuple).collect::<Value>()});
        let sent: Sent = operators[0].call(routes::SEND.json(&serde_json::from_value(message)?)).await?;
        ensure!(sent.residents[0].error.is_none(), "the tuples were not put: {:?}", sent.residents[0].error);
        count += 500;
        let here: Vec<Resident> = operators[0].call(routes::RESIDENTS_HERE.query(&Default::default())).await?;
        if let Some(full) = here.into_iter().find(|it| it.tuple_bytes >= TUPLE_BYTES) {
            break full;
        }
    };
    let (link, bytes) =
        (floor::link(fleet, Some(fleet.dir.join("floor"))).await?, Bytes::from(vec![b'x'; resident.tuple_bytes]));
    let (mut moves, mut floors) = (Vec::new(), Vec::new());
    for n in 0..SAMPLES {
        let (from, to) = (n % 2, (n + 1) % 2);
        let placement_order = PlacementOrder {
            resident: resident.id,
            verb: Arrival::Moved,
            at: clock::now(),
            host: Some(fleet.hosts[to].name.clone()),
            checkpoint: None,
        };
        let start = Instant::now();
        operators[from]
            .call(routes::PLACE_RESIDENT.bytes(to_json(&operators[from].signer().sign(&placement_order))))
            .await?;
        while !operators[to]
            .call(routes::RESIDENTS_HERE.query(&Default::default()))
            .await?
            .iter()
            .any(|it| it.tuple_bytes == resident.tuple_bytes)
        {
            ensure!(start.elapsed() < Duration::from_secs(30), "the resident never came");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        moves.push(start.elapsed());
        tokio::time::sleep(PAUSE).await;
        let start = Instant::now();
        link.request(Method::POST, "/", bytes.clone(), Duration::from_secs(30)).await?;
        floors.push(start.elapsed());
        tokio::time::sleep(PAUSE).await;
    }
    Ok(json!({"tuples": count, "bytes": resident.tuple_bytes, "move": summary(moves), "floor": summary(floors)}))
}

fn alias(operator: &Operator, name: &str, host: usize) -> Result<Signed> {
    let (name, to) =
        (name.parse().map_err(Error::msg)?, format!("/hosts/host-{}", host + 1).parse().map_err(Error::msg)?);
    Ok(operator.signer().sign(&Binding {
        name,
        at: clock::now(),
        until: None,
        author: Author::Operator,
        meaning: Some(Meaning::Alias(vec![to])),
    }))
}

/// With 10,000 aliases bound: a lookup through the API, and from a rebinding until a subscriber on each host has it.
pub async fn names(fleet: &Fleet) -> Result<Value> {
    let operators = at_each(fleet).await?;
    let bind = async |signed: Vec<Signed>| operators[0].call(routes::BIND.json(&signed)).await;
    let name = |n: usize| format!("/services/group-{}/item-{n}", n % 100);
    for some in (0..NAMES).collect::<Vec<_>>().chunks(500) {
        bind(some.iter().map(|n| alias(&operators[0], &name(*n), n % operators.len())).collect::<Result<_>>()?).await?;
    }
    let find = |n: usize, after, wait| {
        let query = name(n).parse().map_err(anyhow::Error::msg)?;
        anyhow::Ok(routes::NAMES.query(&NameQuery { query, after, wait }))
    };
    let mut lookups = Vec::new();
    for n in (0..NAMES).step_by(10) {
        let start = Instant::now();
        let listed: Listed = operators[0].call(find(n, None, Span::ZERO)?).await?;
        ensure!(listed.names.first().is_some_and(|it| it.entry.host.is_some()), "{} was not found", name(n));
        lookups.push(start.elapsed());
    }
    let mut rebindings = Vec::new();
    for host in (1..=SAMPLES).map(|n| n % operators.len()) {
        let request = find(0, None, Span::ZERO)?;
        let before = try_join_all(operators.iter().map(|it| it.call(request.clone()))).await?;
        let subscribe = async |(operator, before): (&Operator, Listed)| {
            let after: Listed = operator.call(find(0, Some(before.version), Span::seconds(20))?).await?;
            (after.names[0].entry.host.as_ref() == Some(&fleet.hosts[host].name))
                .then(Instant::now)
                .context("a subscriber missed the rebinding")
        };
        let rebind = async {
            tokio::time::sleep(PAUSE).await;
            let start = Instant::now();
            anyhow::Ok(bind(vec![alias(&operators[0], &name(0), host)?]).await.map(|_| start)?)
        };
        let (seen, start) = tokio::try_join!(try_join_all(operators.iter().zip(before).map(subscribe)), rebind)?;
        rebindings.extend(seen.into_iter().max().map(|last| last - start));
    }
    Ok(json!({"hosts": operators.len(), "lookup": summary(lookups), "rebinding": summary(rebindings)}))
}
