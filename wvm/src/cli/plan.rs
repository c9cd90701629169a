//! `plan`: what a run would use, and what its hosts would deny. Nothing is launched.

use anstream::println;
use anyhow::Result;
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use wvm_protocol::Host;
use wvm_types::{
    Capability, Name, Portion, Selector,
    text::{join, printable},
};
use wvm_worklet::{Step, Target, Visit};

use super::{Exit, Remote, paint, runs::Launch};
use crate::operator::Route;
use wvm_author::{
    Own,
    chart::{Edge, Stop, chart, describe_target},
};

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    launch: Launch,
    /// Draw the route as a Mermaid flowchart; this needs no fleet
    #[arg(long, conflicts_with = "json")]
    mermaid: bool,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Serialize)]
struct Planned<'a> {
    id: &'a str,
    on: String,
    visit: Visit,
    canary: Option<Portion>,
    batch: Option<Portion>,
    /// Nothing if they are only known on the way.
    hosts: Option<Vec<Name>>,
    needs: Vec<Capability>,
    undo_needs: Vec<Capability>,
    approval: Option<&'a Name>,
    children: Vec<&'a Name>,
    /// Whether only an edit leads to it.
    spare: bool,
}

impl Plan {
    pub(super) async fn main(self) -> Result<Exit> {
        let (worklet, params) = self.launch.load(Own::Skip, &self.remote)?;
        let (steps, params) = (&worklet.plan.steps, Value::from(params));
        if self.mermaid {
            println!("{}", mermaid(&chart(&worklet.plan, &params), worklet.plan.is_program()));
            return Ok(Exit::Succeeded);
        }
        let operator = self.remote.operator().await?;
        let members = operator.hosts().await?.hosts;
        let mut planned = Vec::new();
        for step in steps {
            let mut it = plan(step, &worklet.plan, &planned, (&params, &members)).map_err(anyhow::Error::msg)?;
            if let Target::Tree(query) = &step.target {
                let found = super::names::look_up(&operator, query, None).await?.names.into_iter();
                let hosts = found
                    .filter(|it| it.name.0.len() <= query.0.len() || query.stem().0.len() < query.0.len())
                    .filter_map(|it| it.entry.host);
                it.hosts = Some(std::collections::BTreeSet::from_iter(hosts).into_iter().collect());
            }
            for (hosts, within) in it.hosts.iter_mut().zip(&step.within) {
                hosts.retain(|host| members.iter().any(|it| it.name == *host && within.fits(host, &it.labels)));
            }
            planned.push(it);
        }
        let route = Route {
            subject: format!("worklet {}", worklet.plan.name),
            plan: &worklet.plan,
            params: params.clone(),
            origins: Selector::Host(operator.settle_on_one().await?),
            open_hosts: Default::default(),
        };
        let found = operator.denials_of_route(&route, &members).await?;
        let whole = json!({
            "name": worklet.plan.name, "params": params, "lock": worklet.plan.lock, "steps": planned,
            "program": worklet.plan.is_program(),
            "denials": found.denials, "unchecked": found.unchecked,
        });
        self.remote.output.show(&whole, |_| {
            println!("{}  expires after {}", paint::bold(&worklet.plan.name), worklet.plan.expires);
            if let Some(lock) = &worklet.plan.lock {
                let verb = if lock.sole_keeper().is_some() { "keeps" } else { "keep" };
                println!("  holds the lock {}, which {} {verb}", lock.name, join(lock.keepers.iter(), ", "));
            }
            if worklet.plan.has_witnesses() {
                println!("  its witnesses take it over if no host has it for {}", worklet.plan.takeover_after);
            }
            if worklet.plan.is_program() {
                println!(
                    "  its route function chooses among these, in any order: `--dry-run` shows what it would ask for"
                );
            }
            planned.iter().for_each(|step| print(step, &members, worklet.plan.is_program()));
            paint::warn_denials(&found);
        })?;
        Ok(Exit::failed_if(!found.denials.is_empty()))
    }
}

