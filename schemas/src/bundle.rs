//! A bundle: `schema.toml` with the files that it names, as one document that hosts fetch by its digest.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Digest, Name, Object, Problems, Several, is_default, limits, text::hint, to_json};

use crate::{Claim, Language, Listing, json::Validator, processor::Processor, xml::SPACE, xsd::Xsd};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BundleSpec {
    #[serde(skip_serializing_if = "is_default")]
    version: Option<u32>,
    pub name: Name,
    #[serde(skip_serializing_if = "is_default")]
    revision: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    schema: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    uris: Several<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    paths: Several<String>,
    #[serde(skip_serializing_if = "is_default")]
    tags: Option<Several<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) package: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) table: Object,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) remember: Object,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) drop: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) xslt: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) run: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) with: Object,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) data: Option<Value>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) set: Object,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) remove: Several<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) promote: Object,
}

impl BundleSpec {
    /// Each junction of its own, with the key that names it.
    pub fn junctions(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [("package", &self.package), ("run", &self.run)]
            .into_iter()
            .filter_map(|(key, it)| Some((key, it.as_ref()?.strip_prefix('#')?)))
    }
}

/// The files of a bundle, by their paths from its folder.
pub trait Files: Send + Sync {
    fn text(&self, path: &str) -> Result<String, String>;
}

impl Files for BTreeMap<String, String> {
    fn text(&self, path: &str) -> Result<String, String> {
        self.get(path).cloned().ok_or_else(|| format!("the bundle has no file {path}"))
    }
}

/// Notes the files that are read, since those are the ones to pack.
struct Noting(Box<dyn Files>, Mutex<BTreeMap<String, String>>);

impl Files for Noting {
    fn text(&self, path: &str) -> Result<String, String> {
        if path.contains(':') || path.starts_with('/') {
            return Err(format!("{path} is never fetched: save it in the bundle's folder, and name that file"));
        }
        let (text, mut read) = (self.0.text(path)?, self.1.lock());
        read.insert(path.into(), text.clone());
        limits::check_size("the bundle", read.values().map(String::len).sum(), limits::BUNDLE_BYTES)?;
        match read.len() {
            0..=limits::BUNDLE_FILES => Ok(text),
            _ => Err(format!("a bundle has at most {} files", limits::BUNDLE_FILES)),
        }
    }
}

/// The path of a file that `from` names.
pub(crate) fn beside(from: &str, name: &str) -> String {
    if name.contains(':') || name.starts_with('/') {
        return name.into();
    }
    let mut path: Vec<&str> = from.split('/').collect();
    path.pop();
    for step in name.split('/').filter(|step| *step != ".") {
        match (step, path.last()) {
            ("..", Some(last)) if *last != ".." => _ = path.pop(),
            _ => path.push(step),
        }
    }
    path.join("/")
}

/// The bytes of a bundle are the JSON of this.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Packed {
    pub spec: BundleSpec,
    pub files: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub module: Option<Digest>,
}

pub(crate) enum Schema {
    Xsd(Xsd),
    Json(Validator),
}

pub struct Bundle {
    pub listing: Arc<Listing>,
    pub(crate) key: Name,
    /// The elements that its XSD declares at the top, or the properties that its JSON Schema does.
    pub found: Vec<String>,
    pub(crate) schema: Option<Schema>,
    pub(crate) processor: Processor,
}

impl Bundle {
    /// Compiles an author's files, and gives what is to be published. It is only sound if no problem was noted.
    pub fn pack(
        spec: BundleSpec,
        (files, module): (impl Files + 'static, Option<Digest>),
        problems: &mut Problems,
    ) -> (Self, Packed) {
        problems.check_version(spec.version);
        let noting = Arc::new(Noting(Box::new(files), Mutex::default()));
        let schema = spec.schema.as_ref().and_then(|file| {
            let file = beside("", file);
            let schema = noting.text(&file).and_then(|text| match text.trim_start_matches(SPACE).starts_with('<') {
                true => Xsd::compile(&file, &*noting).map(Schema::Xsd),
                false => Validator::compile(&file, noting.clone()).map(Schema::Json),
            });
            problems.take("schema", schema)
        });
        let processor = Processor::compile(&spec, &*noting, problems);
        let (language, found, uris) = match &schema {
            Some(Schema::Xsd(xsd)) => (Some(Language::Xml), xsd.tags(), Vec::from_iter(xsd.namespace.clone())),
            Some(Schema::Json(json)) => (Some(Language::Json), json.tags.clone(), Vec::from_iter(json.id.clone())),
            None => (None, Vec::new(), Vec::new()),
        };
        let is_bare = language == Some(Language::Xml) && uris.is_empty() && spec.paths.is_empty();
        let tags =
            spec.tags.as_ref().map_or_else(|| if is_bare { found.clone() } else { Vec::new() }, |it| it.to_vec());
        for tag in tags.iter().filter(|tag| language == Some(Language::Xml) && !found.contains(tag)) {
            problems.add("tags", format!("the schema declares no element `{tag}` at its top: {}", hint(tag, &found)));
        }
        problems.add_if([
            (spec.revision == Some(0), "revision", "revisions count from 1"),
            (language == Some(Language::Json) && spec.xslt.is_some(), "xslt", "a stylesheet takes XML, not JSON"),
            (
                spec.paths.iter().any(|it| {
                    !it.starts_with('/') || it.ends_with('/') || it.contains([':', '*', '[']) || it.contains("//")
                }),
                "paths",
                "write a path from the root, by names without prefixes: \"/event/body/call\"",
            ),
            (
                spec.uris.iter().any(|it| it.starts_with("wvm:")),
                "uris",
                "every bundle has its `wvm:schema/NAME` already",
            ),
        ]);
        let covers = (uris.iter().chain(&*spec.uris).map(|uri| Claim::uri(uri)))
            .chain(spec.paths.iter().cloned().map(Claim::Path))
            .chain(tags.into_iter().map(Claim::Tag))
            .collect();
        let (name, revision) = (spec.name.clone(), spec.revision.unwrap_or(1));
        let packed = Packed { spec, files: std::mem::take(&mut noting.1.lock()), module };
        let listing = Listing { name, revision, digest: Digest::of(&to_json(&packed)), language, covers, module };
        (Self { key: listing.key(), listing: Arc::new(listing), found, schema, processor }, packed)
    }

    /// Compiles the bytes that a listing names.
    pub fn unpack(listing: &Arc<Listing>, bytes: &[u8]) -> Result<Self, String> {
        let Packed { spec, files, module } =
            serde_json::from_slice(bytes).map_err(|why| format!("it may need a newer wvm on this host: {why}"))?;
        let mut problems = Problems::default();
        let (bundle, _) = Self::pack(spec, (files, module), &mut problems);
        problems.finish(Self { listing: listing.clone(), key: listing.key(), ..bundle }).map_err(|why| why.to_string())
    }
}
