//! Wires the graph afresh from the gauges and the subscribers. A node that was there before keeps its state.

use std::{collections::HashMap, sync::Arc};

use wvm_types::{Digest, Identity, Name, limits};

use super::{
    Entry, Graph, Placed, Tap, Target,
    node::{Kind, Node, Owner, Wiring},
};
use crate::{Host, Source, operators::Recipe, signal::Maker, source::Reach, stage::Stage};

/// The events of a source, at one point on their way.
#[derive(Clone, Copy, Default)]
struct Feed {
    /// Nothing if none arise on this host.
    node: Option<usize>,
    at_hub: bool,
    /// Whether they come, as they are, from outside the gauge.
    is_foreign: bool,
    /// Whether some may be samples or alerts.
    is_lasting: bool,
    /// Whether some may be alerts, or be made of those. An alert may come to any host of a gauge.
    has_alerts: bool,
}

struct Builder<'a> {
    graph: &'a mut Graph,
    host: &'a dyn Host,
    old: HashMap<String, Node>,
    places: HashMap<String, usize>,
    /// Nothing for a part that is being wired.
    feeds: HashMap<Source, Option<Feed>>,
    /// How many parts are being wired, one for the sake of another.
    nesting: usize,
    /// For each node, the longest way to it and how many ways there are.
    ways: Vec<(usize, usize)>,
}

impl Graph {
    pub fn rebuild(&mut self, gauges: &[Placed], taps: &[Tap], host: &mut dyn Host) {
        let gained = self.hand_over(gauges, host);
        let old = std::mem::take(&mut self.nodes).into_iter().map(|node| (node.id.clone(), node)).collect();
        let placed = gauges.iter().map(|placed| (placed.gauge.name.clone(), placed.clone())).collect();
        let unwritten = std::mem::take(&mut self.unwritten);
        *self = Self {
            gauges: placed,
            unwritten,
            strays: self.strays,
            tickets: self.tickets,
            ..Self::new(self.me.clone())
        };
        let (places, feeds, ways) = Default::default();
        let mut builder = Builder { graph: self, host, old, places, feeds, nesting: 0, ways };
        for placed in gauges {
            let (gauge, name) = (&placed.gauge, Some(placed.gauge.name.clone()));
            for id in gauge.source_ids() {
                builder.part(&Source::Part(name.clone(), id.clone()));
            }
            (0..gauge.rules.len()).for_each(|index| builder.rule(placed, index));
        }
        taps.iter().for_each(|tap| builder.tap(tap));
        gained.iter().for_each(|gauge| self.take_up(gauge, host));
    }
}

