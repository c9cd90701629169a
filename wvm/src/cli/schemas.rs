//! `schema`.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anstream::println;
use anyhow::{Context as _, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use wvm_fleet::clock;
use wvm_gauges::Deployment;
use wvm_protocol::{Applied, ModuleQuery, Published, Schemas, routes};
use wvm_schemas::{Bundle, Listing, Packed, xml};
use wvm_types::{
    limits,
    text::{clip, hint, join, printable},
};

use super::{Exit, Remote, gauges::warn_pending, paint};
use crate::{folder::check_claims, operator::Operator};
use wvm_author::files;
use wvm_author::{BundleFiles, Own, Trial};

#[derive(Args)]
pub struct Schema {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Action {
    /// Sign a bundle and publish it to the fleet
    Add {
        /// A folder with schema.toml, that file, or oci://REGISTRY/NAME:TAG
        path: PathBuf,
    },
    /// List the fleet's bundles
    Ls,
    /// Show a bundle, with its files
    Show {
        /// NAME for its highest revision, or NAME/REVISION
        name: String,
    },
    /// Take a bundle off every host, with its table
    Rm {
        /// NAME for all its revisions, or NAME/REVISION
        name: String,
    },
    /// Print what some bundles make of a payload, without a fleet
    Try {
        /// An XML or JSON file
        payload: PathBuf,
        /// For JSON without `$schema`, the first is that of its root
        #[arg(required = true)]
        bundles: Vec<PathBuf>,
    },
}

impl Schema {
    pub(super) async fn main(self) -> Result<Exit> {
        let remote = &self.remote;
        match &self.action {
            Action::Add { path } => add(remote, BundleFiles::load(path, Own::Build)?).await,
            Action::Ls => remote.output.show(&remote.operator().await?.call(routes::SCHEMAS).await?, list),
            Action::Show { name } => show(remote, name).await,
            Action::Rm { name } => remove(remote, name).await,
            Action::Try { payload, bundles } => try_out(remote, payload, bundles).await,
        }
    }
}

fn covers(listing: &Listing) -> String {
    join(listing.covers.iter().map(ToString::to_string).chain([format!("wvm:schema/{}", listing.name)]), ", ")
}

async fn add(remote: &Remote, BundleFiles { bundle, uploads, .. }: BundleFiles) -> Result<Exit> {
    let (operator, listing) = (remote.operator().await?, &bundle.listing);
    check_claims(listing, operator.call(routes::SCHEMAS).await?.schemas.iter().map(|it| &*it.listing))?;
    let signed = operator.signer().sign(&Deployment::of_schema(listing.clone(), clock::now()));
    let applied: Applied = operator.call_with(routes::PUBLISH_SCHEMA.json(&signed), &uploads).await?;
    let mut added = json!(listing);
    (added["found"], added["pending"]) = (json!(bundle.found), json!(applied.pending));
    remote.output.show(&added, |_| {
        warn_pending(&applied);
        println!("Added {listing} ({}).", listing.digest.short());
        describe(&bundle);
    })
}

fn describe(bundle: &Bundle) {
    println!(
        "  tags found  {}",
        printable(&if bundle.found.is_empty() { "none".into() } else { join(&bundle.found, ", ") })
    );
    println!("  covers      {}", printable(&covers(&bundle.listing)));
}

fn list(listed: &Schemas) {
    let row = |Published { listing, signer, added }: &Published| {
        [
            listing.to_string(),
            listing.digest.short(),
            signer.to_string(),
            paint::ago(*added),
            clip(&covers(listing), 200),
        ]
    };
    match &listed.schemas[..] {
        [] => println!("No schemas."),
        all => paint::table(["SCHEMA", "DIGEST", "BY", "ADDED", "COVERS"], all.iter().map(row)),
    }
}

/// The lowest revision first.
async fn find(operator: &Operator, name: &str) -> Result<Vec<Arc<Listing>>> {
    let all: Vec<_> = operator.call(routes::SCHEMAS).await?.schemas.into_iter().map(|it| it.listing).collect();
    let found: Vec<_> = all.iter().filter(|it| it.name.as_str() == name || it.to_string() == name).cloned().collect();
    ensure!(!found.is_empty(), "there is no schema {name}: {}", hint(name, all.iter().map(ToString::to_string)));
    Ok(found)
}

async fn show(remote: &Remote, name: &str) -> Result<Exit> {
    let operator = remote.operator().await?;
    let listing = find(&operator, name).await?.pop().context("there is none")?;
    let bytes = operator
        .call(routes::MODULE.at(listing.digest).query(&ModuleQuery { fetch: true, ..ModuleQuery::default() }))
        .await?
        .0;
    let bundle = Bundle::unpack(&listing, &bytes).map_err(anyhow::Error::msg)?;
    let Packed { spec, files, .. } = serde_json::from_slice(&bytes)?;
    let (mut shown, own) = (json!(listing), toml::to_string(&spec)?);
    (shown["found"], shown["spec"], shown["files"]) = (json!(bundle.found), json!(spec), json!(files));
    remote.output.show(&shown, |_| {
        println!("{} ({})", paint::bold(&listing), listing.digest.short());
        describe(&bundle);
        for (name, text) in [(&wvm_author::SCHEMA_FILE.to_owned(), &own)].into_iter().chain(&files) {
            println!("\n{}", paint::bold(printable(name)));
            text.lines().for_each(|line| println!("  {}", printable(&line.replace('\t', "    "))));
        }
    })
}

async fn remove(remote: &Remote, name: &str) -> Result<Exit> {
    let (operator, mut removed) = (remote.operator().await?, Vec::new());
    for listing in find(&operator, name).await? {
        warn_pending(
            &operator.publish(routes::PUBLISH_SCHEMA, &Deployment::removal(listing.key(), clock::now())).await?,
        );
        removed.push(listing.to_string());
    }
    remote.output.show(&json!({"removed": removed}), |_| println!("Removed {}.", join(&removed, ", ")))
}

/// A file's payload, and its media type if it is XML.
pub(super) fn payload(path: &Path) -> Result<(Value, Option<String>)> {
    let text = xml::decode(&files::read(path, 4 * limits::EVENT_BYTES)?, "").map_err(anyhow::Error::msg)?;
    match text.trim_start().starts_with('<') {
        true => Ok((text.into(), Some("application/xml".into()))),
        false => Ok((
            serde_json::from_str(&text).with_context(|| format!("{} is neither XML nor JSON", path.display()))?,
            None,
        )),
    }
}

async fn try_out(remote: &Remote, file: &Path, bundles: &[PathBuf]) -> Result<Exit> {
    let bundles = bundles.iter().map(|path| BundleFiles::load(path, Own::Build)).collect::<Result<Vec<_>>>()?;
    let ((data, content_type), first) = (payload(file)?, format!("wvm:schema/{}", bundles[0].bundle.listing));
    let mut trial = Trial::new(bundles)?;
    let mut event = trial.event("trial", data);
    event.attributes.extend(content_type.map(|kind| ("datacontenttype".into(), kind.into())));
    if !wvm_schemas::names_a_schema(&event) {
        event.attributes.insert("dataschema".into(), first.into());
    }
    event.check().map_err(anyhow::Error::msg)?;
    let result = Box::pin(trial.read(event)).await;
    let shown = result.as_ref().map_or_else(|rejection| json!(rejection), |event| json!({"event": event}));
    remote.output.show(&shown, |_| match &result {
        Ok(Some(event)) => format!("{:#}", json!(event)).lines().for_each(|line| println!("{}", printable(line))),
        Ok(None) => println!("It is valid, and dropped."),
        Err(rejection) => println!("{} {}", paint::verdict(false, "dead letter:"), printable(&rejection.to_string())),
    })?;
    Ok(if result.is_ok() { Exit::Succeeded } else { Exit::Failed })
}
