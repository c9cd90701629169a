//! `apply`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::{Duration, Instant},
};

use anstream::{eprintln, println};
use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use wvm_author::{GAUGE_FILE, GaugeFiles, Own};
use wvm_fleet::clock;
use wvm_protocol::{Applied, ByHost, GrantQuestion, HostGrants, routes};
use wvm_types::{
    Name, Selector,
    text::{clip, join, printable, some_of},
};

use super::{Exit, Remote, gauges::warn_pending, paint};
use crate::{
    file_kind::FileKind,
    folder::{Action, Change, Comparison, FOLDER_FILE, Folder, Kind, Options},
    operator::{AppliedDocument, Denials, Operator, Trouble},
    pack::PACK_FILE,
    policy::POLICY_FILE,
};

const FIRST_SAMPLES: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Apply {
    /// A folder of gauges, schemas and policies, or the file of one
    path: PathBuf,
    /// Change nothing, show what differs, and exit with 1 if anything does
    #[arg(long)]
    dry_run: bool,
    /// Remove what this folder has applied and no longer has
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    remote: Remote,
}

/// Why the latest version of a policy is not in force on some hosts.
#[derive(Serialize)]
struct Refused {
    policy: Name,
    hosts: Vec<Name>,
    why: String,
}

impl Apply {
    pub(super) async fn main(self) -> Result<Exit> {
        let has = |file: &str| self.path.join(file).exists();
        let is_one_gauge = match self.path.is_dir() {
            true => has(GAUGE_FILE) && !has(FOLDER_FILE) && !has(POLICY_FILE) && !has(PACK_FILE),
            false => match FileKind::of(&self.path)? {
                Some(FileKind::Worklet) => {
                    bail!("{} is a worklet: `wvm run` it, or apply a gauge that dispatches it", self.path.display())
                }
                Some(FileKind::Host) => {
                    bail!("{} is a host's file: put it on that host, and reload", self.path.display())
                }
                kind => !matches!(kind, Some(FileKind::Policy | FileKind::Schema | FileKind::Pack)),
            },
        };
        ensure!(!self.prune || self.path.is_dir(), "--prune is for a folder, and {} is a file", self.path.display());
        let path = match is_one_gauge && !self.prune {
            true if !self.dry_run => return Box::pin(self.apply_gauge()).await,
            true if self.path.is_dir() => self.path.join(GAUGE_FILE),
            _ => self.path.clone(),
        };
        Box::pin(self.apply_folder(Folder::load(&path, Own::Build)?)).await
    }

    /// A gauge that is named by itself is signed again even if it is the same.
    async fn apply_gauge(&self) -> Result<Exit> {
        let files = GaugeFiles::load(&self.path, Own::Build)?;
        files.warnings().iter().for_each(paint::warn);
        let operator = self.remote.operator().await?;
        let signed = files.sign(operator.signer())?;
        let applied: Applied = operator.call_with(routes::APPLY.json(&signed), &files.uploads).await?;
        if !files.gauge.probes.is_empty() {
            warn_unknown_probes(&operator, &[applied.name.as_str()]).await;
        }
        let members = operator.call(routes::HOSTS).await?.hosts;
        let document = AppliedDocument::read(&signed, operator.signer().identity.clone())?;
        let found = operator.denials_of_gauges([&document], &members).await?;
        let mut shown = json!(applied);
        shown["denials"] = json!(found.denials);
        shown["unchecked"] = json!(found.unchecked);
        self.remote.output.show(&shown, |_| {
            warn_pending(&applied);
            match applied.hosts.as_slice() {
                [] => println!(
                    "Applied {}. It runs nowhere yet, and will on any host that matches `{}`.",
                    applied.name, files.gauge.on
                ),
                hosts => println!("Applied {}. It runs on {}.", applied.name, join(hosts, ", ")),
            }
            paint::warn_denials(&found);
        })?;
        Ok(Exit::failed_if(!found.denials.is_empty()))
    }

