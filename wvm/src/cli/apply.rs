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
use wvm_protocol::{Applied, GrantQuestion, HostGrants, routes};
use wvm_types::{
    Name, Selector,
    text::{clip, join, printable, some_of},
};

use super::{Exit, Remote, gauges::warn_pending, paint};
use crate::{
    file_kind::FileKind,
    folder::{Action, Change, Comparison, FOLDER_FILE, Folder, Kind},
    operator::{AppliedDocument, Denials, Operator, Trouble},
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
        let is_one_gauge = match self.path.is_dir() {
            true => self.path.join(GAUGE_FILE).exists() && !self.path.join(FOLDER_FILE).exists(),
            false => !matches!(FileKind::of(&self.path)?, Some(FileKind::Policy | FileKind::Schema)),
        };
        ensure!(!self.prune || self.path.is_dir(), "--prune is for a folder, and {} is a file", self.path.display());
        if !is_one_gauge || self.prune {
            return Box::pin(self.apply_folder(Folder::load(&self.path)?)).await;
        }
        match self.dry_run {
            true if self.path.is_dir() => Box::pin(self.apply_folder(Folder::load(&self.path.join(GAUGE_FILE))?)).await,
            true => Box::pin(self.apply_folder(Folder::load(&self.path)?)).await,
            false => Box::pin(self.apply_gauge()).await,
        }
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
                "{shown} is known by its path, so nothing that another checkout applied is removed: give it a `name` in {FOLDER_FILE}"
            ));
        }
        let operator = self.remote.operator().await?;
        let documents = match operator.applied().await {
            Err(why) if why.downcast_ref().is_some_and(Trouble::is_not_found) => {
                bail!("that host runs wvm 0.1, which cannot compare a folder: name another with --via")
            }
            documents => documents?,
        };
        let has_policies = documents.iter().any(|document| document.deployment.policy.is_some());
        let mut hosts = if has_policies { ask_about_policies(&operator).await? } else { Vec::new() };
        let Comparison { mut changes, inventory, gauges } = folder.compare(&operator, documents, &hosts, self.prune)?;
        let changes_a_policy = changes.iter().any(|it| it.id.kind == Kind::Policy && it.document.is_some());
        if !self.dry_run {
            make(&operator, &mut changes).await?;
            if let Some(inventory) = &inventory {
                operator
                    .call(routes::APPLY.json(inventory))
                    .await
                    .context("cannot note what the folder has applied")?;
            }
            if changes_a_policy {
                hosts = ask_about_policies(&operator).await?;
            }
        }

        // What the hosts say now does not tell what they would say with other policies.
        let (found, refused) = match self.dry_run && changes_a_policy {
            true => (Denials::default(), Vec::new()),
            false => {
                let members = operator.call(routes::HOSTS).await?.hosts;
                (operator.denials_of_gauges(&gauges, &members).await?, refused_policies(&changes, &hosts))
            }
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
                let problem = printable(&format!("policy {policy} is not followed on {}: {why}", some_of(hosts)));
                eprintln!("{} {problem}", paint::verdict(false, "problem:"));
            }
            paint::warn_denials(&found);
        })?;
        Ok(Exit::failed_if(self.dry_run && drift || !refused.is_empty() || !found.denials.is_empty()))
    }
}

async fn ask_about_policies(operator: &Operator) -> Result<Vec<HostGrants>> {
    let question = GrantQuestion { on: Selector::Labels(Vec::new()), operator: None, needs: Vec::new() };
    let answers = operator.call(routes::GRANTS.json(&question)).await?;
    if !answers.unreachable.is_empty() {
        paint::warn(format_args!("{} did not say which policies are in force there", some_of(&answers.unreachable)));
    }
    Ok(answers.hosts)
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
        Action::Sign => println!("{}  the same, with a new signature", paint::caution(format_args!("~ {id}"))),
        Action::Remove => println!("{}", paint::verdict(false, format_args!("- {id}"))),
        Action::Orphaned => println!("? {id}  is no longer in the folder: --prune removes it"),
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
