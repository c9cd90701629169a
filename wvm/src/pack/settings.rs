//! The settings of a pack: what it declares, and the file that has their values.

use std::{fmt::Write as _, path::Path};

use anyhow::Result;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};
use wvm_author::files;
use wvm_types::{Object, Problems, Rate, Source, Span, text::hint};
use wvm_worklet::{Param, Params};

/// It is declared as a worklet's parameter is, and has three more types.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Object")]
pub struct Setting {
    declared: Object,
    param: Param,
}

impl TryFrom<Object> for Setting {
    type Error = serde_json::Error;

    fn try_from(declared: Object) -> Result<Self, Self::Error> {
        let mut as_param = Value::from(declared.clone());
        if matches!(as_param["type"].as_str(), Some("duration" | "rate" | "secret")) {
            as_param["type"] = "string".into();
        }
        Ok(Self { declared, param: serde_json::from_value(as_param)? })
    }
}

impl Serialize for Setting {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.declared.serialize(serializer)
    }
}

impl Setting {
    pub fn description(&self) -> &str {
        self.param.description.as_deref().unwrap_or_default()
    }

    pub fn default(&self) -> Option<&Value> {
        self.param.default.as_ref()
    }

    /// A host keeps such a value in a file of its own, and the pack is given that file's path.
    pub fn is_secret(&self) -> bool {
        self.declared["type"] == "secret"
    }

    /// The value in this setting's type. It is to be written into TOML and into expressions, so it must be plain text.
    pub fn accept(&self, name: &str, given: &Value) -> Result<Value, String> {
        let params = Params::from_iter([(name.to_owned(), self.param.clone())]);
        let bound = params.bind(&Object::from_iter([(name.to_owned(), given.clone())]), &[]);
        let value = bound.map_err(|why| why.replacen("parameter", "setting", 1))?.remove(name).unwrap_or_default();
        let Some(text) = value.as_str() else { return Ok(value) };
        let checked = match self.declared["type"].as_str() {
            Some("duration") => text.parse::<Span>().map(drop),
            Some("rate") => text.parse::<Rate>().map(drop),
            Some("secret") => Ok(()),
            _ if text.contains(|c: char| c.is_control() || "\"'\\{}".contains(c)) => {
                Err("it can have no quote, backslash, brace or line break".into())
            }
            _ => Ok(()),
        };
        checked.map(|()| value).map_err(|why| format!("setting `{name}`: {why}"))
    }
}

/// In the order in which they are declared.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Settings(IndexMap<String, Setting>);

fn declare<const N: usize>(settings: [(&str, Value); N]) -> Settings {
    let declare = |(name, keys): (&str, Value)| (name.to_owned(), serde_json::from_value(keys).expect("it is valid"));
    Settings(settings.into_iter().map(declare).collect())
}

impl Settings {
    pub(super) fn of_every_fleet() -> Self {
        declare([
            ("on", json!({"type": "selector", "default": "*", "description": "The hosts that it is for"})),
            ("shadow", json!({"type": "bool", "default": false, "description": "Only record what it would do"})),
        ])
    }

    pub(super) fn of_every_host() -> Self {
        let description = "Who may use it, which must be whoever applies it";
        let to = json!({"type": "string", "default": "role:admin", "pattern": "(role|operator):.+", "description": description});
        declare([("to", to)])
    }

    pub(super) fn and(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Setting)> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.0.get(name)
    }

    pub(super) fn only(&self, keep: impl Fn(&str, &Setting) -> bool) -> Self {
        Self(self.0.clone().into_iter().filter(|(name, setting)| keep(name, setting)).collect())
    }

    /// The value of every setting, from a file or else by default.
    pub(super) fn read(&self, source: &Source) -> Result<Object> {
        Ok(source.load(|given: Object| {
            let mut problems = Problems::default();
            for unknown in given.keys().filter(|name| self.get(name).is_none()) {
                problems.add(unknown, format!("there is no setting `{unknown}`: {}", hint(unknown, self.0.keys())));
            }
            let mut values = Object::new();
            for (name, setting) in self.iter() {
                let lacking = || format!("`{name}` needs a value, as with -s {name}=VALUE: {}", setting.description());
                let value = given.get(name).or(setting.default()).ok_or_else(lacking);
                let value = problems.take(name, value.and_then(|value| setting.accept(name, value)));
                values.extend(value.map(|value| (name.clone(), value)));
            }
            problems.finish(values)
        })?)
    }

    /// The file at `path` with these values in it. Its other lines are kept, and a setting that it lacks is added as a
    /// comment. Nothing is written.
    pub(super) fn edit(&self, path: &Path, changes: &Object) -> Result<Source> {
        let text = if path.exists() { files::source(path)?.text } else { String::new() };
        let mut lines = Vec::from_iter(text.lines().map(str::to_owned));
        let mut added = String::new();
        for (name, setting) in self.iter() {
            let sets = |line: &str| line.split_once('=').is_some_and(|(key, _)| key.trim() == name);
            let place = lines.iter().position(|line| sets(line));
            let place = place.or_else(|| lines.iter().position(|line| sets(line.trim_start_matches('#'))));
            // A value that is wrong is written as it is, so that it is refused with its line.
            let typed = changes.get(name).map(|given| setting.accept(name, given).unwrap_or_else(|_| given.clone()));
            match (typed.map(|value| format!("{name} = {value}")), place) {
                (Some(line), Some(place)) => lines[place] = line,
                (None, Some(_)) => {}
                (line, None) => {
                    let unset = || format!("# {name} = {}", setting.default().unwrap_or(&json!("")));
                    writeln!(added, "\n# {}\n{}", setting.description(), line.unwrap_or_else(unset))?;
                }
            }
        }
        let text = lines.into_iter().map(|line| line + "\n").collect::<String>() + &added;
        Ok(Source { name: path.display().to_string(), text: text.trim_start_matches('\n').into() })
    }
}