    async fn apply_folder(&self, folder: Folder) -> Result<Exit> {
        folder.warnings.iter().for_each(paint::warn);
        let shown = self.path.display();
        ensure!(self.prune || !folder.is_empty(), "{shown} has no gauge, schema or policy to apply");
        if self.prune && !folder.is_named {
            paint::warn(format_args!(
                "{shown} is known by its path on this machine, so only what was applied from there is removed: give it a `name` in {FOLDER_FILE}"
            ));
        }
        let operator = self.remote.operator().await?;
        let documents = match operator.applied().await {
            Err(why) if why.downcast_ref().is_some_and(Trouble::is_not_found) => {
                bail!("that host runs wvm 0.1, which cannot compare a folder: name another with --via")
            }
            documents => documents?,
        };
        let members = operator.call(routes::HOSTS).await?.hosts;
        for (id, on) in folder.selectors().filter(|(_, on)| members.iter().all(|it| !on.fits(&it.name, &it.labels))) {
            paint::warn(format_args!("{id} is for `{on}`, which no host matches"));
        }
        let has_policies = documents.iter().any(|document| document.deployment.policy.is_some());
        let nobody = ByHost { hosts: Vec::new(), unreachable: Vec::new() };
        let mut answers = if has_policies { ask_about_policies(&operator).await? } else { nobody };
        let options = Options { prunes: self.prune, is_dry: self.dry_run };
        let mut comparison = folder.compare(operator.signer(), documents, &answers, options)?;
        let changes_a_policy = comparison.changes.iter().any(|it| it.id.kind == Kind::Policy && it.document.is_some());
        if !self.dry_run {
            // What has been applied is noted even if the rest was refused.
            let made = make(&operator, &mut comparison.changes).await;
            let noted = note_inventory(&operator, &folder, &comparison).await;
            made.and(noted)?;
            if changes_a_policy {
                answers = ask_about_policies(&operator).await?;
            }
        }
        if !answers.unreachable.is_empty() {
            paint::warn(format_args!(
                "{} did not say which policies are in force there",
                some_of(&answers.unreachable)
            ));
        }
        let Comparison { changes, gauges, .. } = comparison;

        // What the hosts say now does not tell what they would say with other policies.
        let (found, refused) = match self.dry_run && changes_a_policy {
            true => (Denials::default(), Vec::new()),
            false => (operator.denials_of_gauges(&gauges, &members).await?, refused_policies(&changes, &answers.hosts)),
        };
        let drift = changes.iter().any(|change| change.document.is_some());
        let whole = json!({
            "dry_run": self.dry_run, "drift": drift, "changes": changes,
            "refused": refused, "denials": found.denials, "unchecked": found.unchecked,
        });
        self.remote.output.show(&whole, |_| {
            changes.iter().for_each(print_change);
            println!("{}", summary(&changes, self.dry_run));
            for Refused { policy, hosts, why } in &refused {
                let problem = printable(&format!("policy {policy} stays as it was on {}: {why}", some_of(hosts)));
                eprintln!("{} {problem}", paint::verdict(false, "problem:"));
            }
            paint::warn_denials(&found);
        })?;
        Ok(Exit::failed_if(self.dry_run && drift || !refused.is_empty() || !found.denials.is_empty()))
    }
}

async fn ask_about_policies(operator: &Operator) -> Result<ByHost<HostGrants>, Trouble> {
    let question = GrantQuestion { on: Selector::Labels(Vec::new()), operator: None, needs: Vec::new() };
    operator.call(routes::GRANTS.json(&question)).await
}

async fn note_inventory(operator: &Operator, folder: &Folder, comparison: &Comparison) -> Result<()> {
    let Some(inventory) = comparison.inventory() else { return Ok(()) };
    match operator.publish(routes::APPLY, &inventory.issue(clock::now())).await {
        Err(Trouble::Refused(_, why)) if !folder.is_named => {
            paint::warn(format_args!(
                "--prune will not know of this folder until it has a `name` in {FOLDER_FILE}: {why}"
            ));
            Ok(())
        }
        noted => noted.map(drop).context("cannot note what the folder has applied"),
    }
}

