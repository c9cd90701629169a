//! A worklet's own tuples, during one attempt. A run carries them in its state. A resident keeps them in
//! pages, so that a round rewrites only what it touches and a move copies them without reading them.

use std::collections::{BTreeMap, btree_map::Entry};

use serde::Deserialize as _;
use serde_json::{Value, json};
use wvm_adapters::daemon::tuples::{Tuple, TupleStorage};
use wvm_types::{Digest, RunId, Time, limits, to_json};

/// The key of the state that has them.
const IN_STATE: &str = "wvm.tuples";

/// Reads a resident's topic record of this key.
pub type Load = Box<dyn Fn(RunId, &str) -> Result<Option<Vec<u8>>, String> + Send>;
type Page = BTreeMap<String, Tuple>;

/// Where a resident's are, and how much they are.
#[derive(Clone, Copy, Debug)]
pub struct Pages {
    pub resident: RunId,
    pub bytes: usize,
}

/// The pages that an attempt has changed, by their topic records' keys, and the size of all pages with those.
#[derive(Debug, Default)]
pub struct Changes(pub Vec<(String, Vec<u8>)>, pub usize);

struct Open {
    page: Page,
    /// As it was stored.
    bytes: usize,
    is_changed: bool,
}

pub struct Own<'a> {
    state: &'a Value,
    pages: Option<Pages>,
    open: BTreeMap<u8, Open>,
    /// How much has been put. It bounds the memory until the pages are measured.
    written: usize,
    load: Load,
}

fn page_of(key: &str) -> u8 {
    Digest::of(key.as_bytes()).as_bytes()[0]
}

fn topic_record(page: u8) -> String {
    format!("{}{page:02x}", crate::topics::TUPLES)
}

fn check(bytes: usize) -> Result<(), String> {
    limits::check_size("what the worklet keeps in tuples", bytes, limits::OWN_TUPLE_BYTES)
}

impl<'a> Own<'a> {
    pub fn new(state: &'a Value, pages: Option<Pages>, load: Load) -> Self {
        Self { state, pages, open: BTreeMap::new(), written: 0, load }
    }

    /// A page that a resident has never written is as its run had it.
    fn open(&mut self, number: u8) -> Result<&mut Open, String> {
        let place = match self.open.entry(number) {
            Entry::Occupied(open) => return Ok(open.into_mut()),
            Entry::Vacant(place) => place,
        };
        let stored = self.pages.map(|pages| (self.load)(pages.resident, &topic_record(number))).transpose()?.flatten();
        let page = match (&stored, &self.state[IN_STATE][format!("{number:02x}")]) {
            (Some(json), _) => serde_json::from_slice(json),
            (None, Value::Null) => Ok(Page::new()),
            (None, carried) => Page::deserialize(carried),
        };
        let page = page.map_err(|why| format!("its tuples cannot be read: {why}"))?;
        Ok(place.insert(Open { page, bytes: stored.map_or(0, |json| json.len()), is_changed: false }))
    }

    /// Puts a run's changes into the `state` that its junction gave, and gives a resident's.
    pub fn close(self, state: &mut Option<Value>, now: Time) -> Result<Changes, String> {
        check(self.written)?;
        let mut changes = Changes(Vec::new(), self.pages.map_or(0, |pages| pages.bytes));
        for (number, Open { mut page, bytes, .. }) in self.open.into_iter().filter(|(_, it)| it.is_changed) {
            page.retain(|_, tuple| tuple.is_live(now));
            if self.pages.is_some() {
                let json = to_json(&page);
                changes.1 = (changes.1 + json.len()).saturating_sub(bytes);
                changes.0.push((topic_record(number), json));
            } else if let Some(state) = state.get_or_insert_with(|| self.state.clone()).as_object_mut() {
                let carried = state.entry(IN_STATE).or_insert(json!({})).as_object_mut();
                carried
                    .ok_or(format!("`{IN_STATE}` in the state is for tuples"))?
                    .insert(format!("{number:02x}"), json!(page));
            }
        }
        state.iter().try_for_each(|state| {
            limits::check_json("the state, with the run's tuples,", state, limits::STATE_BYTES)
        })?;
        check(changes.1).map(|()| changes)
    }
}

impl TupleStorage for Own<'_> {
    fn get(&mut self, key: &str) -> Result<Option<Tuple>, String> {
        Ok(self.open(page_of(key))?.page.get(key).cloned())
    }

    fn set(&mut self, key: &str, tuple: Option<Tuple>) -> Result<(), String> {
        let size = |tuple: Option<&Tuple>| tuple.map_or(0, |it| key.len() + to_json(it).len());
        let (added, open) = (size(tuple.as_ref()), self.open(page_of(key))?);
        open.is_changed = true;
        let replaced = match tuple {
            Some(tuple) => open.page.insert(key.to_owned(), tuple),
            None => open.page.remove(key),
        };
        check(self.written)?;
        self.written = (self.written + added).saturating_sub(size(replaced.as_ref()));
        check(self.written)
    }

    fn scan(&mut self, from: &str, visit: &mut dyn FnMut(&str, &Tuple) -> bool) -> Result<(), String> {
        (0..=u8::MAX).try_for_each(|number| self.open(number).map(drop))?;
        let range = (std::ops::Bound::Included(from), std::ops::Bound::Unbounded);
        let mut pages: Vec<_> = self.open.values().map(|it| it.page.range::<str, _>(range)).collect();
        let mut heads: BTreeMap<&String, (&Tuple, usize)> = pages
            .iter_mut()
            .enumerate()
            .filter_map(|(index, page)| page.next().map(|(key, tuple)| (key, (tuple, index))))
            .collect();
        while let Some((_, (_, index))) = heads.pop_first().filter(|(key, (tuple, _))| visit(key, tuple)) {
            heads.extend(pages[index].next().map(|(key, tuple)| (key, (tuple, index))));
        }
        Ok(())
    }
}
