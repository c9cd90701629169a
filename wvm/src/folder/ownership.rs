//! Which folder each thing in the fleet belongs to, by the folders' inventories.

use wvm_gauges::{Holding, Inventory};
use wvm_types::Name;

use super::{Change, Id};

pub(super) struct Ownership {
    /// That of the folder which is being applied. A lone file has none.
    own: Option<Inventory>,
    others: Vec<Inventory>,
}

impl Ownership {
    pub fn new(folder: Option<&Name>, mut inventories: Vec<Inventory>) -> Self {
        let known = inventories.extract_if(.., |it| Some(&it.folder) == folder).next();
        let empty = || folder.map(|folder| Inventory { folder: folder.clone(), things: Default::default() });
        Self { own: known.or_else(empty), others: inventories }
    }

    /// What this folder's inventory says of a thing.
    pub fn holding(&self, id: &Id) -> Option<Holding> {
        self.own.as_ref()?.things.get(&id.to_string()).copied()
    }

    /// The same, unless another folder has taken the thing over.
    pub fn owned(&self, id: &Id) -> Option<Holding> {
        let key = id.to_string();
        let mut others = self.others.iter().filter_map(|inventory| inventory.things.get(&key));
        self.holding(id).filter(|own| others.all(|other| other.since <= own.since))
    }

    /// The folder's inventory after those of these changes that have been made, if that differs.
    pub fn inventory_after(&self, changes: &[Change]) -> Option<Inventory> {
        let own = self.own.as_ref()?;
        let holding = |it: &Change| if it.document.is_none() || it.is_made { it.holding } else { self.holding(&it.id) };
        let things = changes.iter().filter_map(|change| Some((change.id.to_string(), holding(change)?))).collect();
        (things != own.things).then(|| Inventory { folder: own.folder.clone(), things })
    }
}
