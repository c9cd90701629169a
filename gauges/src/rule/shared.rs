//! What hosts tell each other of a rule's key, so that its episodes, its cooldown and its budget outlive any one of them.
//!
//! Each host writes only its own record of a key, and reads everyone's before it judges that key.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use wvm_types::{Name, Time, limits};

use super::{
    firings::Firings,
    memory::{Episode, FORGET_RESOLVED, Key},
};

/// Which key is meant.
#[derive(Clone, Copy)]
pub struct KeyId<'a> {
    pub gauge: &'a Name,
    /// The rule's part of the gauge.
    pub part: &'a str,
    /// The host, if the rule runs on each for itself. The same key on two hosts is then two things.
    pub host: Option<&'a Name>,
    pub key: &'a str,
}

/// One incarnation's record of one key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyRecord {
    firings: Firings,
    /// The episodes that it has fired for or seen end.
    episodes: BTreeMap<String, Acted>,
}

/// Of two records of one episode, the greater is the later. So no two hosts' clocks are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Acted {
    /// When it was fired for, and later than any earlier firing for an episode with the same id.
    fired: Time,
    ended: Option<Time>,
}

/// The records of one key.
#[derive(Default)]
pub struct KeyRecords {
    pub own: KeyRecord,
    pub others: Vec<KeyRecord>,
}

/// The id of the one episode that samples or occurrences give a key. An alert's has its fingerprint.
const OF_SAMPLES: &str = "";

fn open_episodes(key: &Key) -> BTreeSet<String> {
    key.episodes.iter().filter(|(_, it)| it.dispatched && !it.resolved).map(|(id, _)| id.clone()).collect()
}

/// A key while it is being judged, with all that the fleet knows of it.
pub(super) struct Sharing {
    own: KeyRecord,
    episodes: BTreeMap<String, Acted>,
    /// The key's firings, and the episodes that it had fired for and that were open, before it was judged.
    before: (Firings, BTreeSet<String>),
}

impl KeyRecords {
    fn episodes(&self) -> BTreeMap<String, Acted> {
        let mut merged = BTreeMap::<String, Acted>::new();
        for (id, acted) in self.others.iter().chain([&self.own]).flat_map(|record| &record.episodes) {
            merged.entry(id.clone()).and_modify(|known| *known = (*known).max(*acted)).or_insert(*acted);
        }
        merged
    }

    /// Whether some host has fired for trouble that none has seen end.
    pub(super) fn has_open_episode(&self) -> bool {
        self.episodes().values().any(|acted| acted.ended.is_none())
    }

    /// Brings a key up to date with what other hosts have done.
    pub(super) fn apply_to(self, key: &mut Key, now: Time) -> Sharing {
        key.elsewhere = key.firings.lacking(self.others.iter().map(|record| &record.firings));
        let episodes = self.episodes();
        for (id, Acted { fired, ended }) in &episodes {
            let is_alert = id != OF_SAMPLES;
            let new = |resolved| Episode {
                since: *fired,
                seen: is_alert.then_some(now),
                dispatched: true,
                resolved,
                held: None,
            };
            match (key.episodes.get_mut(id), ended) {
                (None, None) => drop(key.episodes.insert(id.clone(), new(false))),
                (None, Some(ended)) if is_alert && now < *ended + FORGET_RESOLVED => {
                    key.episodes.insert(id.clone(), Episode { seen: Some(*ended), ..new(true) });
                }
                (Some(episode), None) if !episode.dispatched && !episode.resolved => {
                    episode.dispatched = true;
                    episode.held = None;
                }
                (Some(episode), Some(ended)) if episode.dispatched && !episode.resolved => match is_alert {
                    true => *episode = Episode { seen: Some(*ended), ..new(true) },
                    false => drop(key.episodes.remove(id)),
                },
                _ => {}
            }
        }
        Sharing { own: self.own, episodes, before: (key.firings.clone(), open_episodes(key)) }
    }
}

impl Sharing {
    /// This host's new record of the key, if judging it has changed that.
    pub(super) fn finish(self, key: &Key, now: Time) -> Option<KeyRecord> {
        let Self { mut own, episodes, before: (firings, was_open) } = self;
        let is_open = open_episodes(key);
        if firings == key.firings && was_open == is_open {
            return None;
        }
        own.firings = key.firings.clone();
        for id in is_open.difference(&was_open) {
            let fired =
                episodes.get(id).map_or(now, |earlier| now.max(Time::from_millis(earlier.fired.as_millis() + 1)));
            own.episodes.insert(id.clone(), Acted { fired, ended: None });
        }
        for id in was_open.difference(&is_open) {
            own.episodes
                .insert(id.clone(), Acted { fired: episodes.get(id).map_or(now, |it| it.fired), ended: Some(now) });
        }
        while own.episodes.len() > limits::KEY_EPISODES {
            let oldest =
                own.episodes.iter().min_by_key(|(_, it)| (it.ended.is_none(), it.fired)).map(|(id, _)| id.clone());
            own.episodes.remove(&oldest.unwrap_or_default());
        }
        Some(own)
    }
}
