//! The least that the work could cost, with the same libraries and nothing of wvm around them.

use std::{
    fs::File,
    io::Write as _,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, ensure};
use bytes::Bytes;
use ed25519_dalek::Signer as _;
use futures_util::future::BoxFuture;
use http::{Method, Request, Response};
use http_body_util::{BodyExt as _, Empty};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use wvm::local::Fleet;
use wvm_fleet::{Credentials, Link, Links, clock, tls};
use wvm_node::builtin::{STD, STD_DIGEST};
use wvm_sandbox::{Ending, Host, Input, Logs, Sandbox};
use wvm_types::{Fault, Time};

use crate::rig::{round, sample};

const SAMPLES: usize = 1000;
/// About the envelope of a short run.
const BYTES: usize = 4096;

/// A link to a server with a host's TLS and HTTP/2, on a thread of its own. It writes each body to `file` and syncs that.
pub async fn link(fleet: &Fleet, file: Option<PathBuf>) -> Result<Link> {
    let acceptor = tls::acceptor(&Credentials::load(&fleet.dir.join("host-2/state/identity"))?)?;
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    let store = move |request: Request<Incoming>| {
        let file = file.clone();
        async move {
            let body = request.into_body().collect().await?.to_bytes();
            if let Some(mut file) = file.map(File::create).transpose()? {
                file.write_all(&body).and_then(|()| file.sync_all())?;
            }
            anyhow::Ok(Response::new(Empty::<Bytes>::new()))
        }
    };
    let serve = async move {
        let (stream, _) =
            listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener))?.accept().await?;
        stream.set_nodelay(true)?;
        let stream = TokioIo::new(acceptor.accept(stream).await?);
        http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service_fn(store)).await.map_err(Error::from)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || runtime.block_on(serve));
    Ok(Links::new(&Credentials::load(&fleet.home())?)?.to_address(&address).await?)
}

struct Nowhere;

impl Host for Nowhere {
    fn begin(&mut self) {}

    fn call<'a>(&'a mut self, _: &'a str, _: Value) -> BoxFuture<'a, Result<Value, Fault>> {
        Box::pin(async { Err(Fault::Denied("there are no adapters".into())) })
    }

    fn emit<'a>(&'a mut self, _: &'a str, _: Value) -> BoxFuture<'a, Result<(), Fault>> {
        Box::pin(async { Err(Fault::Denied("there are no events".into())) })
    }

    fn now(&self) -> Time {
        clock::now()
    }
}

async fn median(mut once: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    let timed = async || {
        let start = Instant::now();
        once().await.map(|()| start.elapsed())
    };
    Ok(sample(SAMPLES, timed).await?["p50_ms"].as_f64().unwrap_or_default())
}

/// One request, one commit, one fresh instance, and one signature with its verification.
pub async fn hop(fleet: &Fleet) -> Result<Value> {
    let (link, body) = (link(fleet, None).await?, Bytes::from(vec![1; BYTES]));
    let request =
        median(async || Ok(link.request(Method::POST, "/", body.clone(), Duration::from_secs(30)).await.map(drop)?))
            .await?;

    let db = rusqlite::Connection::open(fleet.dir.join("floor.db"))?;
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE floor (envelope)")?;
    let commit =
        median(async || Ok(db.prepare_cached("INSERT INTO floor VALUES (?)")?.execute([&body[..]]).map(drop)?)).await?;

    let (sandbox, empty) = (Sandbox::new(usize::MAX).map_err(Error::msg)?, json!({}));
    let module = sandbox
        .module(*STD_DIGEST, &wvm_author::Uploads::from([(*STD_DIGEST, STD.clone())]))
        .await
        .map_err(Error::msg)?;
    let context = json!({"run": "r", "step": "s", "attempt": 1, "dry_run": false, "host": "h", "labels": {}});
    let instance = median(async || {
        let input = Input {
            junction: "echo",
            args: &empty,
            state: &empty,
            context: &context,
            memory_bytes: 64 << 20,
            fuel: None,
        };
        let ending = sandbox.run(module.clone(), input, &mut Nowhere, &Logs::default()).await;
        ensure!(matches!(ending, Ending::Succeeded { .. }), "{ending:?}");
        Ok(())
    })
    .await?;
    let signer = Credentials::load(&fleet.dir.join("host-2/state/identity"))?.signer;
    let signature = median(async || {
        let signature = signer.key.sign(&[1; 32]);
        Ok(signer.key.verify_strict(&[1; 32], &signature)?)
    })
    .await?;
    Ok(json!({
        "request_ms": request, "commit_ms": commit, "instance_ms": instance, "signature_ms": signature,
        "hop_ms": round(request + commit + instance + signature),
    }))
}