fn plan<'a>(
    step: &'a Step,
    route: &wvm_worklet::Plan,
    earlier: &[Planned<'_>],
    (params, members): (&Value, &[Host]),
) -> Result<Planned<'a>, String> {
    let hosts = match &step.target {
        target if let Some(selector) = target.selector(params) => {
            Some(members.iter().filter(|it| selector.fits(&it.name, &it.labels)).map(|it| it.name.clone()).collect())
        }
        Target::Step(index) => earlier
            .get(*index)
            .and_then(|it| it.hosts.clone().filter(|hosts| it.visit != Visit::One || hosts.len() < 2)),
        target => target.named(params).transpose()?,
    };
    Ok(Planned {
        id: &step.id,
        on: describe_target(step, &route.steps, params),
        visit: step.visit,
        canary: step.canary,
        batch: step.batch,
        hosts,
        needs: step.needs(params)?,
        undo_needs: step.undo_needs(params)?,
        approval: step.approval.as_ref().map(|approval| &approval.role),
        children: step.children.iter().map(|child| &child.plan.name).collect(),
        spare: earlier.len() >= route.main,
    })
}

fn print(step: &Planned<'_>, members: &[Host], is_program: bool) {
    let on = if is_program { "within" } else { "on" };
    println!("\n{}{}  {on} {}", paint::bold(step.id), if step.spare { " (spare)" } else { "" }, step.on);
    let line =
        |label: &str, text: String| println!("  {}{}", paint::dim(format_args!("{label:<12}")), printable(&text));
    let host = |name: &Name| match members.iter().find(|it| it.name == *name) {
        Some(member) if member.alive => name.to_string(),
        Some(_) => format!("{name} (down)"),
        None => format!("{name} (not in the fleet)"),
    };
    match (step.hosts.as_deref(), step.visit) {
        (None, _) => {}
        (Some([]), _) => line("hosts", "none match".into()),
        (Some(hosts @ [_, _, ..]), Visit::One) if !is_program => line("one of", join(hosts.iter().map(host), ", ")),
        (Some(hosts @ [_, _, ..]), Visit::Each) => line("in turn", join(hosts.iter().map(host), ", ")),
        (Some(hosts @ [_, _, ..]), Visit::All) => line("at once", join(hosts.iter().map(host), ", ")),
        (Some(hosts), _) => line("hosts", join(hosts.iter().map(host), ", ")),
    }
    step.canary.iter().for_each(|size| line("canary", json!(size).to_string()));
    step.batch.iter().for_each(|size| line("batch", json!(size).to_string()));
    step.children.iter().for_each(|name| line("child", name.to_string()));
    step.approval.iter().for_each(|role| line("approval by", format!("the role {role}")));
    for (label, needs) in [("needs", &step.needs), ("undo needs", &step.undo_needs)] {
        if !needs.is_empty() {
            line(label, join(needs, ", "));
        }
    }
}

/// Text between Mermaid's quotes, where all but plain characters are written as entities.
fn label(text: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || " _-.,:=!()'".contains(c);
    text.chars().map(|c| if is_plain(c) { c.to_string() } else { format!("#{};", u32::from(c)) }).collect()
}

fn mermaid(stops: &[Stop], is_program: bool) -> String {
    let mut lines = vec!["flowchart TD".to_owned(), format!("s{}([\"end\"])", stops.len())];
    if is_program {
        lines.push(format!("route{{\"route function\"}} --> s{}", stops.len()));
        lines.extend((0..stops.len()).map(|index| format!("route <--> s{index}")));
    }
    for (index, stop) in stops.iter().enumerate() {
        let approval = stop.approval.as_ref().map(|role| format!("<br>approved by {role}")).unwrap_or_default();
        let children: String = stop.children.iter().map(|name| format!("<br>child {name}")).collect();
        let (on, spare) = (label(&stop.on), if stop.spare { " (spare)" } else { "" });
        lines.push(format!("s{index}[\"{}{spare}<br>on {on}{approval}{children}\"]", stop.id));
        for Edge { to, label: text, is_detour } in &stop.edges {
            let text = if text.is_empty() { String::new() } else { format!("|\"{}\"|", label(text)) };
            lines.push(format!("s{index} {}{text} s{to}", if *is_detour { "-.->" } else { "-->" }));
        }
    }
    lines.join("\n    ")
}
