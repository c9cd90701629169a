//! Parcels through NATS JetStream.
//!
//! The broker acknowledges before it syncs, so its word does not count: the receiver sends a receipt, and
//! until then the sender sends again. Each pair of hosts has one subject, which keeps only its latest parcel.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use async_nats::{
    Client, ConnectOptions,
    jetstream::{self, consumer::pull, stream},
};
use bytes::Bytes;
use futures_util::{StreamExt as _, TryStreamExt as _, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tracing::{info, warn};
use wvm_node::{Node, Parcel};
use wvm_types::{Digest, Name, to_json};

use crate::config::Nats;

/// How long a receipt is waited for, and the broker's own answers.
const PATIENCE: Duration = Duration::from_secs(3);
const RECONNECT: Duration = Duration::from_millis(500);
const AVOIDED: Duration = Duration::from_secs(10);
const KEPT: Duration = Duration::from_secs(3600);
const AT_ONCE: usize = 64;

struct Broker {
    client: Client,
    jetstream: jetstream::Context,
    /// It tells this fleet's stream and subjects from another's.
    fleet: String,
    me: String,
    receipts: watch::Sender<BTreeMap<Name, i64>>,
    /// When and why the last parcel for each host timed out.
    failures: Mutex<BTreeMap<Name, (Instant, String)>>,
}

/// A name as one token of a subject.
fn token(host: &Name) -> String {
    host.as_str().replace('.', "~")
}

impl wvm_node::Broker for Broker {
    fn deliver<'a>(&'a self, host: &'a Name, parcel: Bytes, first: i64) -> BoxFuture<'a, Result<i64, String>> {
        Box::pin(self.send(host, parcel, first))
    }
}

impl Broker {
    /// Sends a signed parcel, and waits for a receipt that covers the position `first`. After a try that has taken its
    /// whole time and failed, it fails at once for a while, so that parcels which can go directly do not each wait first.
    async fn send(&self, host: &Name, parcel: Bytes, first: i64) -> Result<i64, String> {
        if let Some((_, why)) = self.failures.lock().get(host).filter(|(at, _)| at.elapsed() < AVOIDED) {
            return Err(why.clone());
        }
        let began = Instant::now();
        let delivered = self.exchange(host, parcel, first).await.map_err(|why| format!("{why:#}"));
        match &delivered {
            Err(why) if began.elapsed() >= PATIENCE => {
                self.failures.lock().insert(host.clone(), (Instant::now(), why.clone()))
            }
            _ => self.failures.lock().remove(host),
        };
        delivered
    }

    async fn exchange(&self, host: &Name, parcel: Bytes, first: i64) -> Result<i64> {
        let (mut receipts, subject) =
            (self.receipts.subscribe(), format!("wvm.{}.parcels.{}.{}", self.fleet, token(host), self.me));
        // While it is away the client would queue every copy.
        anyhow::ensure!(
            self.client.connection_state() == async_nats::connection::State::Connected,
            "the broker cannot be reached"
        );
        self.jetstream.publish(subject, parcel).await?.await.context("the broker did not take it")?;
        let receipt =
            tokio::time::timeout(PATIENCE, receipts.wait_for(|all| all.get(host).is_some_and(|taken| *taken >= first)));
        Ok(receipt.await.context("no receipt has come through the broker")??[host])
    }

    async fn consume(&self, node: &Node) -> Result<()> {
        let stream = self.jetstream.get_or_create_stream(stream::Config {
            name: format!("WVM_{}", self.fleet),
            subjects: vec![format!("wvm.{}.parcels.>", self.fleet)],
            retention: stream::RetentionPolicy::WorkQueue,
            max_messages_per_subject: 1,
            max_age: KEPT,
            ..Default::default()
        });
        let (stream, mine) = (stream.await?, format!("wvm.{}.parcels.{}.*", self.fleet, self.me));
        // What was sent while this host was away may since have gone to another hub. The rest is sent again.
        stream.purge().filter(&mine).await?;
        let config = pull::Config {
            durable_name: Some(self.me.clone()),
            filter_subject: mine,
            inactive_threshold: KEPT,
            ..Default::default()
        };
        let consumer = stream.get_or_create_consumer(&self.me, config).await?;
        let messages = consumer
            .stream()
            .max_messages_per_batch(AT_ONCE)
            .heartbeat(PATIENCE)
            .expires(4 * PATIENCE)
            .messages()
            .await?;
        info!("taking events through the broker");
        let take = async |message: jetstream::Message| {
            match node.outbox().open_parcel(&message.payload) {
                Ok((parcel, sender)) => {
                    let receipt = Parcel {
                        to: sender.name.clone(),
                        rows: Vec::new(),
                        taken: Some(node.outbox().take_parcel(parcel, sender).await?),
                    };
                    let subject = format!("wvm.{}.receipts.{}", self.fleet, token(&receipt.to));
                    self.client.publish(subject, to_json(&node.settings().signer.sign(&receipt)).into()).await?;
                }
                Err(why) => warn!("set aside a message from the broker: {why:#}"),
            }
            message.ack().await.map_err(anyhow::Error::from_boxed)
        };
        messages.err_into().try_for_each_concurrent(AT_ONCE, |message| Box::pin(take(message))).await
    }
}

/// Returns at once, whether the broker is up or not.
pub async fn connect(node: &Arc<Node>, nats: &Nats) -> Result<()> {
    let mut options = ConnectOptions::new()
        .name(format!("wvm {}", node.name()))
        .retry_on_initial_connect()
        .reconnect_delay_callback(|_| RECONNECT);
    options = nats
        .user
        .iter()
        .zip(&nats.password)
        .fold(options, |it, (user, password)| it.user_and_password(user.clone(), password.clone()));
    options = nats.token.iter().fold(options, |it, token| it.token(token.clone()));
    options = nats.ca.iter().fold(options, |it, ca| it.add_root_certificates(ca.clone()).require_tls(true));
    let client = options.connect(nats.servers().map_err(anyhow::Error::msg)?).await?;
    let (fleet, me) = (Digest::of(node.trust().certificate()).short(), token(node.name()));
    let mut receipts = client.subscribe(format!("wvm.{fleet}.receipts.{me}")).await?;
    let jetstream = jetstream::ContextBuilder::new().timeout(PATIENCE).build(client.clone());
    let broker =
        Arc::new(Broker { client, jetstream, fleet, me, receipts: Default::default(), failures: Mutex::default() });
    node.outbox().use_broker(broker.clone());
    let env = node.env();
    let receiver = node.clone();
    let mine = broker.clone();
    env.spawn_service("the broker's receipts", async move {
        while let Some(message) = receipts.next().await {
            if let Ok((Parcel { taken: Some(taken), .. }, sender)) = receiver.outbox().open_parcel(&message.payload) {
                mine.receipts.send_modify(|all| {
                    all.entry(sender.name.clone()).and_modify(|it| *it = taken.max(*it)).or_insert(taken);
                });
            }
        }
    });
    let node = node.clone();
    env.spawn_service("taking events through the broker", async move {
        let mut said = None;
        loop {
            let why = Box::pin(broker.consume(&node)).await.err().map(|why| format!("{why:#}"));
            why.iter().filter(|_| why != said).for_each(|why| warn!("cannot take events through the broker: {why}"));
            said = why;
            tokio::time::sleep(RECONNECT).await;
        }
    });
    Ok(())
}
