//! A host's `[policy]` table, and the check that a policy stays within it.
//!
//! The check reads the policy's own JSON and names every key that a policy may have. So a key that an adapter gains later
//! is refused until it has been given a bound here.

use std::{
    num::NonZeroUsize,
    path::{Component, Path, PathBuf},
};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use wvm_adapters::{Grantee, Secrets, catalogue};
use wvm_types::{CapabilityPattern, Identity, Name, Pattern, Problems, Several, text::join};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Delegation {
    signers: Several<Grantee>,
    /// How many of them must sign the same policy.
    quorum: Option<NonZeroUsize>,
    /// The most that a policy may grant.
    allow: Vec<CapabilityPattern>,
    /// The programs that its commands may run, and folders of such programs.
    #[serde(default)]
    programs: Vec<PathBuf>,
    /// The variables that it may set for them.
    #[serde(default)]
    env: Vec<String>,
    /// The folders within which it may have file roots and run commands.
    #[serde(default)]
    roots: Vec<PathBuf>,
    /// The systemd units that it may name.
    #[serde(default)]
    units: Vec<Pattern>,
    /// The URLs, addresses and sockets that it may name.
    #[serde(default)]
    endpoints: Vec<Pattern>,
    /// Those of this host's secrets that it may use.
    #[serde(default)]
    secrets: Vec<Name>,
}

/// One thing that a policy asks of a host.
pub(super) enum Demand {
    Grant(CapabilityPattern),
    Program(PathBuf),
    Variable(String),
    Folder(PathBuf),
    Unit(String),
    Endpoint(String),
    Secret(String),
}

type Demands = Vec<(String, Result<Demand, String>)>;

fn entries(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table.as_object().into_iter().flatten()
}

