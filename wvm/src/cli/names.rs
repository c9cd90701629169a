//! `ls`, `bind` and `unbind`.

use std::{collections::BTreeSet, io::Write as _};

use anstream::println;
use anyhow::{Result, bail, ensure};
use clap::Args;
use serde_json::json;
use wvm_fleet::{Author, Binding, Found, Meaning, clock};
use wvm_protocol::{Listed, NameQuery, Spread, routes};
use wvm_types::{
    Digest, Path, Query, Span,
    text::{clip, join, printable},
};

use super::{Exit, Remote, paint};
use crate::operator::{Operator, Trouble, parse_name_query};

#[derive(Args)]
pub struct List {
    /// A name, or a query such as '/hosts/*(role=db)' or '/services/...'
    #[arg(default_value = "/", value_parser = parse_name_query)]
    query: Query,
    /// Go on printing what comes and goes; with --json, the whole list on a line at each change
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    remote: Remote,
}

pub(super) async fn look_up(operator: &Operator, query: &Query, after: Option<Digest>) -> Result<Listed, Trouble> {
    let wait = after.map_or(Span::ZERO, |_| Span::seconds(20));
    operator.call(routes::NAMES.query(&NameQuery { query: query.clone(), after, wait })).await
}

fn row(Found { name, target, entry }: &Found) -> [String; 4] {
    let attributes = entry.attributes.iter().map(|(key, value)| format!("{key}={value}"));
    let about = entry.resident.map(|id| id.to_string()).into_iter().chain(attributes).chain(entry.error.clone());
    [
        format!("{name}{}", join(target.iter().map(|target| format!(" → {target}")), "")),
        json!(entry.kind).as_str().unwrap_or_default().into(),
        entry.host.as_ref().map_or("-".into(), |host| format!("{host}{}", if entry.down { " (down)" } else { "" })),
        printable(&clip(&join(about, " "), 300)),
    ]
}

impl List {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let mut listed = look_up(&operator, &self.query, None).await?;
        if !self.watch {
            if let Some(why) = listed.error {
                bail!(why);
            }
            return self.remote.output.show(&json!({"names": listed.names}), |_| {
                paint::table(["NAME", "KIND", "HOST", "ATTRIBUTES"], listed.names.iter().map(row))
            });
        }
        let mut shown = BTreeSet::new();
        loop {
            let rows: BTreeSet<String> = listed
                .names
                .iter()
                .map(|it| row(it).join("  "))
                .chain(listed.error.iter().map(|why| printable(why)))
                .collect();
            let changes = shown
                .difference(&rows)
                .map(|row| format!("- {row}\n"))
                .chain(rows.difference(&shown).map(|row| format!("+ {row}\n")));
            let text = match self.remote.output.json {
                true if rows != shown => format!("{}\n", json!({"names": listed.names, "error": listed.error})),
                _ => changes.collect(),
            };
            // Whoever reads through `head` has had enough.
            if std::io::stdout().write_all(text.as_bytes()).is_err() {
                return Ok(Exit::Succeeded);
            }
            (shown, listed) = (rows, look_up(&operator, &self.query, Some(listed.version)).await?);
        }
    }
}

#[derive(Args)]
pub struct Bind {
    /// The alias, such as /services/db/primary
    name: Path,
    /// The names or queries that it stands for
    #[arg(required = true)]
    to: Vec<Query>,
    /// Let it lapse after this long
    #[arg(long = "for", value_name = "DURATION")]
    lasts: Option<Span>,
    #[command(flatten)]
    remote: Remote,
}

async fn issue(operator: &Operator, name: &Path, meaning: Option<Meaning>, lasts: Option<Span>) -> Result<Spread> {
    let at = clock::now();
    let binding =
        Binding { name: name.clone(), at, until: lasts.map(|lasts| at + lasts), author: Author::Operator, meaning };
    let spread: Spread = operator.call(routes::BIND.json(&vec![operator.signer().sign(&binding)])).await?;
    spread.pending.iter().for_each(|(host, why)| paint::warn(format_args!("not in effect on {host}: {why}")));
    Ok(spread)
}

impl Bind {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        ensure!(self.lasts != Some(Span::ZERO), "an alias for 0s would never be seen");
        // Nothing is beneath a name that is at a limit.
        let beneath = format!("{}/...", self.name).parse().unwrap_or_else(|_| Query::from(self.name.clone()));
        let mut hidden = look_up(&operator, &beneath, None).await?.names;
        hidden
            .retain(|it| it.entry.host.is_some() && (it.target.is_none() || it.own_name().0.starts_with(&self.name.0)));
        if let Some(first) = hidden.first() {
            paint::warn(format_args!("this hides exports, {} in all, such as {}", hidden.len(), first.name));
        }
        let spread = issue(&operator, &self.name, Some(Meaning::Alias(self.to.clone())), self.lasts).await?;
        let listed = look_up(&operator, &self.name.clone().into(), None).await?;
        listed
            .names
            .iter()
            .filter(|it| it.name == self.name)
            .filter_map(|it| it.entry.error.as_ref())
            .for_each(paint::warn);
        self.remote.output.show(&spread, |_| println!("Bound {} to {}.", self.name, join(&self.to, ", ")))
    }
}

#[derive(Args)]
pub struct Unbind {
    name: Path,
    #[command(flatten)]
    remote: Remote,
}

impl Unbind {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        self.remote
            .output
            .show(&issue(&operator, &self.name, None, None).await?, |_| println!("Unbound {}.", self.name))
    }
}
