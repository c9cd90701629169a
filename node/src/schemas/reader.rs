//! This host as one batch of events sees it, and all that is to be committed for that batch.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, OnceLock},
};

use anyhow::Result;
use serde_json::{Value, json};
use tracing::warn;
use wvm_gauges::Row;
use wvm_schemas::{
    Bundle, Call, Catalogue, Claim, Host, Listing, Reason, Rejection, Shelf, Understood, names_a_schema, understand,
};
use wvm_store::{DeadLetterRow, event_identity};
use wvm_types::{
    Event, Name, Object, Time,
    text::{clip, printable},
    to_json,
};

use super::{ReadState, Schemas, TABLE, Unread};
use crate::{gauges::Engine, sealed::Sealed};

const SOURCE: &str = "/schemas";

/// What became of the events that did not pass.
#[derive(Default)]
pub struct Verdicts {
    pub dropped: usize,
    pub dead: usize,
    pub last: Option<Rejection>,
}

pub(super) struct Reader {
    schemas: Arc<Schemas>,
    catalogue: Arc<Catalogue>,
    /// The tables of processors that have changed.
    tables: BTreeMap<Name, Object>,
    /// The events that have passed or been dropped, and so are no dead letters any more.
    settled: HashSet<String>,
    passed: Vec<Unread>,
    dead: Vec<DeadLetterRow>,
    notices: Vec<Event>,
    dropped: usize,
    /// Why a table could not be read. A processor then went on without it, so nothing is committed.
    read_error: OnceLock<anyhow::Error>,
}

impl Reader {
    pub fn new(schemas: Arc<Schemas>) -> Self {
        let (tables, settled, passed, dead, notices) = Default::default();
        Self {
            catalogue: schemas.bundles.catalogue(),
            schemas,
            tables,
            settled,
            passed,
            dead,
            notices,
            dropped: 0,
            read_error: OnceLock::new(),
        }
    }

    pub async fn read(&mut self, one: Unread) -> Result<()> {
        let identity = event_identity(&one.event);
        let result = match &one.read_state {
            ReadState::Malformed(why) => Err(Reason::Malformed.at("", why)),
            _ if !names_a_schema(&one.event) => {
                self.passed.push(one);
                return Ok(());
            }
            // A repeat must not count again in a table.
            _ if self.settled.contains(&identity)
                || self.schemas.journal.read(|journal| journal.has_event(&identity))? =>
            {
                self.settled.insert(identity);
                return Ok(());
            }
            _ => understand(one.event.clone(), self).await.and_then(|it| self.allow(&one.event, it)),
        };
        match result {
            Ok(Understood { event, bundles }) => {
                self.tables.extend(bundles.into_iter().filter_map(|(key, table)| Some((key, table?))));
                self.settled.insert(identity);
                self.dropped += usize::from(event.is_none());
                self.passed.extend(event.map(|event| Unread { event, ..one }));
            }
            Err(rejection) => self.bury(one, rejection),
        }
        Ok(())
    }

    /// A bundle reads and makes events, so its signer needs the grants that a gauge's would.
    fn allow(&self, sent: &Event, understood: Understood) -> Result<Understood, Rejection> {
        let (settings, made) = (self.schemas.settings.get(), understood.event.as_ref().unwrap_or(sent));
        for signer in understood.bundles.keys().filter_map(|key| self.schemas.deployments.signer_of(key)) {
            for (operation, kind) in [("subscribe", &sent.kind), ("publish", &made.kind)] {
                settings.machine.guard(&signer, operation, kind).map_err(|why| Reason::Denied.at("", why))?;
            }
        }
        Ok(understood)
    }

    fn notice(&self, kind: &str, data: Value) -> Event {
        let Schemas { env, name, .. } = &*self.schemas;
        Event::new(kind, SOURCE.into(), env.new_id(), env.now(), name.clone(), data)
    }

