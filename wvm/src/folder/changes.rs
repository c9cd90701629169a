//! Works out what applying a folder would change, and signs the documents that do it. Nothing is sent from here.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::{Value, json};
use wvm_author::Uploads;
use wvm_fleet::clock;
use wvm_gauges::{Deployment, Inventory, PolicySignature, PolicyVersion};
use wvm_protocol::HostGrants;
use wvm_schemas::Listing;
use wvm_types::{Digest, Name, Power, Signed, Span, Time, limits, to_json};
use wvm_worklet::Mandate;

use super::{
    Content, Folder, Id, Kind, Thing,
    differences::{Difference, differences},
};
use crate::operator::{AppliedDocument, Operator};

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
}

impl Change {
    fn new(id: &Id, action: Action, document: Option<Signed>) -> Self {
        let (differences, pending, uploads) = Default::default();
        Self { id: id.clone(), action, path: None, differences, pending, document, uploads }
    }
}

pub struct Comparison {
    /// In the order in which they are to be made.
    pub changes: Vec<Change>,
    /// The folder's new inventory, if that differs.
    pub inventory: Option<Signed>,
    /// The gauges of the folder as the fleet will have them.
    pub gauges: Vec<AppliedDocument>,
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
    operator: &'a Operator,
    /// The latest word on each thing, without the policies that have been withdrawn.
    things: BTreeMap<Id, (AppliedDocument, Value)>,
    /// What this operator has signed of each policy.
    own_versions: BTreeMap<Name, Vec<PolicyVersion>>,
    inventories: Vec<(Inventory, Time)>,
    hosts: &'a [HostGrants],
}

impl<'a> Present<'a> {
    fn new(operator: &'a Operator, mut documents: Vec<AppliedDocument>, hosts: &'a [HostGrants]) -> Self {
        let (things, own_versions, inventories) = Default::default();
        let mut present = Self { operator, things, own_versions, inventories, hosts };
        documents.sort_by_key(|document| document.deployment.issued);
        for document in documents {
            let Deployment { issued, policy, inventory, .. } = &document.deployment;
            present.inventories.extend(inventory.clone().map(|inventory| (inventory, *issued)));
            if let Some(policy) = policy.as_ref().filter(|_| document.signer.name == operator.signer().identity.name) {
                present.own_versions.insert(policy.name.clone(), policy.versions.clone());
            }
            if let Some((id, description)) = describe(&document) {
                present.things.insert(id, (document, description));
            }
        }
        present.things.retain(|_, (_, description)| !description.is_null());
        present
    }

    /// Without a `file` it withdraws the policy.
    fn sign_policy(&self, name: &Name, file: Option<Value>) -> Signed {
        let (signer, at) = (self.operator.signer(), clock::now());
        let earlier = self.own_versions.get(name).into_iter().flatten().filter(|version| version.file != file).cloned();
        let latest = PolicyVersion { at, file: file.clone() };
        let versions = [latest].into_iter().chain(earlier).take(limits::POLICY_VERSIONS).collect();
        signer.sign(&PolicySignature { name: name.clone(), versions }.issue(&signer.identity.name, at))
    }

    /// Whether some host has not followed the latest word on a policy, and this operator has yet to say the same.
    fn lacks_signature(&self, name: &Name, file: Option<&Value>) -> bool {
        let mut statuses = self.hosts.iter().flat_map(|host| &host.policies).filter(|status| status.name == *name);
        let own = self.own_versions.get(name).and_then(|versions| versions.first());
        let is_followed = |status: &wvm_protocol::PolicyStatus| status.problem.is_none();
        let is_own_older = |own: &PolicyVersion| {
            statuses
                .clone()
                .any(|it| it.in_force.as_ref().is_some_and(|it| it.at > own.at && it.digest != own.digest()))
        };
        own.is_none_or(|own| own.file.as_ref() != file || is_own_older(own)) && !statuses.all(is_followed)
    }

    fn compare(&self, id: &Id, Thing { path, content }: &Thing) -> Result<(Change, AppliedDocument, Digest)> {
        let (signer, now) = (self.operator.signer(), clock::now());
        let (signed, uploads) = match content {
            Content::Schema(files) => {
                (signer.sign(&Deployment::of_schema(files.bundle.listing.clone(), now)), files.uploads.clone())
            }
            Content::Policy(file) => (self.sign_policy(&file.name, Some(file.json.clone())), Uploads::new()),
            Content::Gauge(files) => (files.sign(signer)?, files.uploads.clone()),
        };
        limits::check_size(&id.to_string(), signed.size(), limits::DEPLOYMENT_BYTES).map_err(anyhow::Error::msg)?;
        let wanted = AppliedDocument::read(&signed, signer.identity.clone())?;
        let description = describe(&wanted).map(|(_, description)| description).unwrap_or_default();
        let action = match (self.things.get(id), content) {
            (None, _) => Action::Add,
            (Some((_, present)), _) if *present != description => Action::Change,
            (Some(_), Content::Policy(file)) if self.lacks_signature(&file.name, Some(&file.json)) => Action::Sign,
            (Some((present, _)), Content::Gauge(files))
                if end_of(present)
                    < end_of(&wanted).min(now + RENEW_WITHIN.min(Span::of(files.gauge.lifetime.duration() / 2))) =>
            {
                Action::Sign
            }
            (Some(_), _) => Action::Unchanged,
        };
        let differences =
            self.things.get(id).map(|(_, present)| differences(present, &description)).unwrap_or_default();
        let change = Change::new(id, action, (action != Action::Unchanged).then_some(signed));
        Ok((Change { path: Some(path.clone()), differences, uploads, ..change }, wanted, digest_of(&description)))
    }

