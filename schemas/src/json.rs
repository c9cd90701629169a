//! JSON Schema, with references to the bundle's own files and to nothing else.

use std::{error::Error, sync::Arc};

use jsonschema::{PatternOptions, Retrieve, Uri};
use serde_json::Value;
use wvm_types::{limits, text::clip};

use crate::{Files, bundle::beside};

/// Deep enough for any `..` that stays among an author's folders.
const BASE: &str = "wvm:///_/_/_/_/_/_/_/_/";

const ERRORS_GATHERED: usize = 4096;

pub(crate) struct Validator {
    validator: jsonschema::Validator,
    /// The most branches of a `oneOf` or an `anyOf`.
    branches: usize,
    pub id: Option<String>,
    pub tags: Vec<String>,
}

fn read(file: &str, files: &dyn Files) -> Result<Value, String> {
    serde_json::from_str(&files.text(file)?).map_err(|why| format!("{file} is neither an XSD nor JSON: {why}"))
}

/// Finds a reference among the files, where it would be if the main one were at its `$id`.
struct Neighbours {
    files: Arc<dyn Files>,
    main: String,
    base: String,
}

impl Retrieve for Neighbours {
    fn retrieve(&self, uri: &Uri<String>) -> Result<Value, Box<dyn Error + Send + Sync>> {
        let (uri, mut folder, mut up) = (uri.as_str(), self.base.as_str(), String::new());
        while let Some((outer, _)) = folder.rsplit_once('/').filter(|(outer, _)| outer.contains("//")) {
            if let Some(rest) = uri.strip_prefix(outer).and_then(|rest| rest.strip_prefix('/')) {
                return Ok(read(&beside(&self.main, &(up + rest)), &*self.files)?);
            }
            (folder, up) = (outer, up + "../");
        }
        Ok(read(uri, &*self.files)?)
    }
}

impl Validator {
    pub fn compile(file: &str, files: Arc<dyn Files>) -> Result<Self, String> {
        let schema = read(file, &*files)?;
        let id = schema["$id"].as_str().or(schema["id"].as_str()).map(str::to_owned);
        let own = format!("{BASE}schema.json");
        let base = id.clone().filter(|id| id.contains("//")).unwrap_or(own.clone());
        let validator = jsonschema::options()
            .with_base_uri(own)
            .with_retriever(Neighbours { files, main: file.into(), base })
            // The default engine backtracks.
            .with_pattern_options(PatternOptions::regex().size_limit(limits::BUNDLE_BYTES))
            .build(&schema)
            .map_err(|why| format!("{file}{}: {why}", why.instance_path()))?;
        let tags = schema["properties"].as_object().into_iter().flat_map(|it| it.keys().cloned()).collect();
        Ok(Self { validator, branches: branches(&schema), id, tags })
    }

    /// The first mistake, after its place.
    pub fn validate(&self, value: &Value) -> Result<(), (String, String)> {
        // To say where, the library gathers the mistakes of every branch at every depth.
        if self.branches.saturating_pow(depth(value)) > ERRORS_GATHERED {
            let why =
                || (String::new(), "it breaks its schema, and is too deep to find where among the branches".into());
            return if self.validator.is_valid(value) { Ok(()) } else { Err(why()) };
        }
        self.validator.validate(value).map_err(|why| {
            let shown = clip(&why.instance().to_string(), 80);
            (why.instance_path().to_string(), why.masked_with(shown).to_string())
        })
    }
}

fn inside(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|fields| fields.values()))
}

fn depth(value: &Value) -> u32 {
    inside(value).map(|it| 1 + depth(it)).max().unwrap_or(0)
}

/// Another file is taken to have two.
fn branches(schema: &Value) -> usize {
    let own = ["oneOf", "anyOf"].map(|key| schema[key].as_array().map_or(1, Vec::len));
    let elsewhere = schema["$ref"].as_str().filter(|it| !it.starts_with('#')).map(|_| 2);
    inside(schema).map(branches).chain(own).chain(elsewhere).max().unwrap_or(1)
}
