//! One event's way from what its sender wrote to what rules read.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use serde_json::Value;
use wvm_types::{Event, Name, Object, Time, limits};

use crate::{
    Bundle, Call, Catalogue, Claim, Listing, Reason, Rejection,
    parts::{Finder, Otherwise, Part, SCHEMA_KEY, Stop},
    processor::Work,
    shape::Done,
    xml::{self, Element},
};

const DATASCHEMA: &str = "dataschema";
const CONTENT_TYPE: &str = "datacontenttype";
/// No XML has it, so it can stand around the number of a part in the text of another.
const HOLE: char = '\0';

/// The bundles that a host has at this moment.
pub trait Shelf {
    fn catalogue(&self) -> &Catalogue;

    fn compiled(&self, listing: &Listing) -> Option<Arc<Bundle>>;
}

pub trait Host: Shelf + Send {
    fn now(&self) -> Time;

    /// Tries to get a claim into the catalogue, and says whether that has changed.
    fn look_up(&mut self, claim: &Claim) -> impl Future<Output = bool> + Send;

    /// Gets a bundle onto the shelf.
    fn fetch(&mut self, listing: &Arc<Listing>) -> impl Future<Output = Result<(), String>> + Send;

    /// The table of the bundle with this [`Listing::key`] as the last event left it, if one has.
    fn table(&self, key: &Name) -> Option<Object>;

    /// Runs a junction in the sandbox. Gives its output, and its state if it changed that.
    fn run(&mut self, call: Call) -> impl Future<Output = Result<(Value, Option<Value>), String>> + Send;
}

#[derive(Default)]
pub struct Understood {
    /// Nothing if it was dropped.
    pub event: Option<Event>,
    /// Those that had a say in it, by [`Listing::key`], each with its table if that changed.
    pub bundles: BTreeMap<Name, Option<Object>>,
}

/// Whether an event is for [`understand`]. All others go straight to the rules.
pub fn names_a_schema(event: &Event) -> bool {
    named_schema(event).is_some() || xml_of(event).is_some()
}

fn named_schema(event: &Event) -> Option<&str> {
    event.attributes.get(DATASCHEMA).and_then(Value::as_str).or_else(|| event.data[SCHEMA_KEY].as_str())
}

fn xml_of(event: &Event) -> Option<&str> {
    let is_labelled = || event.attributes.get(CONTENT_TYPE).and_then(Value::as_str).is_some_and(xml::is_xml);
    event.data.as_str().filter(|text| text.starts_with("<?xml") || is_labelled())
}

/// Validates and processes each part of an event, the inner ones first.
pub async fn understand(mut event: Event, host: &mut impl Host) -> Result<Understood, Rejection> {
    let mut work = Work::new(&event);
    if let Some(uri) = named_schema(&event) {
        let bundle = patiently(host, |finder| finder.bundle(finder.named(uri)?)).await?;
        if bundle.packs() {
            let payload = work.package(&bundle, event.data.take(), host).await;
            event.data = payload.map_err(|why| Reason::Processor.at("", why))?;
            if event.data.is_null() {
                return Ok(work.finish(None));
            }
            let kind = if event.data.is_string() { "application/xml" } else { "application/json" };
            event.attributes.insert(CONTENT_TYPE.into(), kind.into());
            event
                .attributes
                .entry(DATASCHEMA.into())
                .or_insert_with(|| format!("wvm:schema/{}", bundle.listing).into());
            event.check().map_err(|why| Reason::Processor.at("", why))?;
        }
    }
    let (parts, sources) = patiently(host, |finder| take_apart(&event, finder.host)).await?;
    let (mut done, mut texts) = (Vec::<Option<Done>>::new(), Vec::<String>::new());
    let mut dropped = Vec::new();
    for (index, Part { bundle, place, node, first_inner }) in parts.into_iter().enumerate() {
        let is_emptied = first_inner < index && dropped[first_inner..].iter().all(|it| *it);
        let data = node.fill(&mut done).filter(|_| !is_emptied);
        let mut source = sources.get(index).map(|(name, text)| (name.as_str(), fill_holes(text, &mut texts)));
        let result = match data {
            Some(it) => work.process(&bundle, (it.data, source.as_mut()), &mut event, host).await,
            None => Ok(None),
        };
        let result = result.map_err(|why| Reason::Processor.at(&place, format!("{}: {why}", bundle.listing)))?;
        texts.push(source.filter(|_| result.is_some()).map(|(_, text)| text).unwrap_or_default());
        dropped.push(result.is_none());
        done.push(result);
    }
    let Some(root) = done.pop().flatten() else { return Ok(work.finish(None)) };
    event.data = root.data;
    event.attributes.insert(CONTENT_TYPE.into(), "application/json".into());
    event.check_foreign().map_err(|why| Reason::Processor.at("", why))?;
    Ok(work.finish(Some(event)))
}

