//! What operators and rules remember. It is stored a row at a time, so an event costs the same however much there is.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hasher as _},
    sync::Arc,
};

use lru::LruCache;
use serde::{Serialize, de::DeserializeOwned};
use wvm_types::{ClockStep, Time, limits, to_json};

/// A row to write, or without JSON to remove.
pub(crate) type Change = (String, Option<Vec<u8>>);

/// The rows of one collection start with a letter of its own.
pub(crate) trait Rows {
    /// Takes back a row that [`Rows::changes`] gave, if it is one of its own.
    fn restore(&mut self, row: &str, json: &[u8]) -> serde_json::Result<()>;

    /// Those since the last call.
    fn changes(&mut self, into: &mut Vec<Change>);

    fn has_changes(&self) -> bool;

    /// Moves all its times with a step of the wall clock.
    fn follow_clock(&mut self, step: ClockStep);

    /// Drops all that it holds.
    fn clear(&mut self);

    /// How many items it holds, and how many it has dropped for want of room.
    fn size(&self) -> (usize, u64);
}

/// The state of one key.
pub(crate) trait Keyed: Default + Serialize + DeserializeOwned {
    /// Whether it can be forgotten.
    fn is_blank(&self) -> bool;

    /// Moves all its times with a step of the wall clock, since each of them measures a length.
    fn follow_clock(&mut self, step: ClockStep);

    fn due(&self) -> Option<Time> {
        None
    }
}

struct Slot<T> {
    value: T,
    is_dirty: bool,
    /// The hash of its row, if it has one.
    stored: Option<u64>,
    bytes: usize,
}

pub(crate) struct Store<T> {
    letter: char,
    slots: LruCache<Arc<str>, Slot<T>>,
    timers: BTreeSet<(Time, Arc<str>)>,
    dirty: Vec<Arc<str>>,
    removed: Vec<Arc<str>>,
    /// Of all its rows.
    bytes: usize,
    dropped: u64,
}

fn hash(json: &[u8]) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    hasher.write(json);
    Some(hasher.finish())
}

impl<T: Keyed> Store<T> {
    pub fn new(letter: char) -> Self {
        let (timers, dirty, removed) = Default::default();
        Self { letter, slots: LruCache::unbounded(), timers, dirty, removed, bytes: 0, dropped: 0 }
    }

    pub fn get(&self, key: &str) -> Option<&T> {
        self.slots.peek(key).map(|slot| &slot.value)
    }

    /// The most recently used first.
    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &T)> + Clone {
        self.slots.iter().map(|(key, slot)| (key, &slot.value))
    }

    pub fn due(&self) -> Option<Time> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// A key whose time has come. It stays so until an update moves its time on.
    pub fn first_due(&self, now: Time) -> Option<Arc<str>> {
        self.timers.first().filter(|(due, _)| *due <= now).map(|(_, key)| key.clone())
    }

    /// Changes one key, and keeps the timers and the rows to write in step.
    pub fn update<R>(&mut self, key: &str, change: impl FnOnce(&mut T) -> R) -> R {
        let Some((key, slot)) = self.slots.get_key_value_mut(key) else {
            let mut value = T::default();
            let result = change(&mut value);
            if !value.is_blank() {
                self.insert(key.into(), Slot { value, is_dirty: true, stored: None, bytes: 0 });
            }
            return result;
        };
        let before = slot.value.due();
        let (result, after) = (change(&mut slot.value), slot.value.due());
        if before != after {
            if let Some(due) = before {
                self.timers.remove(&(due, key.clone()));
            }
            self.timers.extend(after.map(|due| (due, key.clone())));
        }
        if slot.value.is_blank() {
            let key = key.clone();
            self.remove(key);
        } else if !std::mem::replace(&mut slot.is_dirty, true) {
            self.dirty.push(key.clone());
        }
        result
    }

    fn insert(&mut self, key: Arc<str>, slot: Slot<T>) {
        self.timers.extend(slot.value.due().map(|due| (due, key.clone())));
        self.dirty.extend(slot.is_dirty.then(|| key.clone()));
        self.bytes += slot.bytes;
        self.slots.put(key, slot);
        self.make_room();
    }

    fn make_room(&mut self) {
        while (self.slots.len() > limits::KEYS || self.bytes > limits::KEYS_BYTES)
            && let Some((oldest, _)) = self.slots.peek_lru()
        {
            self.dropped += 1;
            self.remove(oldest.clone());
        }
    }

    fn remove(&mut self, key: Arc<str>) {
        let Some(slot) = self.slots.pop(&key) else { return };
        self.bytes -= slot.bytes;
        if let Some(due) = slot.value.due() {
            self.timers.remove(&(due, key.clone()));
        }
        self.removed.extend(slot.stored.map(|_| key));
    }

    pub fn keys(&self) -> Vec<Arc<str>> {
        self.iter().map(|(key, _)| key.clone()).collect()
    }
}

