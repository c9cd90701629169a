//! The name tree as one host sees it, and the lookup of a query in it.

use std::collections::BTreeMap;

use wvm_types::{
    Entry, Found, Level, Name, Path, Query, Sort, limits,
    text::{hint, join},
};

/// How many names an error lists.
const SHOWN: usize = 20;

/// A tree, or any part of one.
#[derive(Default, PartialEq)]
pub struct Tree {
    children: BTreeMap<Name, Tree>,
    entries: Vec<Entry>,
    /// It hides whatever else is at this name or beneath it.
    alias: Option<Vec<Query>>,
}

#[derive(Clone)]
struct Place<'a> {
    name: Path,
    own_name: Path,
    node: Result<&'a Tree, String>,
    /// Those of its entries that have the attributes asked for.
    entries: Vec<&'a Entry>,
}

struct Lookup<'a> {
    root: &'a Tree,
    /// The aliases that are being followed.
    aliases: Vec<Path>,
    steps: usize,
}

impl Tree {
    fn node(&mut self, Path(names): &Path) -> &mut Self {
        names.iter().fold(self, |node, name| node.children.entry(name.clone()).or_default())
    }

    pub fn add(&mut self, name: &Path, entry: Entry) {
        self.node(name).entries.push(entry);
    }

    pub fn bind(&mut self, name: &Path, targets: Vec<Query>) {
        self.node(name).alias = Some(targets);
    }

    /// All that a query finds, with the exports of hosts that are down. The error says where it came to nothing.
    pub fn find(&self, query: &Query) -> Result<Vec<Found>, String> {
        let mut lookup = Lookup { root: self, aliases: Vec::new(), steps: 0 };
        let places = lookup.walk(query);
        if lookup.steps > limits::LOOKUP_STEPS {
            return Err(format!("{query} leads to over {} places: narrow it", limits::LOOKUP_STEPS));
        }
        let mut found = Vec::new();
        for Place { name, own_name, node, entries } in places? {
            let bare = || Entry {
                kind: if node.is_ok() { Sort::Directory } else { Sort::Alias },
                error: node.clone().err(),
                ..Entry::default()
            };
            let target = Some(own_name).filter(|own| *own != name);
            let entries = entries.iter().copied().cloned().chain(entries.is_empty().then(bare));
            found.extend(entries.map(|entry| Found { name: name.clone(), target: target.clone(), entry }));
        }
        Ok(found)
    }

    /// The hosts of all that a query finds and that is still there, in the order of their names.
    pub fn hosts(&self, query: &Query) -> Result<Vec<Name>, String> {
        let found = self.find(query)?;
        let mut hosts: Vec<Name> =
            found.iter().filter(|it| !it.is_gone()).filter_map(|it| it.entry.host.clone()).collect();
        hosts.sort();
        hosts.dedup();
        match found.iter().find(|it| it.is_gone() || it.entry.error.is_some()) {
            _ if !hosts.is_empty() => Ok(hosts),
            Some(Found { entry: Entry { error: Some(why), .. }, .. }) => Err(why.clone()),
            Some(gone) => Err(format!("{} went with {}, which is down", gone.name, join(&gone.entry.host, ""))),
            None => Err(format!("{query} is a directory, and on no host: add a level, or `/*`")),
        }
    }
}

impl<'a> Lookup<'a> {
    fn walk(&mut self, query: &Query) -> Result<Vec<Place<'a>>, String> {
        let mut places =
            vec![Place { name: Path::default(), own_name: Path::default(), node: Ok(self.root), entries: Vec::new() }];
        for (index, level) in query.0.iter().enumerate() {
            let mut next = Vec::new();
            for place in &places {
                match level {
                    Level::AnyDepth => self.descend(place.clone(), true, &mut next),
                    Level::One(name, _) => self.children(place, name.as_ref(), &mut next),
                }
            }
            let offered: Vec<Place<'a>> = next.iter().take(SHOWN).cloned().collect();
            match level {
                Level::One(_, terms) if !terms.is_empty() => next.retain_mut(|place| {
                    place.entries.retain(|entry| Level::admits(terms, &entry.attributes));
                    !place.entries.is_empty()
                }),
                Level::One(..) => {}
                Level::AnyDepth => {
                    next.sort_by(|a, b| (&a.name, &a.own_name).cmp(&(&b.name, &b.own_name)));
                    next.dedup_by(|a, b| (&a.name, &a.own_name) == (&b.name, &b.own_name));
                }
            }
            if next.is_empty() {
                return Err(explain((&Query(query.0[..index].to_vec()), level), &places, &offered));
            }
            places = next;
        }
        Ok(places)
    }

    /// One child of a place or all, each as whatever it leads to.
    fn children(&mut self, place: &Place<'a>, wanted: Option<&Name>, into: &mut Vec<Place<'a>>) {
        let (Ok(node), ..=limits::LOOKUP_STEPS) = (&place.node, self.steps) else { return };
        let all = node.children.iter().take(if wanted.is_none() { usize::MAX } else { 0 });
        for (name, child) in all.chain(wanted.and_then(|name| node.children.get_key_value(name))) {
            self.enter((place.name.join(name), place.own_name.join(name)), child, into);
        }
    }

    fn enter(&mut self, (name, own_name): (Path, Path), node: &'a Tree, into: &mut Vec<Place<'a>>) {
        self.steps += 1;
        let targets = match &node.alias {
            _ if self.steps > limits::LOOKUP_STEPS => return,
            None => return into.push(Place { name, own_name, node: Ok(node), entries: node.entries.iter().collect() }),
            Some(targets) => targets,
        };
        let (before, mut error) = (into.len(), None);
        if let Some(first) = self.aliases.iter().position(|alias| *alias == own_name) {
            error = Some(format!("these aliases form a loop: {} → {own_name}", join(&self.aliases[first..], " → ")));
        } else if self.aliases.len() >= limits::ALIAS_DEPTH {
            error = Some(format!("over {} aliases in a row lead to {own_name}", limits::ALIAS_DEPTH));
        } else {
            self.aliases.push(own_name.clone());
            for target in targets {
                for place in self.walk(target).unwrap_or_else(|why| {
                    (Vec::new(), error = Some(format!("{own_name} leads to {target}, but {why}"))).0
                }) {
                    match place.node {
                        Ok(_) => (into.push(Place { name: name.clone(), ..place }), self.steps += 1).0,
                        Err(why) => error = Some(why),
                    }
                }
            }
            self.aliases.pop();
        }
        into.extend(error.filter(|_| into.len() == before).map(|why| Place {
            name,
            own_name,
            node: Err(why),
            entries: Vec::new(),
        }));
    }

    /// A place and all beneath it. An alias on the way is followed, and not gone beneath.
    fn descend(&mut self, place: Place<'a>, goes_on: bool, into: &mut Vec<Place<'a>>) {
        let goes_on = goes_on && self.steps <= limits::LOOKUP_STEPS;
        for (name, child) in place.node.iter().filter(|_| goes_on).flat_map(|node| &node.children) {
            let mut below = Vec::new();
            self.enter((place.name.join(name), place.own_name.join(name)), child, &mut below);
            below.into_iter().for_each(|place| self.descend(place, child.alias.is_none(), into));
        }
        into.push(place);
    }
}