fn refused_policies(changes: &[Change], hosts: &[HostGrants]) -> Vec<Refused> {
    let is_ours = |name: &Name| changes.iter().any(|it| it.id.kind == Kind::Policy && it.id.name == name.as_str());
    let mut by_reason = BTreeMap::<(&Name, &String), Vec<Name>>::new();
    for here in hosts {
        for status in here.policies.iter().filter(|status| is_ours(&status.name)) {
            if let Some(why) = &status.problem {
                by_reason.entry((&status.name, why)).or_default().push(here.host.clone());
            }
        }
    }
    by_reason
        .into_iter()
        .map(|((policy, why), hosts)| Refused { policy: policy.clone(), hosts, why: why.clone() })
        .collect()
}

async fn make(operator: &Operator, changes: &mut [Change]) -> Result<()> {
    let mut made = Vec::new();
    for change in changes.iter_mut() {
        let Some(document) = &change.document else { continue };
        let route = if change.id.kind == Kind::Schema { routes::PUBLISH_SCHEMA } else { routes::APPLY };
        let applied =
            operator.call_with(route.json(document), &change.uploads).await.with_context(|| match made.len() {
                0 => format!("cannot apply {}", change.id),
                _ => format!("cannot apply {}, after applying {}", change.id, some_of(&made)),
            })?;
        change.pending = applied.pending;
        change.is_made = true;
        made.push(change.id.clone());
    }
    let late = BTreeSet::from_iter(changes.iter().flat_map(|change| change.pending.keys()));
    if !late.is_empty() {
        paint::warn(format_args!("{} will hear of this later", some_of(late)));
    }
    let gauges = Vec::from_iter(made.iter().filter(|id| id.kind == Kind::Gauge).map(|id| id.name.as_str()));
    if !gauges.is_empty() {
        warn_unknown_probes(operator, &gauges).await;
    }
    Ok(())
}

fn print_change(change: &Change) {
    let id = printable(&change.id.to_string());
    match change.action {
        Action::Add => println!("{}", paint::verdict(true, format_args!("+ {id}"))),
        Action::Change => println!("{}", paint::caution(format_args!("~ {id}"))),
        Action::Sign => {
            println!("{}  is the same, and takes another signature", paint::caution(format_args!("~ {id}")))
        }
        Action::Remove => println!("{}", paint::verdict(false, format_args!("- {id}"))),
        Action::Orphaned => println!("? {id}  is no longer in the folder: --prune removes it"),
        Action::Lingering => {
            println!("? {id}  has been withdrawn, and is in force until more signers apply with --prune")
        }
        Action::Unchanged => {}
    }
    let show = |value: &Option<Value>| value.as_ref().map_or("(none)".into(), |value| clip(&value.to_string(), 300));
    for it in &change.differences {
        println!("    {}", printable(&format!("{}: {} → {}", it.key, show(&it.before), show(&it.after))));
    }
}

fn summary(changes: &[Change], is_dry: bool) -> String {
    let count = |actions: &[Action]| changes.iter().filter(|change| actions.contains(&change.action)).count();
    let (added, changed) = (count(&[Action::Add]), count(&[Action::Change, Action::Sign]));
    let (removed, same) = (count(&[Action::Remove]), count(&[Action::Unchanged]));
    match is_dry {
        true => format!("{added} to add, {changed} to change, {removed} to remove, {same} unchanged."),
        false => format!("{added} added, {changed} changed, {removed} removed, {same} unchanged."),
    }
}

/// Waits a moment for the first samples, since a probe that is denied would otherwise be blind in silence.
async fn warn_unknown_probes(operator: &Operator, gauges: &[&str]) {
    let start = Instant::now();
    while let Ok(listed) = operator.call(routes::GAUGES).await {
        let hosts = listed.gauges.iter().filter(|it| gauges.contains(&it.name.as_str())).flat_map(|gauge| &gauge.hosts);
        let probes = hosts.flat_map(|here| here.probes.iter().map(|(id, probe)| (&here.host, id, probe)));
        if start.elapsed() > FIRST_SAMPLES
            || probes.clone().all(|(.., probe)| !probe.active || probe.sampled.is_some() || probe.unknown.is_some())
        {
            let unknown = probes.filter_map(|(host, id, probe)| {
                Some(format!("probe {id} cannot run on {host}: {}", probe.unknown.as_ref()?))
            });
            return unknown.take(10).for_each(paint::warn);
        }
        tokio::time::sleep(FIRST_SAMPLES / 30).await;
    }
}
