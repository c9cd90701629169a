//! A schema or a stylesheet, a line of `--`, and then a document to take through it.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::FutureExt as _;
use serde_json::{Value, json};
use wvm_schemas::{Bundle, Call, Catalogue, Claim, Host, Listing, Shelf, understand, xml};
use wvm_types::{Event, Name, Object, Problems, Time};

use crate::{NOW, host};

pub fn xsd(bytes: &[u8]) {
    let head = r#"<xs:schema xmlns:xs="http://www.w3.org/2001/XMLSchema">"#;
    read(bytes, "schema", [head, "</xs:schema>"]);
}

pub fn xslt(bytes: &[u8]) {
    let head = r#"<xsl:stylesheet version="1.0" xmlns:xsl="http://www.w3.org/1999/XSL/Transform" xmlns:n="urn:n">"#;
    read(bytes, "xslt", [head, "</xsl:stylesheet>"]);
}

fn read(bytes: &[u8], key: &str, [head, tail]: [&str; 2]) {
    let Ok(text) = xml::decode(bytes, "") else { return };
    let (file, documents) = text.split_once("\n--\n").unwrap_or(("", &text));
    let spec = serde_json::from_value(json!({"name": "b", key: "file"})).expect("it is a bundle's file");
    let (files, mut problems) =
        (BTreeMap::from([("file".to_owned(), [head, file, tail].concat())]), Problems::default());
    let (bundle, _) = Bundle::pack(spec, (files, None), &mut problems);
    let Ok(bundle) = problems.finish(Arc::new(bundle)) else { return };
    let mut only = Only(Catalogue::new(vec![bundle.listing.clone()]), bundle);
    for document in documents.lines().take(4) {
        let mut event = Event::new("t", "/".into(), "1".into(), NOW, host(), document.into());
        event.attributes.insert("datacontenttype".into(), "text/xml".into());
        event.attributes.insert("dataschema".into(), "wvm:schema/b".into());
        drop(understand(event, &mut only).now_or_never().expect("it has nothing to wait for"));
    }
}

/// A host with one bundle.
struct Only(Catalogue, Arc<Bundle>);

impl Shelf for Only {
    fn catalogue(&self) -> &Catalogue {
        &self.0
    }

    fn compiled(&self, _: &Listing) -> Option<Arc<Bundle>> {
        Some(self.1.clone())
    }
}

impl Host for Only {
    fn now(&self) -> Time {
        NOW
    }

    async fn look_up(&mut self, _: &Claim) -> bool {
        false
    }

    async fn fetch(&mut self, _: &Arc<Listing>) -> Result<(), String> {
        Err("there is no other bundle".into())
    }

    fn table(&self, _: &Name) -> Option<Object> {
        None
    }

    async fn run(&mut self, _: Call) -> Result<(Value, Option<Value>), String> {
        Err("there is no sandbox".into())
    }
}
