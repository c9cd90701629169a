//! `graph`: each host's operators, who shares them, and what flows through.

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use wvm_gauges::NodeStatus;
use wvm_protocol::{ByHost, HostGraph, routes};
use wvm_types::{
    Name,
    text::{clip, join, printable},
};

use super::{Exit, Remote, paint};

#[derive(Args)]
pub struct Graph {
    /// Only this host's
    #[arg(long)]
    host: Option<Name>,
    #[command(flatten)]
    remote: Remote,
}

impl Graph {
    pub(super) async fn main(self) -> Result<Exit> {
        let mut graphs: ByHost<HostGraph> = self.remote.operator().await?.call(routes::GRAPH).await?;
        if let Some(host) = &self.host {
            graphs.hosts.retain(|graph| graph.host == *host);
            ensure!(!graphs.hosts.is_empty(), "no host called {host} answers");
        }
        self.remote.output.show(&graphs, |graphs| {
            paint::warn_unreachable(&graphs.unreachable);
            let busy: Vec<_> = graphs.hosts.iter().filter(|it| !it.nodes.is_empty() || !it.links.is_empty()).collect();
            if busy.is_empty() { println!("No gauges run.") } else { busy.into_iter().for_each(print) }
        })
    }
}

fn print(HostGraph { host, nodes, links, strays }: &HostGraph) {
    println!("{}", paint::bold(host));
    let number = |id: &String| nodes.iter().position(|node| node.id == *id).map(|index| index + 1);
    let row = |(index, it): (usize, &NodeStatus)| {
        let users = format!("{}{}", if it.users.len() > 1 { "shared: " } else { "" }, clip(&join(&it.users, ", "), 80));
        let [taken, given, held, lost] =
            [it.taken, it.given, it.held as u64, it.dropped + it.set_aside].map(|count| count.to_string());
        let inputs = clip(&join(it.inputs.iter().filter_map(number), ","), 20);
        [
            (index + 1).to_string(),
            inputs,
            clip(&it.operator, 60),
            format!("{:.1}", it.rate),
            taken,
            given,
            held,
            lost,
            users,
        ]
    };
    paint::table(
        ["#", "FROM", "OPERATOR", "PER SEC", "IN", "OUT", "HELD", "LOST", "FOR"],
        nodes.iter().enumerate().map(row),
    );
    let errors = nodes
        .iter()
        .enumerate()
        .filter_map(|(index, it)| Some(format!("{} last set an event aside since {}", index + 1, it.error.as_ref()?)));
    let links = links.iter().map(|(to, it)| {
        format!(
            "to {to}: {} sent, {} waiting, {} dropped{}",
            it.sent,
            it.waiting,
            it.dropped,
            join(it.error.iter().map(|why| format!("; {why}")), "")
        )
    });
    let strays = (*strays > 0).then(|| format!("{strays} events came that nothing here could take"));
    errors.chain(links).chain(strays).for_each(|line| println!("{}", printable(&clip(&line, 400))));
    println!();
}
