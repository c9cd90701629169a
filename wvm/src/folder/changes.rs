//! Works out what applying a folder would change, and signs the documents that do it. Nothing is sent from here.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::{Value, json};
use wvm_author::Uploads;
use wvm_fleet::clock;
use wvm_gauges::{Deployment, Holding, Inventory};
use wvm_protocol::{ByHost, HostGrants};
use wvm_schemas::Listing;
use wvm_types::{Digest, Name, Power, Signed, Signer, Span, Time, limits, to_json};
use wvm_worklet::Mandate;

use super::{
    Content, Folder, Id, Kind, Thing,
    differences::{Difference, differences},
    ownership::Ownership,
    signatures::Signatures,
};
use crate::operator::AppliedDocument;

/// A gauge that has not changed is signed again when it has this long left, or half its lifetime if that is less.
const RENEW_WITHIN: Span = Span::days(30);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Add,
    Change,
    /// It is the same, and gets this operator's signature: a gauge near its end, or a policy that is not in force.
    Sign,
    Remove,
    Unchanged,
    /// The folder applied it and no longer has it, and it is not being pruned.
    Orphaned,
    /// A policy that has been withdrawn by too few signers for some host.
    Lingering,
}

#[derive(Serialize)]
pub struct Change {
    #[serde(flatten)]
    pub id: Id,
    pub action: Action,
    pub path: Option<PathBuf>,
    pub differences: Vec<Difference>,
    /// The hosts that have yet to hear of it, each with the reason.
    pub pending: BTreeMap<Name, String>,
    /// What to send, if anything.
    #[serde(skip)]
    pub document: Option<Signed>,
    #[serde(skip)]
    pub uploads: Uploads,
    #[serde(skip)]
    pub is_made: bool,
    /// What the folder's inventory is to say of it afterwards.
    #[serde(skip)]
    pub(super) holding: Option<Holding>,
}

impl Change {
    fn new(id: &Id, action: Action, document: Option<Signed>, holding: Option<Holding>) -> Self {
        let (differences, pending, uploads) = Default::default();
        Self { id: id.clone(), action, path: None, differences, pending, document, uploads, is_made: false, holding }
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    pub prunes: bool,
    pub is_dry: bool,
}

pub struct Comparison {
    /// In the order in which they are to be made.
    pub changes: Vec<Change>,
    /// The gauges of the folder as the fleet will have them.
    pub gauges: Vec<AppliedDocument>,
    ownership: Ownership,
}

impl Comparison {
    /// The folder's inventory with the changes that have been made, if that differs from the fleet's.
    pub fn inventory(&self) -> Option<Inventory> {
        self.ownership.inventory_after(&self.changes)
    }
}

/// What a document says, without when it was signed or by whom.
fn describe(document: &AppliedDocument) -> Option<(Id, Value)> {
    let Deployment { name, gauge, modules, schema, policy, .. } = &document.deployment;
    let (kind, name, description) = if let Some(gauge) = gauge {
        let mut description = gauge.clone();
        description["modules"] = json!(modules);
        for (template, charter) in &document.charters {
            let mut worklet: Value = serde_json::from_str(charter.manifest.get()).ok()?;
            worklet["modules"] = json!(charter.modules);
            description["worklet"][template.trim_end_matches('/')] = worklet;
        }
        (Kind::Gauge, name.to_string(), description)
    } else if let Some(listing) = schema {
        (Kind::Schema, listing.to_string(), json!(listing))
    } else {
        let policy = policy.as_ref()?;
        (Kind::Policy, policy.name.to_string(), policy.versions.first()?.file.clone().unwrap_or_default())
    };
    Some((Id { kind, name }, description))
}

fn digest_of(description: &Value) -> Digest {
    Digest::of(&to_json(description))
}

/// When a gauge can launch no more.
fn end_of(document: &AppliedDocument) -> Time {
    let until = |mandate: &Mandate| if let Mandate::Template(bounds) = mandate { Some(bounds.until) } else { None };
    document.charters.values().filter_map(|charter| until(&charter.mandate)).fold(document.signer.not_after, Time::min)
}

/// What the fleet has now.
struct Present<'a> {
    signer: &'a Signer,
    options: Options,
    /// The latest word on each thing, without the policies that have been withdrawn.
    things: BTreeMap<Id, (AppliedDocument, Value)>,
    signatures: Signatures<'a>,
    ownership: Ownership,
}