/// `offered` are the places that the level came to, before its attributes were looked at.
fn explain((stem, level): (&Query, &Level), places: &[Place<'_>], offered: &[Place<'_>]) -> String {
    let there: std::collections::BTreeSet<&Name> =
        places.iter().flat_map(|it| &it.node).flat_map(|node| node.children.keys()).collect();
    let described = |place: &Place<'_>| {
        let attributes = place.entries.iter().take(1).flat_map(|entry| entry.attributes.iter());
        format!(
            "{}({})",
            join(place.name.0.last(), ""),
            join(attributes.map(|(key, value)| format!("{key}={value}")), ",")
        )
    };
    match (level, places.iter().chain(offered).find_map(|place| place.node.as_ref().err())) {
        (_, Some(why)) if there.is_empty() || offered.iter().any(|it| it.node.is_err()) => why.clone(),
        _ if !offered.is_empty() => {
            format!("{stem} has no `{level}`: there is {}", join(offered.iter().map(described), ", "))
        }
        (Level::One(Some(name), _), _) if !there.is_empty() => {
            format!("{stem} has no `{name}`: {}", hint(name.as_str(), there))
        }
        _ => format!("{stem} has nothing beneath it, so no `{level}`"),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn tree(aliases: &[(&str, &str)]) -> Tree {
        let mut tree = Tree::default();
        for (host, role) in [("a", "db"), ("b", "db"), ("c", "web")] {
            let attributes = Arc::new([("role".parse().unwrap(), role.into())].into());
            let entry = Entry { kind: Sort::Host, host: host.parse().ok(), attributes, ..Entry::default() };
            tree.add(
                &format!("/hosts/{host}/streams/health").parse().unwrap(),
                Entry { kind: Sort::Stream, ..entry.clone() },
            );
            tree.add(&format!("/hosts/{host}").parse().unwrap(), entry);
        }
        aliases.iter().for_each(|(name, to)| tree.bind(&name.parse().unwrap(), vec![to.parse().unwrap()]));
        tree
    }

    fn hosts(tree: &Tree, query: &str) -> String {
        tree.hosts(&query.parse().unwrap()).map_or_else(|why| why, |hosts| join(hosts, " "))
    }

    #[test]
    fn levels_depths_attributes_and_aliases_find_their_hosts() {
        let tree = tree(&[("/db/primary", "/hosts/b"), ("/db/all", "/hosts/*(role=db)"), ("/main", "/db/primary")]);
        for (query, found) in [
            ("/hosts/*(role!=db)", "c"),
            ("/.../health", "a b c"),
            ("/db/all", "a b"),
            ("/db/...", "a b"),
            ("/main(role=db)/streams/health", "b"),
        ] {
            assert_eq!(hosts(&tree, query), found, "{query}");
        }
        let found = tree.find(&"/main/streams/*".parse().unwrap()).unwrap();
        assert_eq!(
            [&found[0].name, found[0].own_name()].map(Path::to_string),
            ["/main/streams/health", "/hosts/b/streams/health"]
        );
    }

    #[test]
    fn a_name_that_finds_nothing_says_which_part_failed_and_what_is_there() {
        let tree = tree(&[("/x", "/y"), ("/y", "/x/z"), ("/old", "/hosts/gone"), ("/all", "/...")]);
        for (query, why) in [
            ("/hosts/a/streams/helth", "/hosts/a/streams has no `helth`: did you mean `health`?"),
            ("/hosts/*(role=lb)", "there is a(role=db), b(role=db), c(role=web)"),
            ("/old/streams", "/old leads to /hosts/gone, but /hosts has no `gone`"),
            ("/x", "loop: /x → /y → /x"),
            ("/hosts", "is a directory"),
        ] {
            assert!(hosts(&tree, query).contains(why), "{query}: {}", hosts(&tree, query));
        }
        assert_eq!(hosts(&tree, "/all"), "a b c");
    }
}