    fn bury(&mut self, Unread { event, probe, read_state }: Unread, rejection: Rejection) {
        if !matches!(read_state, ReadState::Replayed) {
            let [id, source, kind] = [&event.id, &event.source, &event.kind].map(|it| clip(it, 1024));
            // Not the error, which may quote an event that not everyone may read.
            let data =
                json!({"id": id, "source": source, "type": kind, "reason": rejection.reason, "place": rejection.place});
            self.notices.push(self.notice("wvm.dead-letter", data).in_chain(event.chain()));
        }
        self.dead.push(DeadLetterRow { event, rejection, at: self.schemas.env.now(), probe });
    }

    fn note_failure(&mut self, wanted: String, why: String) {
        warn!("cannot get the schema for {}: {}", printable(&wanted), printable(&why));
        let data = json!({"wanted": wanted, "error": why});
        self.notices.push(self.notice("wvm.schema.unknown", data));
        self.schemas.bundles.note_failure(wanted, why, self.schemas.env.steady());
    }

    pub fn settle<T>(
        self,
        engine: &mut Engine,
        take: impl FnOnce(&mut Engine, Vec<Unread>) -> Result<T>,
    ) -> Result<(T, Verdicts)> {
        let Self { tables, settled, passed, dead, notices, dropped, read_error, .. } = self;
        if let Some(why) = read_error.into_inner() {
            return Err(why);
        }
        let taken = take(engine, passed)?;
        let verdicts = Verdicts { dropped, dead: dead.len(), last: dead.last().map(|it| it.rejection.clone()) };
        let row = |(gauge, table)| Row { gauge, part: TABLE.into(), row: String::new(), json: Some(to_json(&table)) };
        engine.host.rows.extend(tables.into_iter().map(row));
        engine.host.raised.extend(notices);
        engine.host.dead.extend(dead);
        engine.host.revived.extend(settled);
        Ok((taken, verdicts))
    }
}

impl Shelf for Reader {
    fn catalogue(&self) -> &Catalogue {
        &self.catalogue
    }

    fn compiled(&self, listing: &Listing) -> Option<Arc<Bundle>> {
        self.schemas.bundles.compiled(&listing.digest)
    }
}

impl Host for Reader {
    fn now(&self) -> Time {
        self.schemas.env.now()
    }

    async fn look_up(&mut self, claim: &Claim) -> bool {
        let (schemas, wanted) = (self.schemas.clone(), clip(&claim.to_string(), 1024));
        if schemas.bundles.failure(&wanted, schemas.env.steady()).is_some() {
            return false;
        }
        Box::pin(schemas.pull_listings()).await;
        let earlier = std::mem::replace(&mut self.catalogue, schemas.bundles.catalogue());
        let has_news = !Arc::ptr_eq(&earlier, &self.catalogue);
        if !has_news {
            self.note_failure(wanted, "no host that was asked has a bundle for it".into());
        }
        has_news
    }

    async fn fetch(&mut self, listing: &Arc<Listing>) -> Result<(), String> {
        if let Some(why) = self.schemas.bundles.failure(&listing.to_string(), self.schemas.env.steady()) {
            return Err(why);
        }
        let compiled = Box::pin(self.schemas.compile_bundle(listing.clone())).await;
        compiled.inspect_err(|why| self.note_failure(listing.to_string(), why.clone()))
    }

    fn table(&self, key: &Name) -> Option<Object> {
        let stored = || {
            let rows = self.schemas.journal.read(|journal| journal.gauge_state(key, TABLE));
            let (_, json) = rows.map_err(|why| self.read_error.set(why)).ok()?.pop()?;
            serde_json::from_slice(&json).ok()
        };
        self.tables.get(key).cloned().or_else(stored)
    }

    async fn run(&mut self, call: Call) -> Result<(Value, Option<Value>), String> {
        let Schemas { env, settings, modules, .. } = &*self.schemas;
        let settings = settings.get();
        let sealed =
            Sealed { host: &settings.signer.identity, now: env.now(), memory_bytes: settings.limits.junction_bytes() };
        Box::pin(sealed.process(call, |digest| modules.load(digest, &[]))).await
    }
}
