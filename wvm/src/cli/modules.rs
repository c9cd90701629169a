//! `modules`.

use anstream::println;
use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use wvm_protocol::{ByHost, Chore, Holder, Module, Modules, Tend, Tended, routes};
use wvm_types::{
    Name,
    text::{clip, join, printable},
};

use super::{Exit, Remote, paint};
use crate::operator::Operator;

#[derive(Args)]
pub struct List {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only this host
    #[arg(long, global = true)]
    host: Option<Name>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Action {
    /// Show a module's junctions, its size and who holds it; the start of its digest will do
    Show { digest: String },
    /// Have hosts fetch a module, and keep it whatever their budgets
    Pin { digest: String },
    /// Let hosts drop a module again
    Unpin { digest: String },
    /// Remove the modules that nothing uses and nobody has pinned
    Prune,
}

impl List {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, output) = (self.remote.operator().await?, self.remote.output);
        let digest = async |text: &str| match text.trim_start_matches("sha256:").parse() {
            Ok(whole) => Ok(whole),
            Err(_) => find(&operator, text).await.map(|it| it.digest),
        };
        let (chore, done) = match &self.action {
            None => {
                let mut listed: Modules = operator.call(routes::MODULES).await?;
                listed
                    .modules
                    .retain(|it| it.holders.iter().any(|it| self.host.as_ref().is_none_or(|host| *host == it.host)));
                return output.show(&listed, list);
            }
            Some(Action::Show { digest }) => {
                let mut module = find(&operator, digest).await?;
                module.holders.retain(|it| self.host.as_ref().is_none_or(|host| *host == it.host));
                return output.show(&module, show);
            }
            Some(Action::Pin { digest: text }) => (Chore::Pin(digest(text).await?), "pinned"),
            Some(Action::Unpin { digest: text }) => (Chore::Unpin(digest(text).await?), "unpinned"),
            Some(Action::Prune) => (Chore::Prune, "removed"),
        };
        let tended: ByHost<Tended> = operator.call(routes::TEND_MODULES.json(&Tend { chore, host: self.host })).await?;
        output.show(&tended, |tended| {
            paint::warn_unreachable(&tended.unreachable);
            for Tended { host, modules, bytes, error } in &tended.hosts {
                let did = error.clone().unwrap_or_else(|| format!("{done} {modules} ({})", ByteSize(*bytes)));
                println!("{host}: {}", printable(&did));
            }
        })?;
        Ok(if tended.hosts.iter().any(|it| it.error.is_some()) { Exit::Failed } else { Exit::Succeeded })
    }
}

async fn find(operator: &Operator, text: &str) -> Result<Module> {
    let (mut all, start) =
        (operator.call(routes::MODULES).await?.modules, text.trim_start_matches("sha256:").to_lowercase());
    all.retain(|it| it.digest.to_string().starts_with(&start));
    match (all.pop(), all.len()) {
        (Some(only), 0) => Ok(only),
        (None, _) => bail!("no host has a module {text}: `wvm modules` lists them"),
        (_, more) => bail!("{} modules start with {text:?}: give more of the digest", more + 1),
    }
}

fn contents(module: &Module) -> String {
    module.schema.as_ref().map_or_else(|| join(&module.junctions, ", "), |schema| format!("the bundle {schema}"))
}

fn list(listed: &Modules) {
    let row = |it: &Module| {
        let count = |has: fn(&Holder) -> bool| it.holders.iter().filter(|it| has(it)).count().to_string();
        [
            it.digest.short(),
            ByteSize(it.bytes).to_string(),
            count(|_| true),
            count(|it| it.in_use),
            count(|it| it.pinned),
            clip(&contents(it), 80),
        ]
    };
    paint::warn_unreachable(&listed.unreachable);
    paint::table(["MODULE", "SIZE", "HOSTS", "IN USE", "PINNED", "CONTENTS"], listed.modules.iter().map(row));
}

fn show(module: &Module) {
    println!("{} ({})\n{}\n", paint::bold(module.digest), ByteSize(module.bytes), printable(&contents(module)));
    let row = |it: &Holder| {
        let [in_use, pinned, compiled] =
            [it.in_use, it.pinned, it.compiled].map(|is| if is { "yes" } else { "no" }.to_owned());
        [it.host.to_string(), in_use, pinned, compiled]
    };
    paint::table(["HOST", "IN USE", "PINNED", "COMPILED"], module.holders.iter().map(row));
}
