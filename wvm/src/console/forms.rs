//! The fields of a form for a worklet's parameters or an approval's input.

use serde::Serialize;
use serde_json::Value;
use wvm_protocol::Host;
use wvm_types::{Object, text::join};
use wvm_worklet::{Param, ParamType, Params};

/// Every value is text, as on a command line, since JavaScript would round a large number.
#[derive(Serialize)]
pub struct Field {
    name: String,
    /// What is used unless the person changes it.
    value: Option<String>,
    choices: Option<Vec<String>>,
    hint: String,
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn choices(param: &Param, hosts: &[Host]) -> Option<Vec<String>> {
    let is_within = |host: &&Host| param.within.as_ref().is_none_or(|within| within.fits(&host.name, &host.labels));
    match (&param.one_of, param.kind) {
        (Some(values), _) => Some(values.iter().map(as_text).collect()),
        (None, ParamType::Bool) => Some(vec!["false".into(), "true".into()]),
        (None, ParamType::Host) => Some(hosts.iter().filter(is_within).map(|host| host.name.to_string()).collect()),
        (None, ParamType::String | ParamType::Int | ParamType::Float | ParamType::Selector) => None,
    }
}

/// `usual` has the values of the operator's profile.
pub fn fields(params: &Params, usual: &Object, hosts: &[Host]) -> Vec<Field> {
    let field = |(name, param): (&String, &Param)| {
        let hints = [
            param.description.clone(),
            (param.kind == ParamType::Int).then(|| "a whole number".into()),
            (param.kind == ParamType::Float).then(|| "a number".into()),
            param
                .within
                .as_ref()
                .filter(|_| param.kind == ParamType::Selector)
                .map(|it| format!("labels or a host, within `{it}`")),
            param.min.map(|min| format!("at least {min}")),
            param.max.map(|max| format!("at most {max}")),
            param.pattern.as_ref().map(|pattern| format!("matches `{pattern}`")),
            usual.contains_key(name).then(|| "from your profile".into()),
        ];
        Field {
            name: name.clone(),
            value: usual.get(name).or(param.default.as_ref()).map(as_text),
            choices: choices(param, hosts),
            hint: join(hints.into_iter().flatten(), " · "),
        }
    };
    params.iter().map(field).collect()
}