    fn removal(&self, id: &Id) -> Option<Signed> {
        let Deployment { name, policy, .. } = &self.things.get(id)?.0.deployment;
        Some(match policy {
            Some(policy) => self.sign_policy(&policy.name, None),
            None => self.operator.signer().sign(&Deployment::removal(name.clone(), clock::now())),
        })
    }

    /// The things that a folder has applied, less those that have been replaced or taken over by another folder since.
    fn applied_by(&self, folder: &Name) -> BTreeMap<&Id, Digest> {
        let Some((own, written)) = self.inventories.iter().find(|(it, _)| it.folder == *folder) else {
            return BTreeMap::new();
        };
        let is_taken =
            |key: &String| self.inventories.iter().any(|(it, at)| at > written && it.things.contains_key(key));
        let digests = self.things.iter().map(|(id, (_, description))| (id, digest_of(description)));
        digests
            .filter(|(id, digest)| own.things.get(&id.to_string()) == Some(digest) && !is_taken(&id.to_string()))
            .collect()
    }

    /// The policies that a folder has withdrawn, and that some host keeps until more operators have said so.
    fn half_withdrawn(&self, folder: &Name) -> BTreeMap<Name, Digest> {
        let own = self.inventories.iter().find(|(it, _)| it.folder == *folder);
        let statuses = self.hosts.iter().flat_map(|host| &host.policies).filter(|status| status.in_force.is_some());
        let claimed = |name: &Name| {
            let id = Id { kind: Kind::Policy, name: name.to_string() };
            own?.0.things.get(&id.to_string()).filter(|_| !self.things.contains_key(&id)).copied()
        };
        statuses.filter_map(|status| Some((status.name.clone(), claimed(&status.name)?))).collect()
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
        operator: &Operator,
        documents: Vec<AppliedDocument>,
        hosts: &[HostGrants],
        prunes: bool,
    ) -> Result<Comparison> {
        let mut present = Present::new(operator, documents, hosts);
        let (mut changes, mut things) = self.orphans(&present, prunes);
        let mut wanted = BTreeMap::new();
        for (id, thing) in &self.things {
            let (change, document, digest) = present.compare(id, thing)?;
            things.insert(id.to_string(), digest);
            wanted.extend(change.document.is_some().then(|| (id.clone(), document)));
            changes.push(change);
        }
        let inventory = self.name.clone().map(|folder| Inventory { folder, things }).filter(|inventory| {
            let known = present.inventories.iter().find(|(it, _)| it.folder == inventory.folder);
            known.map_or(!inventory.things.is_empty(), |(known, _)| known != inventory)
        });
        let inventory = inventory.map(|inventory| match inventory.things.is_empty() {
            true => Deployment::removal(inventory.key(), clock::now()),
            false => inventory.issue(clock::now()),
        });

        present.things.retain(|id, _| !changes.iter().any(|it| it.id == *id && it.action == Action::Remove));
        let mut outcome = BTreeMap::from_iter(present.things.into_iter().map(|(id, (document, _))| (id, document)));
        outcome.extend(wanted);
        let listings =
            || outcome.iter().filter_map(|(id, document)| Some((id, &**document.deployment.schema.as_ref()?)));
        for (_, listing) in listings().filter(|(id, _)| self.things.contains_key(id)) {
            check_claims(listing, listings().map(|(_, other)| other))?;
        }
        outcome.retain(|id, _| id.kind == Kind::Gauge && self.things.contains_key(id));
        // A viewer can only compare, so what hosts grant to the viewer says nothing of a gauge.
        outcome.retain(|_, gauge| gauge.signer.may(Power::Run).is_ok());
        let inventory = inventory.map(|inventory| operator.signer().sign(&inventory));
        Ok(Comparison { changes, inventory, gauges: outcome.into_values().collect() })
    }

    /// What the folder has applied and no longer has, gauges first, and the entries that its inventory keeps for those.
    fn orphans(&self, present: &Present<'_>, prunes: bool) -> (Vec<Change>, BTreeMap<String, Digest>) {
        let (mut changes, mut kept) = (Vec::new(), BTreeMap::new());
        let Some(folder) = &self.name else { return (changes, kept) };
        for (id, digest) in present.applied_by(folder).into_iter().rev().filter(|(id, _)| !self.things.contains_key(id))
        {
            let removal = present.removal(id).filter(|_| prunes);
            changes.push(Change::new(id, if prunes { Action::Remove } else { Action::Orphaned }, removal));
            // Withdrawing a policy may take further signers, who find it through the inventory.
            kept.extend((!prunes || id.kind == Kind::Policy).then(|| (id.to_string(), digest)));
        }
        for (name, digest) in present.half_withdrawn(folder) {
            let id = Id { kind: Kind::Policy, name: name.to_string() };
            if !self.things.contains_key(&id) {
                let removal =
                    (prunes && present.lacks_signature(&name, None)).then(|| present.sign_policy(&name, None));
                changes.push(Change::new(
                    &id,
                    if removal.is_some() { Action::Remove } else { Action::Orphaned },
                    removal,
                ));
                kept.insert(id.to_string(), digest);
            }
        }
        (changes, kept)
    }
}
