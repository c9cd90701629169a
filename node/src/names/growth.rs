//! Grows the tree from the members, the gauges, and the bindings that this host's grants allow.

use std::{collections::HashMap, sync::Arc};

use wvm_fleet::{Author, Bound, Entry, Meaning, Member, Sort, Tree};
use wvm_gauges::Gauge;
use wvm_types::{Attributes, Capability, Identity, Name, Path, RunId};

use super::{Effective, Names};

type Applied = (Arc<Gauge>, Arc<Identity>);

fn path(levels: &[&str]) -> Path {
    Path(levels.iter().filter_map(|level| level.parse().ok()).collect())
}

/// A host's labels, under these.
pub fn attributes(host: &Identity, own: &Attributes) -> Arc<Attributes> {
    let labels = host.labels.iter().map(|(key, value)| (key.clone(), value.to_string()));
    Arc::new(labels.chain(own.clone()).collect())
}

fn add_host(tree: &mut Tree, member: &Member, gauges: &[Applied]) {
    let (host, name) = (&member.identity.name, path(&["hosts", member.identity.name.as_str()]));
    let entry = |kind, own: &Attributes| Entry {
        kind,
        host: Some(host.clone()),
        down: !member.alive,
        attributes: attributes(&member.identity, own),
        ..Entry::default()
    };
    tree.add(&name, entry(Sort::Host, &Attributes::new()));
    for (key, value) in &member.identity.labels {
        tree.bind(&path(&["labels", key.as_str(), value.as_str(), host.as_str()]), vec![name.clone().into()]);
    }
    let streams = path(&["hosts", host.as_str(), "streams"]);
    for (gauge, _) in gauges.iter().filter(|(gauge, _)| gauge.on.matches(&member.identity)) {
        let stream = entry(Sort::Stream, &"gauge".parse::<Name>().into_iter().zip([gauge.name.to_string()]).collect());
        gauge.named_parts().for_each(|id| tree.add(&streams.join(id), stream.clone()));
    }
}

impl Names {
    pub(crate) fn refresh(&self) {
        let mut effective = self.effective.lock();
        let (mut tree, gauges, now) = (Tree::default(), self.deployments.gauges(), self.env.now());
        self.members.table().all().iter().for_each(|member| add_host(&mut tree, member, &gauges));
        let mut bindings: Vec<Arc<Bound>> = self.bindings_by_key.read().values().cloned().collect();
        bindings.retain(|it| it.binding.until.is_none_or(|until| now < until) && self.heeds(it, &gauges));
        bindings.sort_by_key(|it| it.binding.at);
        let (mut aliases, mut residents, mut exports) = (HashMap::new(), HashMap::<RunId, _>::new(), Vec::new());
        for bound in &bindings {
            match bound.binding.author {
                Author::Operator | Author::Gauge(_) => drop(aliases.insert(bound.binding.name.clone(), bound.clone())),
                Author::Host => exports.push((None, bound)),
                Author::Resident { id, moves, .. } => {
                    // The host that it has come to knows better than the one that sent it.
                    let is_hearsay = matches!(&bound.binding.meaning, Some(Meaning::Export { host, .. }) if *host != bound.signer.name);
                    let known = residents.entry(id).or_insert(((moves, !is_hearsay), bound));
                    *known = if (moves, !is_hearsay) >= known.0 { ((moves, !is_hearsay), bound) } else { *known };
                }
            }
        }
        exports.extend(residents.into_iter().map(|(id, (_, bound))| (Some(id), bound)));
        exports.sort_by_key(|(resident, bound)| (*resident, &bound.signer.name));
        for (resident, Bound { binding, .. }) in exports.into_iter().map(|(resident, bound)| (resident, &**bound)) {
            let Some(Meaning::Export { host, attributes: own }) = &binding.meaning else { continue };
            let Some(member) = self.members.table().get(host) else { continue };
            let kind = if resident.is_some() { Sort::Resident } else { Sort::Service };
            tree.add(
                &binding.name,
                Entry {
                    kind,
                    host: Some(host.clone()),
                    down: !member.alive,
                    attributes: attributes(&member.identity, own),
                    resident,
                    error: None,
                },
            );
        }
        for (name, bound) in &aliases {
            if let Some(Meaning::Alias(targets)) = &bound.binding.meaning {
                tree.bind(name, targets.clone());
            }
        }
        let lapses = bindings.iter().filter_map(|it| it.binding.until).min();
        if std::mem::replace(&mut *effective, Effective { aliases, lapses }).lapses != lapses {
            self.leased.notify_one();
        }
        if *self.tree() != tree {
            self.tree.send_replace(Arc::new(tree));
        }
    }

    /// Whether this host grants the name to the operator who answers for a binding.
    fn heeds(&self, Bound { binding, signer, .. }: &Bound, gauges: &[Applied]) -> bool {
        let operator = match &binding.author {
            Author::Host => return true,
            Author::Operator => Some(signer.clone()),
            Author::Resident { operator, .. } => {
                self.trust.identify(operator).ok().filter(|it| it.is(wvm_types::Kind::Operator))
            }
            Author::Gauge(name) => {
                let binds = |gauge: &Gauge| {
                    gauge.streams.iter().flat_map(|it| &it.binder).any(|it| binding.name.0.starts_with(&it.stem.0))
                };

                gauges
                    .iter()
                    .find(|(gauge, _)| gauge.name == *name && binds(gauge) && gauge.may_run_on(signer))
                    .map(|(_, operator)| operator.clone())
            }
        };
        operator.is_some_and(|it| {
            self.settings.get().machine.permits(&it, &Capability::on_name(("names", "bind"), &binding.name)).is_ok()
        })
    }
}