impl Builder<'_> {
    /// The node that `identity` describes, which is made if it is not there.
    fn node(
        &mut self,
        (identity, label): (&str, String),
        inputs: &[Feed],
        user: &str,
        kind: impl FnOnce() -> Kind,
    ) -> usize {
        let id = format!("{:.12}", Digest::of(identity.as_bytes()).to_string());
        let index = *self.places.entry(id.clone()).or_insert(self.graph.nodes.len());
        if index == self.graph.nodes.len() {
            let (kind, counts) =
                self.old.remove(&id).map_or_else(|| (kind(), Default::default()), |old| (old.kind, old.counts));
            let (inputs, users) = (inputs.iter().filter_map(|feed| feed.node).collect(), Default::default());
            self.graph.nodes.push(Node {
                id,
                label,
                kind,
                owner: None,
                readers: Vec::new(),
                part: None,
                is_at_hub: false,
                inputs,
                users,
                counts,
            });
            self.graph.wiring.push(Wiring::default());
            self.ways.push((0, 0));
        }
        self.graph.nodes[index].users.insert(user.to_owned());
        index
    }

    fn connect(&mut self, inputs: &[Feed], to: usize, only_type: Option<&str>) {
        if self.ways[to].0 > 0 {
            return;
        }
        let sources = || inputs.iter().enumerate().filter_map(|(port, feed)| Some((port, feed.node?)));
        let add = |(depth, ways): (usize, usize), (_, from): (usize, usize)| {
            (depth.max(self.ways[from].0 + 1), ways + self.ways[from].1.max(1))
        };
        let (depth, ways) = sources().fold((1, 0), add);
        if depth > limits::GRAPH_DEPTH || ways > limits::GRAPH_WAYS {
            let why = format!("over {} operators, or {} ways, lead to it", limits::GRAPH_DEPTH, limits::GRAPH_WAYS);
            let user = self.graph.nodes[to].users.first().cloned().unwrap_or_default();
            return self.complain(&user, why);
        }
        self.ways[to] = (depth, ways);
        for (port, from) in sources() {
            let wiring = &mut self.graph.wiring[from];
            only_type
                .map_or(&mut wiring.any, |kind| wiring.by_type.entry(kind.to_owned()).or_default())
                .push((to, port));
        }
    }

    /// `user` is `GAUGE/PART`.
    fn complain(&mut self, user: &str, why: String) {
        let gauge = user.split('/').next().and_then(|gauge| gauge.parse().ok());
        self.graph.problems.extend(gauge.map(|gauge| (gauge, format!("{user}: {why}"))));
    }

    fn entry(&mut self, entry: Entry, label: String, user: &str) -> usize {
        let node = self.node((&label.clone(), label), &[], user, || Kind::Pipe(Vec::new()));
        self.graph.entries.insert(entry, node);
        node
    }

    fn stage(&mut self, feed: Feed, stage: &Arc<Stage>, (user, reader): (&str, &Arc<Identity>)) -> Feed {
        let Some(input) = feed.node else { return feed };
        let identity = format!("{} {stage}", self.graph.nodes[input].id);
        let node = self.node((&identity, stage.to_string()), &[feed], user, || Kind::Stage(stage.clone()));
        self.connect(&[feed], node, stage.only_type());
        let readers = &mut self.graph.nodes[node].readers;
        if feed.is_foreign && readers.iter().all(|it| it.certificate != reader.certificate) {
            readers.push(reader.clone());
        }
        Feed { node: Some(node), ..feed }
    }

    fn merge(&mut self, feeds: &[Feed], user: &str) -> Feed {
        let any = |is: fn(&Feed) -> bool| feeds.iter().any(is);
        let merged = Feed {
            has_alerts: feeds.iter().any(|feed| feed.has_alerts),
            node: None,
            at_hub: any(|it| it.at_hub),
            is_foreign: any(|it| it.is_foreign),
            is_lasting: any(|it| it.is_lasting),
        };
        let mut here: Vec<Feed> = feeds.iter().copied().filter(|feed| feed.node.is_some()).collect();
        here.sort_by_key(|feed| feed.node.map(|node| self.graph.nodes[node].id.clone()));
        here.dedup_by_key(|feed| feed.node);
        if here.len() < 2 {
            return Feed { node: here.first().and_then(|only| only.node), ..merged };
        }
        let ids: Vec<&str> = here.iter().filter_map(|feed| Some(self.graph.nodes[feed.node?].id.as_str())).collect();
        let node = self.node((&format!("merge {ids:?}"), "merge".into()), &here, user, || Kind::Pipe(Vec::new()));
        self.connect(&here, node, None);
        Feed { node: Some(node), ..merged }
    }

    /// A node that is not shared. `part` names it within its gauge.
    fn owned(
        &mut self,
        (placed, part, user): (&Placed, &str, &str),
        label: String,
        inputs: &[Feed],
        kind: impl FnOnce() -> Kind,
    ) -> usize {
        let index = self.node((&format!("{} {part}", placed.gauge.name), label), inputs, user, kind);
        let node = &mut self.graph.nodes[index];
        node.owner = Some(Owner::Gauge(placed.gauge.clone()));
        node.readers = Vec::from_iter(inputs.iter().any(|feed| feed.is_foreign).then(|| placed.signer.clone()));
        index
    }

    /// Brings a feed to the hub.
    fn gather(&mut self, placed: &Placed, feed: Feed, part: String, user: &str) -> Feed {
        if feed.at_hub {
            return feed;
        }
        let gauge = placed.gauge.name.clone();
        if feed.node.is_some() {
            let outlet = Kind::Outlet(
                placed.hub.clone(),
                Target::Inlet { gauge: gauge.clone(), part: part.clone(), issued: placed.issued },
            );
            let label = format!("to the hub, {}", placed.hub.as_ref().map_or("which no host is", Name::as_str));
            let node = self.owned((placed, &format!("to {part}"), user), label, &[feed], || Kind::Pipe(Vec::new()));
            self.graph.nodes[node].kind = outlet;
            self.connect(&[feed], node, None);
        }
        let label = format!("from all hosts, for {gauge} {part}");
        let node = self.runs(placed, true).then(|| self.entry(Entry::Inlet(gauge, part), label, user));
        Feed { node, at_hub: true, is_foreign: false, is_lasting: true, ..feed }
    }

    fn runs(&self, placed: &Placed, at_hub: bool) -> bool {
        if at_hub { placed.hub.as_ref() == Some(&self.graph.me) } else { placed.runs_here }
    }

    fn source(&mut self, placed: Option<&Placed>, source: &Source, user: &str) -> Feed {
        let foreign = Feed {
            has_alerts: *source == Source::Alerts,
            is_foreign: true,
            is_lasting: !matches!(source, Source::Events | Source::Messages),
            ..Feed::default()
        };
        match (source, placed) {
            (Source::Part(None, id), Some(placed)) => {
                self.part(&Source::Part(Some(placed.gauge.name.clone()), id.clone())).unwrap_or_default()
            }
            (Source::Named(_), _) => {
                let feeds: Vec<Feed> = source.here(self.host).iter().filter_map(|part| self.part(part)).collect();
                Feed { node: self.merge(&feeds, user).node, ..foreign }
            }
            (Source::Lifecycle, Some(Placed { gauge, .. })) => {
                let label = format!("lifecycle, for {}", gauge.name);
                Feed { node: Some(self.entry(Entry::Lifecycle(gauge.name.clone()), label, user)), ..foreign }
            }
            (_, Some(placed)) if !placed.runs_here => foreign,
            (Source::Part(..), _) => match self.part(source) {
                Some(feed) => Feed { node: feed.node, has_alerts: feed.has_alerts, ..foreign },
                None => (self.complain(user, format!("there is no {source}, or it leads back here")), foreign).1,
            },
            _ => Feed { node: Some(self.entry(Entry::Source(source.clone()), source.to_string(), user)), ..foreign },
        }
    }

    /// The feed of a probe or a stream.
    fn part(&mut self, source: &Source) -> Option<Feed> {
        let Source::Part(Some(gauge), id) = source else { return None };
        if let Some(known) = self.feeds.get(source) {
            return *known;
        }
        let (placed, user) =
            (self.graph.gauges.get(gauge).filter(|_| self.nesting < limits::GRAPH_DEPTH)?.clone(), source.to_string());
        self.feeds.insert(source.clone(), None);
        let feed = match placed.gauge.probes.iter().find(|probe| probe.id == *id) {
            Some(probe) => {
                let node = placed
                    .runs_here
                    .then(|| self.entry(Entry::Source(source.clone()), format!("probe {source}"), &user));
                probe.parser.iter().fold(Feed { node, is_lasting: probe.samples(), ..Feed::default() }, |feed, it| {
                    self.stage(feed, it, (&user, &placed.signer))
                })
            }
            None => {
                let index = placed.gauge.streams.iter().position(|stream| stream.id == *id)?;
                self.nesting += 1;
                (self.stream(&placed, index, &user), self.nesting -= 1).0
            }
        };
        self.graph.outputs.extend(feed.node.map(|node| (source.clone(), node)));
        *self.feeds.entry(source.clone()).insert_entry(Some(feed)).get()
    }

    fn stream(&mut self, placed: &Placed, index: usize, user: &str) -> Feed {
        let stream = &placed.gauge.streams[index];
        let mut feeds: Vec<Feed> = stream.from.iter().map(|source| self.source(Some(placed), source, user)).collect();
        if feeds.iter().any(|feed| feed.at_hub) {
            let gather = |(feed, source)| self.gather(placed, feed, format!("stream/{}/{source}", stream.id), user);
            feeds = feeds.into_iter().zip(&stream.from).map(gather).collect();
        }
        let merged = self.merge(&feeds, user);
        let mut feed = stream.stages.iter().fold(merged, |feed, stage| self.stage(feed, stage, (user, &placed.signer)));
        if stream.reach == Reach::Fleet {
            feed = self.gather(placed, feed, format!("stream/{}", stream.id), user);
        }
        let names = (&stream.id, "streams", user);
        let feed =
            stream.operator.as_ref().map_or(feed, |recipe| self.operator((placed, index), recipe, &[feed], names));
        if let Some(binder) = stream.binder.as_ref().filter(|_| feed.node.is_some()) {
            let node =
                self.owned((placed, &format!("bind/{}", stream.id), user), binder.label.clone(), &[feed], || {
                    Kind::Pipe(Vec::new())
                });
            self.graph.nodes[node].kind = Kind::Binder(binder.clone());
            self.connect(&[feed], node, None);
        }
        feed
    }

    fn operator(
        &mut self,
        (placed, index): (&Placed, usize),
        recipe: &Recipe,
        inputs: &[Feed],
        (id, table, user): (&Name, &str, &str),
    ) -> Feed {
        let (gauge, at_hub) = (&placed.gauge.name, inputs.iter().any(|feed| feed.at_hub));
        let has_alerts = inputs.iter().any(|feed| feed.has_alerts);
        let feed = Feed { at_hub, has_alerts, is_lasting: true, ..Feed::default() };
        if !self.runs(placed, at_hub) {
            return feed;
        }
        let maker = Maker {
            kind: format!("{gauge}.{id}"),
            source: format!("/gauges/{gauge}/{table}/{id}"),
            host: self.graph.me.clone(),
        };
        let (host, now, mut problem) = (self.host, self.host.now(), None);
        let node = self.owned((placed, &recipe.part, user), recipe.describe(), inputs, || {
            let mut kind = match recipe.make() {
                Some(operator) => Kind::Operator(operator, maker),
                None => Kind::Custom(Box::default(), maker, index),
            };
            let rows = host.recall(gauge, &recipe.part);
            problem = restore(&mut kind, &rows);
            if let (Kind::Operator(operator, _), [_, ..]) = (&mut kind, &rows[..]) {
                operator.resume(now);
            }
            kind
        });
        problem.into_iter().for_each(|why| self.complain(user, why));
        self.connect(inputs, node, None);
        let me = [self.graph.me.clone()];
        match &mut self.graph.nodes[node].kind {
            Kind::Operator(operator, _) => operator.expect(if at_hub { &placed.hosts } else { &me }, now),
            Kind::Custom(_, _, place) => *place = index,
            _ => {}
        }
        (self.graph.nodes[node].part, self.graph.nodes[node].is_at_hub) = (Some(recipe.part.clone()), at_hub);
        Feed { node: Some(node), ..feed }
    }

    fn rule(&mut self, placed: &Placed, index: usize) {
        let (gauge, rule) = (&placed.gauge.name, &placed.gauge.rules[index]);
        let (user, mut feeds) = (&format!("{gauge}/{}", rule.id), Vec::new());
        for source in rule.from.iter().filter(|source| **source != Source::Junctions) {
            let feed = self.source(Some(placed), source, user);
            let sieve = rule.sieve().filter(|_| rule.reach == Reach::Fleet && !feed.is_lasting);
            let feed =
                rule.filter.iter().chain(&sieve).fold(feed, |feed, it| self.stage(feed, it, (user, &placed.signer)));
            feeds.push(match rule.reach {
                Reach::Fleet => self.gather(placed, feed, format!("rule/{}/{source}", rule.id), user),
                Reach::Host => feed,
            });
        }
        if let Some(recipe) = &rule.pattern {
            feeds = vec![self.operator((placed, index), recipe, &feeds, (&rule.id, "rules", user))];
        }
        if !self.runs(placed, rule.reach == Reach::Fleet) {
            return;
        }
        let (host, part, mut problem) = (self.host, rule.part(), None);
        let node = self.owned((placed, &part, user), format!("rule {user}"), &feeds, || {
            let mut kind = Kind::Rule(Box::default(), index);
            problem = restore(&mut kind, &host.recall(gauge, &part));
            kind
        });
        problem.into_iter().for_each(|why| self.complain(user, why));
        self.connect(&feeds, node, rule.only_type().filter(|_| feeds.iter().all(|feed| !feed.is_lasting)));
        if let Kind::Rule(memory, place) = &mut self.graph.nodes[node].kind {
            *place = index;
            memory.is_fleets = rule.reach == Reach::Fleet || feeds.iter().any(|feed| feed.has_alerts);
        }
        (self.graph.nodes[node].part, self.graph.nodes[node].is_at_hub) = (Some(part), rule.reach == Reach::Fleet);
        self.graph.entries.extend(feeds.is_empty().then(|| (Entry::Called(gauge.clone(), rule.id.clone()), node)));
    }

    fn tap(&mut self, tap: &Tap) {
        let user = &tap.user();
        let feeds: Vec<Feed> = tap.from.iter().map(|source| self.source(None, source, user)).collect();
        let (merged, filter) = (self.merge(&feeds, user), tap.when.clone().map(|when| Arc::new(Stage::Filter(when))));
        let feed = filter.iter().fold(merged, |feed, filter| self.stage(feed, filter, (user, &tap.reader)));
        if feed.node.is_some() {
            let outlet = || Kind::Outlet(Some(tap.via.clone()), Target::Tap(tap.id.clone()));
            let node = self.node((&format!("tap {}", tap.id), format!("to {user}")), &[feed], user, outlet);
            (self.graph.nodes[node].owner, self.graph.nodes[node].readers) =
                (Some(Owner::Subscriber), vec![tap.reader.clone()]);
            self.connect(&[feed], node, None);
        }
    }
}

/// Gives what went wrong, if anything.
pub(super) fn restore(kind: &mut Kind, rows: &[(String, Vec<u8>)]) -> Option<String> {
    let mut problem = None;
    kind.each_store(&mut |store| {
        for why in rows.iter().filter_map(|(row, json)| store.restore(row, json).err()) {
            problem = Some(format!("some of its stored state cannot be read: {why}"));
        }
    });
    problem
}