fn fill_holes(text: &str, texts: &mut [String]) -> String {
    let piece = |(index, piece): (usize, &str)| match piece.parse::<usize>() {
        Ok(part) if index % 2 == 1 => std::mem::take(&mut texts[part]),
        _ => piece.to_owned(),
    };
    text.split(HOLE).enumerate().map(piece).collect()
}

/// Walks again each time that the host has found what the walk stopped for.
async fn patiently<T>(
    host: &mut impl Host,
    walk: impl Fn(Finder<'_, '_, '_>) -> Result<T, Stop>,
) -> Result<T, Rejection> {
    // Each bundle may have to be looked up, and then fetched.
    for _ in 0..=2 * (limits::EVENT_BUNDLES + 1) {
        let stop = match walk(Finder::new(host)) {
            Ok(found) => return Ok(found),
            Err(stop) => stop,
        };
        match stop {
            Stop::Rejected(rejection) => return Err(rejection),
            Stop::Unfetched(listing, place) => {
                host.fetch(&listing)
                    .await
                    .map_err(|why| Reason::Unavailable.at(&place, format!("{listing}: {why}")))?;
            }
            Stop::Unknown(claim, _) if host.look_up(&claim).await => {}
            Stop::Unknown(claim, place) => {
                return Err(Reason::Unknown.at(&place, format!("no bundle covers {claim}: `wvm schema add` one")));
            }
        }
    }
    Err(Reason::Unavailable.at("", "its bundles kept changing while it was read"))
}

/// The parts, and if a stylesheet is among their processors, the name and the text of each.
type Pieces = (Vec<Part>, Vec<(String, String)>);

fn take_apart(event: &Event, shelf: &dyn Shelf) -> Result<Pieces, Stop> {
    let root =
        xml_of(event).map(xml::parse).transpose().map_err(|why| Stop::Rejected(Reason::Malformed.at("", why)))?;
    let mut finder = Finder::new(shelf);
    let named = named_schema(event).map(|uri| finder.named(uri)).transpose()?;
    match (&root, named) {
        (Some(root), Some(listing)) => finder.within(root.local(), |it| it.xml_part(listing, root)),
        (Some(root), None) => finder.within(root.local(), |it| it.foreign(root, Otherwise::Unknown)),
        (None, Some(listing)) => finder.json_part(listing, &event.data),
        (None, None) => Err(Stop::Rejected(Reason::Malformed.at("", "it names no schema"))),
    }?;
    let Finder { parts, elements, .. } = finder;
    let sources = if parts.iter().any(|part| part.bundle.has_stylesheet()) { sources(&elements) } else { Vec::new() };
    Ok((parts, sources))
}

fn sources(elements: &[&Element<'_>]) -> Vec<(String, String)> {
    let address = |element: &Element<'_>| std::ptr::from_ref(element).addr();
    let numbers: HashMap<usize, usize> = elements.iter().enumerate().map(|(index, it)| (address(it), index)).collect();
    let source = |element: &&Element<'_>| {
        let mut text = String::new();
        element.write(&mut text, &mut |inner, out| {
            numbers.get(&address(inner)).map(|number| out.push_str(&format!("{HOLE}{number}{HOLE}"))).is_some()
        });
        (element.local().to_owned(), text)
    };
    elements.iter().map(source).collect()
}
