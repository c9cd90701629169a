//! A schema bundle as its author has it, and trying an event against some without a fleet.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use serde_json::Value;
use wvm_fleet::clock;
use wvm_node::{Guests as _, Limits, sealed::Sealed};
use wvm_registry::oci;
use wvm_sandbox::Sandbox;
use wvm_schemas::{
    Bundle, BundleSpec, Call, Catalogue, Claim, Files, Host, Listing, Packed, Rejection, Shelf, understand, xml,
};
use wvm_types::{Digest, Event, Identity, Name, Object, Problems, Time, limits, text::hint, to_json};
use wvm_worklet::is_reference;

use crate::{
    BUILT_FILE, artifact,
    junctions::{Own, own_module},
};
use crate::{Uploads, files};

pub const SCHEMA_FILE: &str = "schema.toml";

pub struct BundleFiles {
    pub bundle: Arc<Bundle>,
    pub uploads: Uploads,
    /// All that it was made from, its own file first.
    pub files: Vec<PathBuf>,
}

struct Folder(PathBuf);

impl Files for Folder {
    fn text(&self, path: &str) -> Result<String, String> {
        let bytes = files::read(&self.0.join(path), limits::BUNDLE_BYTES).map_err(|why| format!("{why:#}"))?;
        xml::decode(&bytes, "").map_err(|why| format!("{path}: {why}"))
    }
}

impl BundleFiles {
    /// `path` is a bundle's file, the folder of one, or a reference.
    pub fn load(path: &Path, own: Own) -> Result<Self> {
        if let Some(reference) = path.to_str().filter(|it| is_reference(it)) {
            return Self::pull(reference);
        }
        let file = if path.is_dir() { path.join(SCHEMA_FILE) } else { path.to_owned() };
        let (source, dir) = (files::source(&file)?, files::folder_of(&file));
        let has_junctions =
            source.load(|table: toml::Table| Ok(table.contains_key("run") || table.contains_key("package")))?;
        let module = if has_junctions { own_module(dir, own)?.map(Bytes::from) } else { None };
        let is_script = module.as_deref().and_then(wvm_sandbox::interpreter_of).is_some();
        ensure!(!is_script, "{}: the junctions of a schema cannot be in Python: write them in Rust", file.display());
        let known =
            module.as_deref().map(wvm_sandbox::junctions).transpose().map_err(anyhow::Error::msg)?.unwrap_or_default();
        let (bundle, packed) = source.load(|spec: BundleSpec| {
            let mut problems = Problems::default();
            for (key, name) in
                spec.junctions().filter(|(_, name)| !known.is_empty() && known.iter().all(|it| it != name))
            {
                problems.add(key, format!("there is no junction `#{name}`: {}", hint(name, &known)));
            }
            let packed = Bundle::pack(spec, (Folder(dir.into()), module.as_deref().map(Digest::of)), &mut problems);
            problems.finish(packed)
        })?;
        let others = packed.files.keys().map(String::as_str).chain(module.as_ref().map(|_| BUILT_FILE));
        let files = [file.clone()].into_iter().chain(others.map(|name| dir.join(name))).collect();
        Ok(Self::new(bundle, [Some(to_json(&packed).into()), module], files))
    }

    fn new(bundle: Bundle, blobs: [Option<Bytes>; 2], files: Vec<PathBuf>) -> Self {
        Self {
            bundle: Arc::new(bundle),
            uploads: blobs.into_iter().flatten().map(|it| (Digest::of(&it), it)).collect(),
            files,
        }
    }

    fn pull(reference: &str) -> Result<Self> {
        let pulled = artifact::resolve(reference)?;
        let bytes =
            artifact::layer(&pulled, oci::BUNDLE).with_context(|| format!("{reference} is no schema bundle"))?;
        let Packed { spec, files, module } =
            serde_json::from_slice(&bytes).context("the bundle may need a newer wvm")?;
        let mut problems = Problems::default();
        let (bundle, packed) = Bundle::pack(spec, (files, module), &mut problems);
        let bundle = problems.finish(bundle).map_err(|why| anyhow::anyhow!("{reference}: {why}"))?;
        Ok(Self::new(bundle, [Some(to_json(&packed).into()), artifact::layer(&pulled, oci::WASM)], Vec::new()))
    }
}

/// Some bundles, with tables that start afresh.
pub struct Trial {
    bundles: Vec<BundleFiles>,
    catalogue: Catalogue,
    sandbox: Arc<Sandbox>,
    me: Arc<Identity>,
}

impl Trial {
    pub fn new(bundles: Vec<BundleFiles>) -> Result<Self> {
        ensure!(!bundles.is_empty(), "name at least one bundle");
        let catalogue = Catalogue::new(bundles.iter().map(|it| it.bundle.listing.clone()).collect());
        let (authority, host) =
            (wvm_fleet::Authority::new(clock::now())?, "trial".parse().map_err(anyhow::Error::msg)?);
        let me = authority.enrol(
            &wvm_fleet::Enrolment::host(host, Default::default()),
            wvm_fleet::new_key(),
            clock::now(),
        )?;
        Ok(Self { bundles, catalogue, sandbox: crate::local::sandbox()?, me: me.signer.identity })
    }

    pub fn event(&self, kind: &str, data: Value) -> Event {
        Event::new(kind, "/trial".into(), "1".into(), clock::now(), self.me.name.clone(), data)
    }

    /// Gives the event as rules would see it, or `None` if it is dropped.
    pub async fn read(&mut self, event: Event) -> Result<Option<Event>, Rejection> {
        understand(event, self).await.map(|it| it.event)
    }
}

impl Shelf for Trial {
    fn catalogue(&self) -> &Catalogue {
        &self.catalogue
    }

    fn compiled(&self, listing: &Listing) -> Option<Arc<Bundle>> {
        self.bundles.iter().find(|it| it.bundle.listing.digest == listing.digest).map(|it| it.bundle.clone())
    }
}

impl Host for Trial {
    fn now(&self) -> Time {
        clock::now()
    }

    async fn look_up(&mut self, _: &Claim) -> bool {
        false
    }

    async fn fetch(&mut self, _: &Arc<Listing>) -> Result<(), String> {
        Err("it is not among the bundles given".into())
    }

    fn table(&self, _: &Name) -> Option<Object> {
        None
    }

    async fn run(&mut self, call: Call) -> Result<(Value, Option<Value>), String> {
        let uploads = Uploads::from_iter(self.bundles.iter().flat_map(|bundle| bundle.uploads.clone()));
        let sealed = Sealed { host: &self.me, now: clock::now(), memory_bytes: Limits::default().junction_bytes() };
        let load = |digest| self.sandbox.clone().load(digest, &uploads);
        Box::pin(sealed.process(call, load)).await
    }
}
