//! The rules of polkit and sudo that a pack needs on a host. They follow from what it allows there, so they allow no more.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

/// A pack's `host.toml`, filled in.
pub struct Allowance(pub Value);

fn texts(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

/// The user that a command is run as and the rest of it, if it goes through sudo.
fn through_sudo<'a>(argv: &'a [&'a str]) -> Result<Option<(&'a str, &'a [&'a str])>> {
    let (user, command) = match argv {
        ["sudo", "-n", "-u", user, command @ ..] => (*user, command),
        ["sudo", "-n", command @ ..] => ("root", command),
        ["sudo", ..] => bail!("a command that goes through sudo starts with `sudo -n` or `sudo -n -u USER`"),
        _ => return Ok(None),
    };
    ensure!(
        command.first().is_some_and(|it| it.starts_with('/')),
        "a program that sudo runs is given by its whole path"
    );
    Ok(Some((user, command)))
}

/// A word as sudoers must have it for it to match itself and nothing else.
fn literal(word: &str) -> Result<String> {
    let is_unfit = word.is_empty() || word.contains(|c: char| c.is_control() || matches!(c, '\\' | '"'));
    ensure!(!is_unfit, "sudo cannot be given the argument {word:?} exactly");
    let escape = |c: char| "*?[]!^:,=# ".contains(c).then_some('\\').into_iter().chain([c]);
    Ok(word.chars().flat_map(escape).collect())
}

impl Allowance {
    fn table(&self, adapter: &str, key: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.0["adapters"][adapter][key].as_object().into_iter().flatten()
    }

    pub fn units(&self) -> impl Iterator<Item = &str> {
        self.table("service", "units").filter_map(|(_, unit)| unit.as_str())
    }

    /// The programs and the folders that must be there.
    pub fn paths(&self) -> Result<Vec<String>> {
        let mut paths = Vec::from_iter(self.table("files", "roots").filter_map(|(_, it)| it.as_str().map(Into::into)));
        for (_, command) in self.table("exec", "commands") {
            let argv = texts(&command["argv"]);
            let program = through_sudo(&argv)?.map_or(&argv[..], |(_, command)| command).first();
            paths.extend(program.filter(|it| it.starts_with('/')).map(|it| it.to_string()));
        }
        Ok(paths)
    }

    /// A rule that lets `user` make the jobs of systemd which are granted, if there are any.
    pub fn polkit_rule(&self, user: &str) -> Option<String> {
        let grants = self.0["grant"].as_array().into_iter().flatten().flat_map(|grant| texts(&grant["allow"]));
        let mut verbs = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (verb, name) in grants.filter_map(|grant| grant.strip_prefix("service.")?.split_once(':')) {
            let needed: &[&str] = match verb {
                "start" | "restart" => &[verb, "reset-failed"],
                "stop" | "reload" => &[verb],
                _ => continue,
            };
            if let Some(unit) = self.0["adapters"]["service"]["units"][name].as_str() {
                verbs.entry(unit).or_default().extend(needed);
            }
        }
        (!verbs.is_empty()).then(|| {
            format!(
                r#"polkit.addRule(function (action, subject) {{
    var verbs = {}[action.lookup("unit")];
    if (subject.user == {} && action.id == "org.freedesktop.systemd1.manage-units" &&
        Array.isArray(verbs) && verbs.indexOf(action.lookup("verb")) >= 0) {{
        return polkit.Result.YES;
    }}
}});
"#,
                json!(verbs),
                json!(user)
            )
        })
    }

    /// The lines that let `user` run exactly the commands which go through sudo, if there are any.
    pub fn sudoers(&self, user: &str) -> Result<Option<String>> {
        let mut lines = String::new();
        for (name, command) in self.table("exec", "commands") {
            let argv = texts(&command["argv"]);
            let Some((run_as, words)) = through_sudo(&argv)? else { continue };
            ensure!(command.get("args").is_none(), "the command {name} goes through sudo, so it can take no `args`");
            let escaped = words.iter().map(|word| literal(word)).collect::<Result<Vec<_>>>()?;
            // A program that stands alone in sudoers may be given any arguments.
            let none = if words.len() == 1 { " \"\"" } else { "" };
            lines += &format!("{} ALL=({}) NOPASSWD: {}{none}\n", literal(user)?, literal(run_as)?, escaped.join(" "));
        }
        Ok(Some(lines).filter(|lines| !lines.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sudoers(command: Value) -> Result<Option<String>> {
        Allowance(json!({"adapters": {"exec": {"commands": {"x": command}}}})).sudoers("wvm")
    }

    #[test]
    fn sudo_is_told_to_allow_one_command_and_no_other() {
        let line = |argv: Value| sudoers(json!({"argv": argv})).unwrap();
        assert_eq!(line(json!(["/bin/true"])), None);
        assert_eq!(line(json!(["sudo", "-n", "/bin/true"])).unwrap(), "wvm ALL=(root) NOPASSWD: /bin/true \"\"\n");
        assert_eq!(
            line(json!(["sudo", "-n", "-u", "db", "/bin/x", "*.[0-9]", "a=b, ALL"])).unwrap(),
            "wvm ALL=(db) NOPASSWD: /bin/x \\*.\\[0-9\\] a\\=b\\,\\ ALL\n"
        );
        for argv in [json!(["sudo", "-n", "ALL"]), json!(["sudo", "/bin/x"]), json!(["sudo", "-n", "/bin/x", "a\nb"])] {
            assert!(sudoers(json!({"argv": argv})).is_err());
        }
        assert!(sudoers(json!({"argv": ["sudo", "-n", "/bin/x"], "args": [".*"]})).is_err());
    }
}
