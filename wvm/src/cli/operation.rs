//! `freeze`, `revoke`, `doctor`, `audit` and `backup`.

use std::{collections::BTreeSet, path::PathBuf};

use anstream::println;
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use wvm_fleet::clock;
use wvm_gauges::Directive;
use wvm_protocol::{AuditQuery, Change, Directives, routes};
use wvm_types::{
    Kind, Name, Span, Time, limits,
    text::{clip, hint, join, printable},
};

use super::{Exit, Output, Remote, Since, gauges::warn_pending, paint};
use crate::{
    backup,
    config::HostFile,
    doctor::{Finding, Findings},
    operator::Operator,
};

pub(super) async fn check_host(operator: &Operator, name: &Name) -> Result<()> {
    let hosts: Vec<Name> = operator.hosts().await?.hosts.into_iter().map(|it| it.name).collect();
    ensure!(hosts.contains(name), "the fleet has no host called {name}: {}", hint(name.as_str(), &hosts));
    Ok(())
}

/// A host that has not heard is not bound yet, so that is no success.
async fn directive(remote: &Remote, operator: &Operator, directive: Directive, done: String) -> Result<Exit> {
    let applied = operator.publish(routes::ISSUE_DIRECTIVE, &directive.clone().issue(clock::now())).await?;
    remote.output.show(&json!({"decree": directive, "pending": applied.pending}), |_| {
        warn_pending(&applied);
        println!("{done}");
    })?;
    Ok(if applied.pending.is_empty() { Exit::Succeeded } else { Exit::Unknown })
}

#[derive(Args)]
pub struct Freeze {
    /// Only this host [default: the whole fleet]
    host: Option<Name>,
    /// Why, for whoever finds a run waiting
    #[arg(long)]
    reason: Option<String>,
    /// End the freeze of that host, or that of the fleet; this takes the role `admin`
    #[arg(long, conflicts_with = "reason")]
    lift: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Freeze {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, host) = (self.remote.operator_with_urgency(true).await?, self.host);
        let whose = host.as_ref().map_or("the fleet".into(), Name::to_string);
        if !self.lift {
            futures_util::future::OptionFuture::from(host.as_ref().map(|it| check_host(&operator, it)))
                .await
                .transpose()?;
            let done = format!(
                "Froze {whose}. No change begins there until `wvm freeze{} --lift`.",
                join(host.iter().map(|it| format!(" {it}")), "")
            );
            return directive(&self.remote, &operator, Directive::Freeze { host, reason: self.reason }, done).await;
        }
        let (thaw, standing) = (Directive::Thaw { host }, operator.call(routes::DIRECTIVES).await?.directives);
        ensure!(
            standing.iter().any(|it| it.directive.name() == thaw.name()),
            "there is no freeze of {whose}: `wvm doctor` lists them"
        );
        directive(&self.remote, &operator, thaw, format!("Lifted the freeze of {whose}.")).await
    }
}

#[derive(Args)]
pub struct Revoke {
    /// The host or the operator [default: list those that have been]
    name: Option<Name>,
    /// It is an operator, not a host
    #[arg(long, requires = "name")]
    operator: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Revoke {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator_with_urgency(true).await?;
        let Some(name) = self.name else {
            let mut listed: Directives = operator.call(routes::DIRECTIVES).await?;
            listed.directives.retain(|it| matches!(it.directive, Directive::Revoke { .. }));
            let rows = listed.directives.iter().filter_map(|it| match &it.directive {
                Directive::Revoke { kind, name } => {
                    Some([kind.to_string(), name.to_string(), it.by.to_string(), it.at.to_string()])
                }
                _ => None,
            });
            return self.remote.output.show(&listed, |_| paint::table(["KIND", "NAME", "BY", "AT"], rows));
        };
        let (kind, mut done) = (if self.operator { Kind::Operator } else { Kind::Host }, String::new());
        if self.operator {
            ensure!(name != operator.signer().identity.name, "that is you: have another administrator do it");
            let gauges = operator.call(routes::GAUGES).await?.gauges;
            done.extend(
                gauges.iter().filter(|it| it.signer == name).map(|it| {
                    format!("\nGauge {} was theirs, and has stopped: apply it again if it is sound.", it.name)
                }),
            );
        } else {
            check_host(&operator, &name).await?;
            // Told through itself, it could keep that from the others.
            operator.avoid(&name).await?;
        }
        directive(
            &self.remote,
            &operator,
            Directive::Revoke { kind, name: name.clone() },
            format!("Revoked {kind} {name}.{done}"),
        )
        .await
    }
}

#[derive(Args)]
pub struct Doctor {
    /// Look at this host's file, identity and ports instead; this needs no daemon
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    remote: Remote,
}

