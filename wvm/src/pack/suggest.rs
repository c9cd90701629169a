//! Looks at what runs on this host, and says which packs fit it.

use std::{
    collections::{BTreeMap, HashSet},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use anyhow::Result;
use procfs::{
    net::TcpState,
    process::{FDTarget, Process},
};
use serde::{Deserialize, Serialize};
use wvm_types::Pattern;

use super::{Pack, host::run};

/// The table `[suggest]` of a pack's file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Signs {
    /// Whether it fits any host.
    always: bool,
    /// It fits each service that runs under such a name. That fills its setting `unit`, and where the service listens
    /// fills `address` or `port`.
    unit: Option<Pattern>,
}

#[derive(Serialize)]
pub struct Suggestion {
    pub pack: String,
    /// What to call it, which is the pack's own name unless that fits several services.
    pub name: String,
    pub why: String,
    /// The host's settings that differ from their defaults.
    pub settings: BTreeMap<String, String>,
    /// Those that must still be given.
    pub missing: Vec<String>,
}

/// The address with the lowest port on which a unit's main process or a child of that listens. Only root and their own
/// user can see that.
fn listening(unit: &str) -> Option<SocketAddr> {
    let pid = run("systemctl", &["show", "--property=MainPID", "--value", "--", unit]).ok()?.parse().ok()?;
    let process = Process::new(pid).ok()?;
    let socket = |target: FDTarget| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
    let children = process.task_main_thread().and_then(|task| task.children()).unwrap_or_default();
    let family = children.into_iter().filter_map(|child| child.try_into().ok()).chain([pid]);
    let files = family.filter_map(|pid| Process::new(pid).and_then(|it| it.fd()).ok()).flatten().flatten();
    let sockets: HashSet<u64> = files.filter_map(|file| socket(file.target)).collect();
    let all = process.tcp().into_iter().chain(process.tcp6()).flatten();
    let its = all.filter(|it| it.state == TcpState::Listen && sockets.contains(&it.inode));
    let mut address = its.map(|it| it.local_address).min_by_key(|it| (it.port(), it.is_ipv6()))?;
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    Some(address)
}

impl Pack {
    fn suggestion(&self, name: String, why: String, found: Vec<(&str, String)>) -> Suggestion {
        let differs = |(key, value): &(&str, String)| {
            self.host_settings
                .get(key)
                .is_some_and(|it| it.accept(key, &value.as_str().into()).ok().as_ref() != it.default())
        };
        let settings = BTreeMap::from_iter(found.into_iter().filter(differs).map(|(key, value)| (key.into(), value)));
        let missing =
            self.host_settings.iter().filter(|(key, it)| it.default().is_none() && !settings.contains_key(*key));
        let missing = missing.map(|(key, _)| key.clone()).collect();
        Suggestion { pack: self.name.clone(), name, why, settings, missing }
    }
}

pub fn suggest(packs: &[Pack]) -> Result<Vec<Suggestion>> {
    let listed = run("systemctl", &["list-units", "--type=service", "--state=running", "--plain", "--no-legend"])?;
    let running = Vec::from_iter(listed.lines().filter_map(|line| line.split_whitespace().next()));
    let mut suggestions = Vec::new();
    for pack in packs {
        if pack.signs.always {
            suggestions.push(pack.suggestion(pack.name.clone(), "it fits any host".into(), Vec::new()));
        }
        let units = running.iter().filter(|unit| pack.signs.unit.as_ref().is_some_and(|it| it.matches(unit)));
        for (unit, number) in units.zip(1..) {
            let name = if number == 1 { pack.name.clone() } else { format!("{}-{number}", pack.name) };
            let mut found = vec![("unit", unit.to_string())];
            let why = match listening(unit) {
                Some(address) => {
                    found.extend([("address", address.to_string()), ("port", address.port().to_string())]);
                    format!("{unit} runs, and listens on {address}")
                }
                None if ["address", "port"].iter().all(|key| pack.host_settings.get(key).is_none()) => {
                    format!("{unit} runs")
                }
                None => format!("{unit} runs. Where it listens was not seen, so check that setting, or ask with sudo"),
            };
            suggestions.push(pack.suggestion(name, why, found));
        }
    }
    Ok(suggestions)
}