fn grants(policy: &Value) -> impl Iterator<Item = &Value> {
    policy["grant"].as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn absolute(value: &Value) -> Result<PathBuf, String> {
    let path = PathBuf::from(text(value));
    match path.is_absolute() && path.components().all(|part| part != Component::ParentDir) {
        true => Ok(path),
        false => Err(format!("in a policy, write {value} as a whole path from `/`, with no `..`")),
    }
}

/// What one key of a definition demands. `key` is empty for a definition that is only a text.
fn demands_of_key(table: &str, key: &str, value: &Value) -> Vec<Result<Demand, String>> {
    vec![match (table, key) {
        ("exec.commands", "argv") | ("service.units", "status" | "start" | "stop" | "restart" | "reload") => {
            absolute(&value[0]).map(Demand::Program)
        }
        ("exec.commands" | "service.units", "env") => {
            return entries(value).map(|(name, _)| Ok(Demand::Variable(name.clone()))).collect();
        }
        ("files.roots", "") | ("exec.commands" | "service.units", "cwd") | ("process.matchers", "pidfile") => {
            absolute(value).map(Demand::Folder)
        }
        ("service.units", "" | "unit") => Ok(Demand::Unit(text(value))),
        ("http.endpoints", "" | "url" | "socket") | ("tcp.endpoints", "" | "address") => {
            Ok(Demand::Endpoint(text(value)))
        }
        ("exec.commands", "args" | "effect" | "timeout" | "ok_codes")
        | ("service.units", "timeout")
        | ("process.matchers", "" | "name" | "cmdline" | "uid")
        | ("http.endpoints", "timeout" | "headers" | "fields" | "server_name")
        | ("tcp.endpoints", "send" | "until") => return Vec::new(),
        _ => Err(format!("only a host's own file can set `{}`", [table, key].join(".").trim_end_matches('.'))),
    }]
}

/// All that a policy demands, each with its path in the file. What no policy may have is a mistake.
pub(super) fn demands(policy: &Value) -> Demands {
    // Serde would also read a table that is written as a list of its values, in which nothing would be found here.
    let adapters = [&policy["adapters"]].into_iter().chain(entries(&policy["adapters"]).map(|(_, tables)| tables));
    let tables = adapters.map(|it| ("adapters", it)).chain(grants(policy).map(|it| ("grant", it)));
    let lists = tables.filter(|(_, table)| !table.is_object() && !table.is_null());
    let mut demands = Demands::from_iter(lists.map(|(path, _)| (path.into(), Err("write a table here".into()))));
    for (adapter, tables) in entries(&policy["adapters"]) {
        for (table, definitions) in entries(tables) {
            let (table, path) = (format!("{adapter}.{table}"), format!("adapters/{adapter}/{table}"));
            if !definitions.is_object() || ["store", "app"].contains(&adapter.as_str()) {
                demands.push((path, Err(format!("only a host's own file can set `{table}`"))));
                continue;
            }
            for (name, definition) in entries(definitions) {
                let short =
                    (!definition.is_object()).then_some((if definition.is_string() { "" } else { "[]" }, definition));
                for (key, value) in entries(definition).map(|(key, value)| (key.as_str(), value)).chain(short) {
                    let secrets =
                        Secrets::named_in(&value.to_string()).into_iter().map(|name| Ok(Demand::Secret(name)));
                    let all = demands_of_key(&table, key, value).into_iter().chain(secrets);
                    demands.extend(all.map(|demand| (format!("{path}/{name}/{key}"), demand)));
                }
            }
        }
    }
    for (index, grant) in grants(policy).enumerate() {
        let patterns = grant["allow"].as_array().into_iter().flatten();
        demands
            .extend(patterns.map(|pattern| (format!("grant/{index}/allow"), text(pattern).parse().map(Demand::Grant))));
    }
    demands
}

/// A path with its links followed, as far as it exists.
fn resolve(path: &Path) -> PathBuf {
    let real = |part: &Path| Some(part.canonicalize().ok()?.join(path.strip_prefix(part).ok()?));
    path.ancestors().find_map(real).unwrap_or_else(|| path.to_owned())
}

impl Delegation {
    /// Notes each mistake, and makes paths relative to `base`.
    pub fn check<'a>(&mut self, base: &Path, secrets: impl Iterator<Item = &'a Name>, problems: &mut Problems) {
        let secrets = Vec::from_iter(secrets);
        if self.signers.is_empty() {
            problems.add("policy/signers", "say who may sign, as in \"role:platform\"");
        }
        for (index, pattern) in self.allow.iter().enumerate() {
            problems.take(format!("policy/allow/{index}"), catalogue::check(pattern));
        }
        for name in self.secrets.iter().filter(|name| !secrets.contains(name)) {
            problems.add("policy/secrets", format!("[secrets] has no `{name}`"));
        }
        for path in self.programs.iter_mut().chain(&mut self.roots) {
            *path = base.join(&*path);
        }
    }

    pub(super) fn quorum(&self) -> usize {
        self.quorum.map_or(1, NonZeroUsize::get)
    }

    pub(super) fn admits(&self, signer: &Identity) -> bool {
        self.signers.iter().any(|signers| signers.includes(signer))
    }

    pub(super) fn describe_signers(&self) -> String {
        join(self.signers.iter(), ", ")
    }

    /// Refuses a policy that goes past these bounds, or that has a folder in common with any of the `private` paths.
    pub(super) fn check_policy(&self, policy: &Value, private: &[PathBuf]) -> Result<(), String> {
        demands(policy).into_iter().try_for_each(|(_, demand)| self.meet(demand?, private))
    }

    fn meet(&self, demand: Demand, private: &[PathBuf]) -> Result<(), String> {
        let fits = |patterns: &[Pattern], text: &str| patterns.iter().any(|pattern| pattern.matches(text));
        let (is_met, what, key) = match demand {
            Demand::Grant(pattern) => {
                let call = pattern.to_string().parse().ok();
                let allows = |most: &CapabilityPattern| {
                    most.includes(&pattern) || call.as_ref().is_some_and(|call| catalogue::allows(most, call))
                };
                (self.allow.iter().any(allows), format!("the grant of `{pattern}`"), "allow")
            }
            Demand::Program(path) => {
                let is_met = self.programs.iter().any(|allowed| path.starts_with(allowed));
                (is_met, format!("the program {}", path.display()), "programs")
            }
            Demand::Folder(path) => {
                self.keep_out_of(&path, private)?;
                let is_met = self.roots.iter().any(|allowed| resolve(&path).starts_with(resolve(allowed)));
                (is_met, format!("the path {}", path.display()), "roots")
            }
            Demand::Variable(name) => (self.env.contains(&name), format!("the variable {name}"), "env"),
            Demand::Unit(name) => (fits(&self.units, &name), format!("the unit {name}"), "units"),
            Demand::Endpoint(place) => (fits(&self.endpoints, &place), format!("the endpoint {place}"), "endpoints"),
            Demand::Secret(name) => {
                (self.secrets.iter().any(|it| it.as_str() == name), format!("the secret `{name}`"), "secrets")
            }
        };
        if is_met { Ok(()) } else { Err(format!("{what} is not within `{key}` of this host's [policy]")) }
    }

    /// Whoever could write among the programs could run anything, and /proc leads to every file and to the daemon's memory.
    fn keep_out_of(&self, path: &Path, private: &[PathBuf]) -> Result<(), String> {
        let real = resolve(path);
        let all = private.iter().chain(&self.programs).map(|path| resolve(path)).chain([PathBuf::from("/proc")]);
        let mut shared = all.filter(|other| real.starts_with(other) || other.starts_with(&real));
        shared.next().map_or(Ok(()), |other| {
            Err(format!("the path {} would reach {}, which no policy may", path.display(), other.display()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_is_refused_for_each_bound_that_it_goes_past() {
        let dir = tempfile::tempdir().unwrap();
        let home = dir.path().canonicalize().unwrap();
        std::fs::create_dir_all(home.join("srv/state")).unwrap();
        std::os::unix::fs::symlink("/etc", home.join("srv/out")).unwrap();
        let bounds = r#"
            signers = "role:platform"
            allow = ["exec.run:*", "files.read:*", "service.restart:web"]
            programs = ["srv/bin"]
            roots = ["srv"]
            env = ["MODE"]
            units = ['web.*\.service']
            endpoints = ['http://127\.0\.0\.1:[0-9]+']
            secrets = ["shared"]
        "#;
        let mut delegation: Delegation = toml::from_str(bounds).unwrap();
        delegation.check(&home, [].iter(), &mut Problems::default());
        let check = |policy: &str| {
            let policy = toml::from_str(&policy.replace("HOME", home.to_str().unwrap())).unwrap();
            delegation.check_policy(&policy, &[home.join("srv/state")])
        };
        let within = r#"
            adapters.exec.commands.a = { argv = ["HOME/srv/bin/fix"], env.MODE = "${secret.shared}", cwd = "HOME/srv/www" }
            adapters.files.roots.www = "HOME/srv/www"
            adapters.service.units.web = "web-1.service"
            adapters.http.endpoints.local = "http://127.0.0.1:80"
            grant = [{ to = "role:a", allow = ["exec.run:*", "files.tail:www/log", "service.restart:web"] }]
        "#;
        assert_eq!(check(within), Ok(()));
        for (policy, why) in [
            ("grant = [{ allow = ['*'] }]", "`allow`"),
            ("grant = [['role:a', ['*']]]", "a table"),
            ("adapters = [{ commands.a.argv = ['/bin/sh'] }]", "a table"),
            ("adapters.exec = [{ a.argv = ['/bin/sh'] }]", "a table"),
            ("adapters.exec.commands = [{ argv = ['/bin/sh'] }]", "only a host's own file"),
            ("adapters.exec.commands.a = [['/bin/sh']]", "only a host's own file"),
            ("adapters.process.matchers.a = ['x', 'y', '/etc/shadow']", "only a host's own file"),
            ("grant = [{ allow = ['service.restart:*'] }]", "`allow`"),
            ("grant = [{ allow = ['files.*:www'] }]", "`allow`"),
            ("adapters.exec.commands.a.argv = ['/bin/sh']", "`programs`"),
            ("adapters.exec.commands.a.argv = ['HOME/srv/bin/../../sh']", "no `..`"),
            ("adapters.exec.commands.a.argv = ['sh']", "a whole path"),
            ("adapters.service.units.a.restart = ['HOME/srv/bin-other/x']", "`programs`"),
            ("adapters.exec.commands.a.env.LD_PRELOAD = 'x'", "`env`"),
            ("adapters.exec.commands.a.env.MODE = '${ secret.own }'", "`secrets`"),
            ("adapters.http.endpoints.a.headers.x = '${secret.own}'", "`secrets`"),
            ("adapters.http.endpoints.a = 'http://127.0.0.1:1@elsewhere'", "`endpoints`"),
            ("adapters.http.endpoints.a.ca = '/etc/ca.pem'", "only a host's own file"),
            ("adapters.service.units.a = 'wvm.service'", "`units`"),
            ("adapters.service.systemctl = ['/bin/sh']", "only a host's own file"),
            ("adapters.events.topics.a = '.*'", "only a host's own file"),
            ("adapters.store.a = {}", "only a host's own file"),
            ("adapters.files.roots.a = '/var'", "`roots`"),
            ("adapters.files.roots.a = 'HOME/srv/out/ssh'", "`roots`"),
            ("adapters.files.roots.a = 'HOME/srv'", "no policy may"),
            ("adapters.files.roots.a = 'HOME/srv/state/identity'", "no policy may"),
            ("adapters.files.roots.a = 'HOME/srv/bin/new'", "no policy may"),
        ] {
            assert!(check(policy).is_err_and(|said| said.contains(why)), "{policy}: {:?}", check(policy));
        }
    }
}