impl Doctor {
    pub(super) async fn main(self) -> Result<Exit> {
        let mut findings = Findings::default();
        let looked_at = match &self.config {
            Some(path) => (findings.of_host(path).await, path.display().to_string()).1,
            None => format!("{} hosts and their gauges", findings.of_fleet(&self.remote.operator().await?).await?),
        };
        self.remote.output.show(&json!({"findings": findings.0}), |_| {
            for Finding { about, problem, fix } in &findings.0 {
                println!(
                    "{} {}: {}",
                    paint::caution("!"),
                    paint::bold(printable(about)),
                    join(problem.lines().map(printable), "\n  ")
                );
                println!("  {}", paint::dim(format_args!("to mend it: {fix}")));
            }
            if findings.0.is_empty() {
                println!("{} Nothing is amiss with {looked_at}.", paint::verdict(true, "ok"));
            }
        })?;
        Ok(if findings.0.is_empty() { Exit::Succeeded } else { Exit::Failed })
    }
}

#[derive(Args)]
pub struct Audit {
    /// Only the changes made on this host
    #[arg(long)]
    host: Option<Name>,
    /// Only those from before this time, as in 2030-01-31T08:00:00Z
    #[arg(long, value_name = "TIME")]
    before: Option<Time>,
    /// Only those of this last stretch, as in 12h, or since this time
    #[arg(long, value_name = "DURATION|TIME")]
    since: Option<Since>,
    /// Print all of them as JSON Lines, however many there are; it exits with 4 if a host did not answer
    #[arg(long, conflicts_with = "limit")]
    export: bool,
    /// The most to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=limits::PAGE as i64))]
    limit: u16,
    #[command(flatten)]
    remote: Remote,
}

impl Audit {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        if self.export {
            return self.export(&operator).await;
        }
        let audit = self.page(&operator, self.before, self.limit.into()).await?;
        let row = |it: &Change| {
            let by = it.rule.as_ref().map_or(it.signer.to_string(), |rule| format!("{rule}, of {}", it.signer));
            let step = format!("{}/{}{}", it.worklet, it.step, if it.undo { " (undo)" } else { "" });
            let outcome = it.outcome.map_or("under way".into(), |it| it.to_string());
            let args = if it.args.is_null() { String::new() } else { clip(&it.args.to_string(), 60) };
            [
                it.at.to_string(),
                it.host.to_string(),
                it.capability.to_string(),
                outcome,
                step,
                it.run.to_string(),
                by,
                args,
            ]
        };
        self.remote.output.show(&audit, |audit| {
            paint::warn_unreachable(&audit.unreachable);
            match &audit.changes[..] {
                [] => println!("No changes."),
                all => paint::table(
                    ["TIME", "HOST", "CHANGE", "OUTCOME", "STEP", "RUN", "BY", "ARGUMENTS"],
                    all.iter().map(row),
                ),
            }
        })
    }

    async fn page(&self, operator: &Operator, before: Option<Time>, limit: usize) -> Result<wvm_protocol::Audit> {
        let query = AuditQuery { host: self.host.clone(), before, limit: Some(limit) };
        let mut page = operator.call(routes::AUDIT.query(&query)).await?;
        page.changes.retain(|change| self.since.is_none_or(|Since(since)| change.at >= since));
        Ok(page)
    }

    async fn export(&self, operator: &Operator) -> Result<Exit> {
        let mut before = self.before;
        let mut unreachable = BTreeSet::new();
        loop {
            let mut page = self.page(operator, before, limits::PAGE).await?;
            unreachable.extend(page.unreachable);
            // A page may end within a millisecond, whose entries then all go in the next.
            let boundary = page.changes.get(limits::PAGE - 1).map(|last| last.at);
            page.changes.retain(|change| Some(change.at) != boundary);
            for change in &page.changes {
                println!("{}", serde_json::to_string(change)?);
            }
            let Some(boundary) = boundary else { break };
            ensure!(
                !page.changes.is_empty(),
                "over a page of changes began at {boundary}: export one `--host` at a time"
            );
            before = Some(boundary + Span::millis(1));
        }
        paint::warn_unreachable(&Vec::from_iter(unreachable.iter().cloned()));
        Ok(if unreachable.is_empty() { Exit::Succeeded } else { Exit::Unknown })
    }
}

#[derive(Args)]
pub struct Backup {
    #[command(subcommand)]
    way: Way,
    /// The host's file
    #[arg(long, default_value = "wvm.toml", value_name = "FILE", global = true)]
    config: PathBuf,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Way {
    /// Copy this host's journal, keys and modules to a new folder, while its daemon runs
    Create { dir: PathBuf },
    /// Put such a copy into this host's state folder, which must have no journal
    Restore { dir: PathBuf },
}

impl Backup {
    pub(super) fn main(self) -> Result<Exit> {
        let file = HostFile::load(&self.config)?;
        match &self.way {
            Way::Create { dir } => {
                backup::create(&file, dir)?;
                self.output.show(&json!({"path": dir}), |_| {
                    println!("Copied {} to {}. It has the host's key.", file.title(), dir.display())
                })
            }
            Way::Restore { dir } => {
                let count = backup::restore(&file, dir)?;
                self.output.show(&json!({"in_doubt": count}), |_| {
                    println!(
                        "Restored {}, with {count} runs in doubt from before the backup. It knows nothing of what it did \
                         since: a run that it held then is lost, and its logs are read on from their ends. Start it, then see \
                         `wvm runs --unfinished` and `wvm doctor`.",
                        file.title()
                    );
                })
            }
        }
    }
}
