//! What a step, an undo or a probe does: a junction, its arguments and the rights that it asks for.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_adapters::catalogue;
use wvm_jacket::{Scope, Template, Text, Vocabulary};
use wvm_types::{Capability, Digest, Effect, Object, Problems, Time, is_default, limits, text::clip};

/// The junctions that come with wvm.
pub const STD_MODULE: &str = "std";
/// The junctions of the crate beside the manifest.
pub const OWN_MODULE: &str = "own";

/// Whether it names something in an OCI registry, and no file.
pub fn is_reference(text: &str) -> bool {
    text.starts_with("oci://") || text.starts_with("oci+http://")
}

/// The digest of each module that a document uses.
pub type Modules = BTreeMap<String, Digest>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `call` or `run`")]
pub struct ActionSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub call: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub run: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub with: Object,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Junction {
    /// `std`, `own`, or a reference to a registry.
    pub module: String,
    pub name: String,
}

impl Junction {
    fn parse(text: &str) -> Result<Self, String> {
        let module = match text.split_once('#') {
            Some(("", name)) if !name.is_empty() => Some((OWN_MODULE, name)),
            Some((STD_MODULE, name)) if !name.is_empty() => Some((STD_MODULE, name)),
            Some((reference, name)) if is_reference(reference) && !name.is_empty() => Some((reference, name)),
            _ => None,
        };
        module.map(|(module, name)| Self { module: module.into(), name: name.to_owned() }).ok_or_else(|| {
            format!(
                "{:?} is not a junction: write `#name` for one in this folder's crate, `std#name`, or `oci://REGISTRY/NAME:TAG#name`",
                clip(text, 80)
            )
        })
    }
}

impl fmt::Display for Junction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", if self.module == OWN_MODULE { "" } else { &self.module }, self.name)
    }
}

#[derive(Clone, Debug)]
pub struct Action {
    /// Where it stands in its file.
    pub path: String,
    pub junction: Junction,
    /// Whether it was written as `call`, which is then its only need.
    is_call: bool,
    needs: Vec<Text>,
    with: Template,
}

impl ActionSpec {
    /// A `call` is made by the `std` junction `caller`. Rights may name `fixed` alone; arguments, all that is `known`.
    pub fn compile(
        &self,
        caller: &str,
        (fixed, known): (&Vocabulary, &Vocabulary),
        path: &str,
        problems: &mut Problems,
    ) -> Option<Action> {
        let junction = match (&self.call, &self.run) {
            (Some(_), None) if !self.needs.is_empty() => {
                Err(("needs", "a `call` is its own need: remove `needs`".into()))
            }
            (Some(_), None) => Ok(Junction { module: STD_MODULE.into(), name: caller.to_owned() }),
            (None, Some(run)) => Junction::parse(run).map_err(|why| ("run", why)),
            (Some(_), Some(_)) => Err(("run", "give `call` or `run`, not both".into())),
            (None, None) => Err((
                "id",
                "say what to do, with `call` (one adapter call), `run` (a junction) or `worklet` (a child)".into(),
            )),
        };
        let junction = junction.map_err(|(key, why)| problems.add(format!("{path}/{key}"), why)).ok();
        let mut needs = Vec::new();
        for (index, need) in self.call.iter().chain(&self.needs).enumerate() {
            needs.extend(problems.take(need_path(path, self.call.is_some(), index), parse_need(need, fixed)));
        }
        let mut with = Vec::new();
        for (key, value) in &self.with {
            let field = problems.take(format!("{path}/with/{key}"), Template::parse(value, known));
            with.extend(field.map(|field| (key.clone(), field)));
        }
        Some(Action {
            path: path.into(),
            junction: junction?,
            is_call: self.call.is_some(),
            needs,
            with: Template::Table(with),
        })
    }
}

fn need_path(path: &str, is_call: bool, index: usize) -> String {
    if is_call { format!("{path}/call") } else { format!("{path}/needs/{index}") }
}

fn parse_need(need: &str, fixed: &Vocabulary) -> Result<Text, String> {
    if need.split(':').next().is_some_and(|action| action.contains("${")) {
        return Err("a parameter can fill the resource of a capability, not its adapter or operation".into());
    }
    let text = Text::parse(need, fixed).map_err(|why| format!("{why} (rights are fixed at launch)"))?;
    text.outline("x").parse::<Capability>()?;
    Ok(text)
}

impl Action {
    /// The capabilities that it asks for, with these parameters.
    pub fn needs(&self, params: &Value) -> Result<Vec<Capability>, String> {
        let scope = Scope::at(Time::default()).with("params", params);
        let segment = |value: String| match value.as_str() {
            _ if value.is_empty() || value.contains('/') => Err(format!(
                "{:?} cannot fill a capability: a parameter is one whole segment, without `/`",
                clip(&value, 80)
            )),
            _ => Ok(value),
        };
        self.needs.iter().map(|need| need.expand_with(&scope, segment)?.parse()).collect()
    }

    /// Each need with a stand-in for its parameters, and where it stands in its file.
    pub fn outlines(&self) -> impl Iterator<Item = (String, Capability)> {
        let outline = |(index, need): (usize, &Text)| {
            Some((need_path(&self.path, self.is_call, index), need.outline("x").parse().ok()?))
        };
        self.needs.iter().enumerate().filter_map(outline)
    }

    /// Whether it has a right that may be a change on some host or other.
    pub fn may_change(&self) -> bool {
        self.outlines().any(|(_, need)| catalogue::effect(&need) != Some(Effect::Read))
    }

    /// Whether it was written as `call`, and not as `run`.
    pub fn is_call(&self) -> bool {
        self.is_call
    }

    /// The names of the arguments, if they go straight to an adapter.
    pub fn call_arguments(&self) -> impl Iterator<Item = &str> {
        let fields = if let (Template::Table(fields), true) = (&self.with, self.is_call) { &fields[..] } else { &[] };
        fields.iter().map(|(name, _)| name.as_str())
    }

    pub fn arguments(&self, scope: &Scope<'_>, needs: &[Capability]) -> Result<Value, String> {
        let with = self.with.expand(scope)?;
        limits::check_json("`with`", &with, limits::CALL_BYTES)?;
        Ok(if self.is_call { json!({"capability": needs.first(), "args": with}) } else { with })
    }

    /// The same junction and rights, with arguments that are data and no template.
    pub(crate) fn with_arguments(&self, arguments: Value) -> Self {
        Self { with: Template::Constant(arguments), ..self.clone() }
    }

    /// Whether its arguments read this variable.
    pub fn reads(&self, variable: &str) -> bool {
        self.with.reads(variable)
    }

    /// Whether this parameter decides one of its rights.
    pub fn rights_depend_on(&self, param: &str) -> bool {
        self.needs.iter().any(|need| need.reads(&["params", param]))
    }
}
