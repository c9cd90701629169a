//! A manifest's `witnesses`, and the hosts that a launch chooses for it.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Digest, Identity, Incarnation, Name, Selector, limits, text::join};

use crate::{Candidate, Plan, Target, World};

/// How many witnesses are chosen from labels, unless the manifest says.
const USUAL_COUNT: usize = 3;
const FORMS: &str =
    "write a number such as 3, a list of hosts, labels such as \"role=db\", or { count = 5, among = \"role=db\" }";

/// A host as it was at the launch. A later incarnation has forgotten its promises, and is no witness.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Witness {
    pub host: Name,
    pub incarnation: Incarnation,
}

/// How many of so many hosts are more than half.
pub fn majority(count: usize) -> usize {
    count / 2 + 1
}

#[derive(Clone, Debug)]
pub(crate) enum Witnessing {
    Named(Vec<Name>),
    Chosen { count: usize, among: Selector },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    count: Option<usize>,
    among: Option<Selector>,
}

impl Witnessing {
    pub fn parse(written: &Value) -> Result<Self, String> {
        let any = || Selector::Labels(Vec::new());
        let parsed = match written {
            Value::Number(count) => Self::Chosen { count: count.as_u64().unwrap_or(0) as usize, among: any() },
            Value::String(text) if let Ok(count) = text.trim().parse() => Self::Chosen { count, among: any() },
            Value::String(text) => match text.parse()? {
                Selector::Host(host) => Self::Named(vec![host]),
                among => Self::Chosen { count: USUAL_COUNT, among },
            },
            Value::Array(hosts) => {
                let name = |host: &Value| Name::of_host(host.as_str().ok_or(FORMS)?.trim());
                Self::Named(hosts.iter().map(name).collect::<Result<_, _>>()?)
            }
            Value::Object(_) => {
                let Table { count, among } = Table::deserialize(written).map_err(|why| format!("{why}: {FORMS}"))?;
                Self::Chosen { count: count.unwrap_or(USUAL_COUNT), among: among.unwrap_or_else(any) }
            }
            _ => return Err(FORMS.into()),
        };
        match &parsed {
            _ if !(1..=limits::WITNESSES).contains(&parsed.count()) => {
                Err(format!("a run has from 1 to {} witnesses, and 3 outlast the loss of any one", limits::WITNESSES))
            }
            Self::Named(hosts) if BTreeSet::from_iter(hosts).len() < hosts.len() => Err("a host is named twice".into()),
            _ => Ok(parsed),
        }
    }

    fn count(&self) -> usize {
        match self {
            Self::Named(hosts) => hosts.len(),
            Self::Chosen { count, .. } => *count,
        }
    }

    /// Whether a host is one that the manifest lets be a witness.
    pub fn admits(&self, host: &Identity) -> bool {
        match self {
            Self::Named(hosts) => hosts.contains(&host.name),
            Self::Chosen { among, .. } => among.matches(host),
        }
    }

    /// Whether a launch has as many witnesses as the manifest asks for. Their labels are checked when they promise.
    pub fn is_met_by(&self, witnesses: &[Witness]) -> bool {
        let hosts = BTreeSet::from_iter(witnesses.iter().map(|witness| &witness.host));
        let are_named = match self {
            Self::Named(named) => named.iter().all(|host| hosts.contains(host)),
            Self::Chosen { .. } => true,
        };
        are_named && hosts.len() == self.count() && witnesses.len() == self.count()
    }

    /// The witnesses of a launch on this host. Hosts that are up and listen come first, then those in a zone that has no witness
    /// yet, and then those that the run is unlikely to visit, since it is often sent where the trouble is.
    pub fn choose(&self, plan: &Plan, params: &Value, world: &dyn World) -> Result<Vec<Witness>, String> {
        let matching = match self {
            Self::Named(hosts) => hosts.iter().flat_map(|host| world.members(&Selector::Host(host.clone()))).collect(),
            Self::Chosen { among, .. } => world.members(among),
        };
        let (mut able, released): (Vec<Candidate>, _) = matching.into_iter().partition(|it| it.incarnation.is_some());
        if able.len() < self.count() {
            return Err(self.explain_shortage(&able, &released));
        }

        let me = &world.signer().identity.name;
        let named = plan.steps.iter().filter_map(|step| step.target.named(params)?.ok()).flatten();
        let named: BTreeSet<Name> = named.chain([me.clone()]).collect();
        let is_visited = |host: &Identity| {
            let matches = |target: &Target| target.selector(params).is_some_and(|labels| labels.matches(host));
            named.contains(&host.name) || plan.steps.iter().any(|step| matches(&step.target))
        };
        // Each origin has its own order, which spreads the work and keeps its links to its witnesses open.
        able.sort_by_cached_key(|it| {
            (is_visited(&it.identity), Digest::of(format!("{me}/{}", it.identity.name).as_bytes()))
        });

        let zone =
            |it: &Candidate| it.identity.labels.iter().find(|(key, _)| key.as_str() == "zone").map(|it| it.1.clone());
        let mut chosen: Vec<Candidate> = Vec::new();
        for _ in 0..self.count() {
            let neighbours = |it: &Candidate| chosen.iter().filter(|other| zone(other) == zone(it)).count();
            let rank = |it: &Candidate| (!it.is_up, it.dials_out, neighbours(it));
            let best = (0..able.len()).min_by_key(|place| rank(&able[*place]));
            chosen.extend(best.map(|place| able.remove(place)));
        }

        let down = Vec::from_iter(chosen.iter().filter(|it| !it.is_up).map(|it| &it.identity.name));
        let (up, needed) = (chosen.len() - down.len(), majority(chosen.len()));
        if up < needed {
            return Err(format!(
                "it needs {needed} of its {} witnesses to be up, and only {up} can be: start {}",
                chosen.len(),
                join(down, " or ")
            ));
        }
        let witness = |it: Candidate| Some(Witness { host: it.identity.name.clone(), incarnation: it.incarnation? });
        Ok(chosen.into_iter().filter_map(witness).collect())
    }

    fn explain_shortage(&self, able: &[Candidate], released: &[Candidate]) -> String {
        let names = |hosts: &[Candidate]| join(hosts.iter().map(|it| &it.identity.name), ", ");
        let which = match self {
            Self::Named(_) => "of the hosts that it names".to_owned(),
            Self::Chosen { among, .. } if *among == Selector::Labels(Vec::new()) => "of the fleet's hosts".to_owned(),
            Self::Chosen { among, .. } => format!("of the hosts that match `{among}`"),
        };
        let listed = if able.is_empty() { String::new() } else { format!(" ({})", names(able)) };
        let fix = match released {
            [] => "add hosts, or change `witnesses`".to_owned(),
            _ => format!("upgrade {}, since wvm 0.1 cannot be a witness", names(released)),
        };
        format!("it needs {} witnesses, and only {} {which} can be one{listed}: {fix}", self.count(), able.len())
    }
}