impl Present<'_> {
    fn compare(&self, id: &Id, Thing { path, content }: &Thing) -> Result<(Change, AppliedDocument)> {
        let (signer, now) = (self.signer, clock::now());
        let (signed, uploads) = match content {
            Content::Schema(files) => {
                (signer.sign(&Deployment::of_schema(files.bundle.listing.clone(), now)), files.uploads.clone())
            }
            Content::Policy(file) => (self.signatures.sign(&file.name, Some(file.json.clone())), Uploads::new()),
            Content::Gauge(files) => (files.sign(signer)?, files.uploads.clone()),
        };
        limits::check_size(&id.to_string(), signed.size(), limits::DEPLOYMENT_BYTES).map_err(anyhow::Error::msg)?;
        let wanted = AppliedDocument::read(&signed, signer.identity.clone())?;
        let description = describe(&wanted).map(|(_, description)| description).unwrap_or_default();
        let wants_signature = |present| match content {
            Content::Schema(_) => false,
            Content::Policy(file) => self.signatures.is_wanted(&file.name, Some(&file.json), !self.options.is_dry),
            Content::Gauge(files) => {
                let soon = now + RENEW_WITHIN.min(Span::of(files.gauge.lifetime.duration() / 2));
                end_of(present) < end_of(&wanted).min(soon)
            }
        };
        let (action, differences) = match self.things.get(id) {
            None => (Action::Add, Vec::new()),
            Some((_, present)) if *present != description => (Action::Change, differences(present, &description)),
            Some((present, _)) if wants_signature(present) => (Action::Sign, Vec::new()),
            Some(_) => (Action::Unchanged, Vec::new()),
        };
        let since = self.ownership.holding(id).filter(|_| action != Action::Add).map_or(now, |holding| holding.since);
        let holding = Holding { digest: digest_of(&description), since };
        let change = Change::new(id, action, (action != Action::Unchanged).then_some(signed), Some(holding));
        Ok((Change { path: Some(path.clone()), differences, uploads, ..change }, wanted))
    }

    /// What becomes of a thing that is not in the folder, if the folder applied it and nobody has changed it since.
    fn orphan(&self, id: &Id) -> Option<Change> {
        let (AppliedDocument { deployment, .. }, description) = self.things.get(id)?;
        let holding = self.ownership.owned(id).filter(|holding| holding.digest == digest_of(description))?;
        Some(match &deployment.policy {
            _ if !self.options.prunes => Change::new(id, Action::Orphaned, None, Some(holding)),
            // It may take further signers, who find it through the inventory.
            Some(policy) => {
                Change::new(id, Action::Remove, Some(self.signatures.sign(&policy.name, None)), Some(holding))
            }
            None => {
                let removal = self.signer.sign(&Deployment::removal(deployment.name.clone(), clock::now()));
                Change::new(id, Action::Remove, Some(removal), None)
            }
        })
    }

    /// The same for a policy that one operator has withdrawn, and that hosts may keep until others have too.
    fn half_withdrawn(&self, name: &Name) -> Option<Change> {
        let id = Id { kind: Kind::Policy, name: name.to_string() };
        let holding =
            self.ownership.owned(&id).filter(|_| !self.things.contains_key(&id) && self.signatures.may_linger(name))?;
        let signs = self.options.prunes && self.signatures.is_wanted(name, None, !self.options.is_dry);
        let action = match signs {
            true => Action::Remove,
            false if self.signatures.is_in_force(name) => Action::Lingering,
            false => Action::Unchanged,
        };
        Some(Change::new(&id, action, signs.then(|| self.signatures.sign(name, None)), Some(holding)))
    }
}

/// Refuses a schema that covers what another does.
pub fn check_claims<'a>(listing: &Listing, others: impl IntoIterator<Item = &'a Listing>) -> Result<()> {
    for other in others.into_iter().filter(|other| other.name != listing.name) {
        if let Some(claim) = other.covers.iter().find(|claim| listing.covers.contains(claim)) {
            bail!(
                "{other} covers {claim} already: make {listing} a revision of {}, narrow `tags`, or `wvm schema rm {other}`",
                other.name
            );
        }
    }
    Ok(())
}

impl Folder {
    /// `hosts` says what has become of the policies among `documents`.
    pub fn compare(
        &self,
        signer: &Signer,
        mut documents: Vec<AppliedDocument>,
        hosts: &ByHost<HostGrants>,
        options: Options,
    ) -> Result<Comparison> {
        let signatures = Signatures::new(signer, &documents, hosts);
        let inventories = documents.iter().filter_map(|it| it.deployment.inventory.clone()).collect();
        documents.sort_by_key(|document| document.deployment.issued);
        let described = |document| describe(&document).map(|(id, description)| (id, (document, description)));
        let mut things = BTreeMap::new();
        things.extend(documents.into_iter().filter_map(described));
        things.retain(|_, (_, description): &mut (_, Value)| !description.is_null());
        let ownership = Ownership::new(self.name.as_ref(), inventories);
        let present = Present { signer, options, things, signatures, ownership };

        let orphans = present.things.keys().rev().filter_map(|id| present.orphan(id));
        let withdrawn = present.signatures.policies().filter_map(|name| present.half_withdrawn(name));
        let mut changes = Vec::from_iter(orphans.chain(withdrawn).filter(|it| !self.things.contains_key(&it.id)));
        let mut wanted = BTreeMap::new();
        for (id, thing) in &self.things {
            let (change, document) = present.compare(id, thing)?;
            wanted.extend(change.document.is_some().then(|| (id.clone(), document)));
            changes.push(change);
        }

        let mut outcome = BTreeMap::from_iter(present.things.into_iter().map(|(id, (document, _))| (id, document)));
        for change in changes.iter().filter(|change| change.action == Action::Remove) {
            outcome.remove(&change.id);
        }
        outcome.extend(wanted);
        let listings =
            || outcome.iter().filter_map(|(id, document)| Some((id, &**document.deployment.schema.as_ref()?)));
        for (_, listing) in listings().filter(|(id, _)| self.things.contains_key(id)) {
            check_claims(listing, listings().map(|(_, other)| other))?;
        }
        outcome.retain(|id, _| id.kind == Kind::Gauge && self.things.contains_key(id));
        // A viewer can only compare, so what hosts grant to the viewer says nothing of a gauge.
        outcome.retain(|_, gauge| gauge.signer.may(Power::Run).is_ok());
        Ok(Comparison { changes, gauges: outcome.into_values().collect(), ownership: present.ownership })
    }
}
