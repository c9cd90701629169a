//! `grants`: what each host would let this operator do.

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use wvm_protocol::{GrantQuestion, HostGrants, PolicyStatus, routes};
use wvm_types::{
    Selector,
    text::{join, printable},
};

use super::{Exit, Remote, outputs, paint};

#[derive(Args)]
pub struct Grants {
    /// Only this host, or those with these labels
    #[arg(long, value_name = "SELECTOR", default_value = "*")]
    on: Selector,
    #[command(flatten)]
    remote: Remote,
}

fn describe_policy(PolicyStatus { name, in_force, problem }: &PolicyStatus) -> String {
    let state = in_force.as_ref().map_or("not in force".into(), |it| format!("signed by {}", join(&it.signers, ", ")));
    let later = if in_force.is_some() { "; a later version is not in force" } else { "" };
    format!("{name}, {state}{}", problem.as_ref().map(|why| format!("{later}: {why}")).unwrap_or_default())
}

fn lines(here: &HostGrants) -> Vec<(&'static str, String)> {
    let granted = if here.granted.is_empty() { "nothing".into() } else { join(&here.granted, ", ") };
    let defined = here.defined.iter().map(|(table, names)| ("defines", format!("{table}: {}", join(names, ", "))));
    let policies = here.policies.iter().map(|status| ("policy", describe_policy(status)));
    [("grants", granted)].into_iter().chain(defined).chain(policies).collect()
}

impl Grants {
    pub(super) async fn main(self) -> Result<Exit> {
        let question = GrantQuestion { on: self.on, operator: None, needs: Vec::new() };
        let answers = self.remote.operator().await?.call(routes::GRANTS.json(&question)).await?;
        let has_hosts = !answers.hosts.is_empty() || !answers.unreachable.is_empty();
        ensure!(has_hosts, "no host matches `{}`: `wvm hosts` lists them", question.on);
        self.remote.output.show(&answers, |answers| {
            paint::warn_unreachable(&answers.unreachable);
            for (lines, hosts) in outputs::fold(answers.hosts.iter().map(|here| (here.host.to_string(), lines(here)))) {
                println!("{}", outputs::heading(&hosts));
                for (label, text) in lines {
                    println!("  {}{}", paint::dim(format_args!("{label:<9}")), printable(&text));
                }
            }
        })
    }
}