impl<T: Keyed> Rows for Store<T> {
    fn restore(&mut self, row: &str, json: &[u8]) -> serde_json::Result<()> {
        if let Some(key) = row.strip_prefix(self.letter) {
            self.insert(
                key.into(),
                Slot { value: serde_json::from_slice(json)?, is_dirty: false, stored: hash(json), bytes: json.len() },
            );
        }
        Ok(())
    }

    fn changes(&mut self, into: &mut Vec<Change>) {
        into.extend(self.removed.drain(..).map(|key| (format!("{}{key}", self.letter), None)));
        for key in self.dirty.drain(..) {
            let Some(slot) = self.slots.peek_mut(&key) else { continue };
            let json = to_json(&slot.value);
            let stored = hash(&json);
            (slot.is_dirty, self.bytes, slot.bytes) = (false, self.bytes - slot.bytes + json.len(), json.len());
            if std::mem::replace(&mut slot.stored, stored) != stored {
                into.push((format!("{}{key}", self.letter), Some(json)));
            }
        }
        self.make_room();
    }

    fn has_changes(&self) -> bool {
        !self.dirty.is_empty() || !self.removed.is_empty()
    }

    fn follow_clock(&mut self, step: ClockStep) {
        // The least recently used first, so that the order stays.
        for key in self.keys().iter().rev() {
            self.update(key, |value| value.follow_clock(step));
        }
    }

    fn clear(&mut self) {
        self.dropped += self.slots.len() as u64;
        self.keys().into_iter().for_each(|key| self.remove(key));
    }

    fn size(&self) -> (usize, u64) {
        (self.slots.len(), self.dropped)
    }
}

const QUEUE_LETTER: char = 'q';

/// Items in the order of their times, and then of their coming.
#[derive(Default)]
pub(crate) struct Queue {
    items: BTreeMap<(i64, u64), Vec<u8>>,
    count: u64,
    bytes: usize,
    added: BTreeSet<(i64, u64)>,
    removed: Vec<(i64, u64)>,
    dropped: u64,
}

impl Queue {
    pub fn push(&mut self, time: Time, item: &impl Serialize) {
        let (json, place) = (to_json(item), (time.as_millis(), self.count));
        if self.bytes + json.len() > limits::QUEUE_BYTES {
            return self.dropped += 1;
        }
        self.added.insert(place);
        self.insert(place, json);
    }

    fn insert(&mut self, place: (i64, u64), json: Vec<u8>) {
        (self.count, self.bytes) = (self.count.max(place.1 + 1), self.bytes + json.len());
        self.items.insert(place, json);
    }

    pub fn first(&self) -> Option<Time> {
        self.items.keys().next().map(|(time, _)| Time::from_millis(*time))
    }

    /// As JSON.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.items.values().map(Vec::as_slice)
    }

    pub fn pop(&mut self) -> Option<Vec<u8>> {
        let (place, json) = self.items.pop_first()?;
        self.bytes -= json.len();
        self.removed.extend((!self.added.remove(&place)).then_some(place));
        Some(json)
    }
}

impl Rows for Queue {
    fn restore(&mut self, row: &str, json: &[u8]) -> serde_json::Result<()> {
        if let Some(place) = row.strip_prefix(QUEUE_LETTER) {
            self.insert(serde_json::from_str(place)?, json.to_vec());
        }
        Ok(())
    }

    fn changes(&mut self, into: &mut Vec<Change>) {
        let places = self.removed.drain(..).chain(std::mem::take(&mut self.added));
        into.extend(places.map(|it| (format!("{QUEUE_LETTER}[{},{}]", it.0, it.1), self.items.get(&it).cloned())));
    }

    fn has_changes(&self) -> bool {
        !self.added.is_empty() || !self.removed.is_empty()
    }

    fn follow_clock(&mut self, step: ClockStep) {
        let items: Vec<_> = std::iter::from_fn(|| Some((self.first()?, self.pop()?))).collect();
        for (time, json) in items {
            // The items of a queue that has no times are all at zero, and stay there.
            let place = (if time == Time::default() { 0 } else { (time + step).as_millis() }, self.count);
            self.added.insert(place);
            self.insert(place, json);
        }
    }

    fn clear(&mut self) {
        self.dropped += std::iter::from_fn(|| self.pop()).count() as u64;
    }

    fn size(&self) -> (usize, u64) {
        (self.items.len(), self.dropped)
    }
}
