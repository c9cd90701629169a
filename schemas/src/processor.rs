//! What a bundle does to a part that is valid.

use std::collections::BTreeMap;

use serde_json::Value;
use wvm_jacket::{Expression, Scope, Template, Vocabulary};
use wvm_types::{Digest, Event, Name, Object, Problems, limits, text::hint};

use crate::{
    Bundle, BundleSpec, Files, Host, Understood,
    shape::{self, Done},
    xslt::Stylesheet,
};

const RESERVED: [&str; 8] = ["specversion", "id", "source", "time", "host", "data", "dataschema", "datacontenttype"];

/// A junction to run. It is to have nothing but its arguments and its state.
pub struct Call {
    pub bundle: Name,
    pub module: Digest,
    pub junction: String,
    pub args: Value,
    pub state: Value,
}

enum Change {
    None,
    Stylesheet(Stylesheet),
    Junction(String),
    Mapping { data: Option<Template>, set: Vec<(String, Template)>, remove: Vec<String> },
}

pub(crate) struct Processor {
    package: Option<String>,
    with: Object,
    table: Object,
    remember: Vec<(String, Template)>,
    drop: Option<Expression>,
    change: Change,
    promote: Vec<(String, Template)>,
    reads_event: bool,
}

impl Processor {
    pub fn compile(spec: &BundleSpec, files: &dyn Files, problems: &mut Problems) -> Self {
        let known = Vocabulary::default().with(&["data", "event", "now", "table", "previous"]);
        let mut templates = |key: &str, table: &Object| -> Vec<(String, Template)> {
            let field = |(name, value): (&String, &Value)| {
                Some((name.clone(), problems.take(format!("{key}/{name}"), Template::parse(value, &known))?))
            };
            table.iter().filter_map(field).collect()
        };
        let [set, remember, promote] = [("set", &spec.set), ("remember", &spec.remember), ("promote", &spec.promote)]
            .map(|(key, table)| templates(key, table));
        let data = spec.data.as_ref().and_then(|data| problems.take("data", Template::parse(data, &known)));
        let drop = spec.drop.as_ref().and_then(|when| problems.take("drop", Expression::parse(when, &known)));
        let [package, run] = [("package", &spec.package), ("run", &spec.run)].map(|(key, junction)| {
            let name = junction.as_ref()?.strip_prefix('#').map(str::to_owned);
            problems.take(key, name.ok_or("write `#name`, for a junction of this folder's crate"))
        });
        let maps = spec.data.is_some() || !spec.set.is_empty() || !spec.remove.is_empty();
        problems.add_if([
            (
                [maps, spec.xslt.is_some(), spec.run.is_some()].into_iter().filter(|it| *it).count() > 1,
                if spec.run.is_some() { "run" } else { "xslt" },
                "a bundle has one processor: `xslt`, `run`, or a mapping of `data`, `set` and `remove`",
            ),
            (!spec.with.is_empty() && spec.junctions().next().is_none(), "with", "`with` is for `run` and `package`"),
            (
                ["data", "event"].iter().any(|name| spec.with.contains_key(*name)),
                "with",
                "a junction is given `data` and `event` already: choose other names",
            ),
        ]);
        for name in spec.remember.keys().filter(|name| !spec.table.contains_key(*name)) {
            let why = format!("give `{name}` its first value under `table`: {}", hint(name, spec.table.keys()));
            problems.add(format!("remember/{name}"), why);
        }
        spec.promote.keys().for_each(|name| _ = problems.take(format!("promote/{name}"), check_attribute(name)));
        let all = || data.iter().chain([&set, &remember, &promote].into_iter().flatten().map(|(_, it)| it));
        let reads_event = all().any(|it| it.reads("event")) || drop.as_ref().is_some_and(|it| it.reads(&["event"]));
        let stylesheet = spec.xslt.as_ref().and_then(|file| problems.take("xslt", Stylesheet::compile(file, files)));
        let change = match (stylesheet, run) {
            (Some(stylesheet), _) => Change::Stylesheet(stylesheet),
            (_, Some(junction)) => Change::Junction(junction),
            _ if maps => Change::Mapping { data, set, remove: spec.remove.to_vec() },
            _ => Change::None,
        };
        let (with, table) = (spec.with.clone(), spec.table.clone());
        Self { package, with, table, remember, drop, change, promote, reads_event }
    }
}

fn check_attribute(name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit());
    match name {
        _ if RESERVED.contains(&name) || name.starts_with("wvm") => {
            Err(format!("`{name}` is the envelope's own: choose another name, such as `job{name}`"))
        }
        _ if is_plain && (1..=20).contains(&name.len()) => Ok(()),
        _ => Err("the name of a CloudEvents attribute is up to 20 small letters and digits, as in `jobid`".into()),
    }
}

impl Bundle {
    pub(crate) fn packs(&self) -> bool {
        self.processor.package.is_some()
    }

    pub(crate) fn has_stylesheet(&self) -> bool {
        matches!(self.processor.change, Change::Stylesheet(_))
    }
}

/// The processing of one event. Tables change only if all of it succeeds.
pub(crate) struct Work {
    /// As it was sent, without its data.
    envelope: Event,
    bundles: BTreeMap<Name, Option<Object>>,
}

impl Work {
    pub fn new(event: &Event) -> Self {
        Self { envelope: event.envelope(), bundles: BTreeMap::new() }
    }

    pub fn finish(self, event: Option<Event>) -> Understood {
        Understood { event, bundles: self.bundles }
    }

    fn table(&mut self, bundle: &Bundle, host: &impl Host) -> Value {
        let mut table = bundle.processor.table.clone();
        let kept = self.bundles.entry(bundle.key.clone()).or_default();
        let has_one = !table.is_empty() || bundle.listing.module.is_some();
        table.extend(kept.clone().or_else(|| has_one.then(|| host.table(&bundle.key))?).unwrap_or_default());
        table.into()
    }

    fn keep(&mut self, bundle: &Bundle, table: &Value) -> Result<(), String> {
        limits::check_json("the table", table, limits::TABLE_BYTES)?;
        let table = table.as_object().ok_or("the table is to be a JSON object")?;
        self.bundles.insert(bundle.key.clone(), Some(table.clone()));
        Ok(())
    }

    /// Runs one of the bundle's own junctions, whose state is the table.
    async fn call(
        &mut self,
        (bundle, junction): (&Bundle, &str),
        data: Value,
        table: &mut Value,
        host: &mut impl Host,
    ) -> Result<Value, String> {
        let mut args = Value::from(bundle.processor.with.clone());
        (args["data"], args["event"]) = (data, self.envelope.to_value());
        let module = bundle.listing.module.ok_or("the bundle lacks its module")?;
        let call =
            Call { bundle: bundle.listing.name.clone(), module, junction: junction.into(), args, state: table.clone() };
        let (output, state) = host.run(call).await?;
        if let Some(state) = state {
            self.keep(bundle, &state)?;
            *table = state;
        }
        Ok(output)
    }

    /// The payload that the bundle's packager makes of what was sent.
    pub async fn package(&mut self, bundle: &Bundle, data: Value, host: &mut impl Host) -> Result<Value, String> {
        let Some(junction) = &bundle.processor.package else { return Ok(data) };
        let mut table = self.table(bundle, host);
        self.call((bundle, junction), data, &mut table, host).await.map_err(|why| format!("{}: {why}", bundle.listing))
    }

    /// Nothing if the part is dropped. `source` is its name and its XML, and is brought up to date.
    pub async fn process(
        &mut self,
        bundle: &Bundle,
        (mut data, mut source): (Value, Option<&mut (&str, String)>),
        event: &mut Event,
        host: &mut impl Host,
    ) -> Result<Option<Done>, String> {
        let (it, mut name) = (&bundle.processor, None);
        let previous = self.table(bundle, host);
        let envelope = if it.reads_event { self.envelope.to_value() } else { Value::Null };
        let (around, mut table) =
            (Scope::at(host.now()).with("event", &envelope).with("previous", &previous), previous.clone());
        for (key, value) in &it.remember {
            table[key] = value.expand(&around.clone().with("data", &data).with("table", &previous))?;
        }
        if table != previous {
            self.keep(bundle, &table)?;
        }
        let scope = || around.clone().with("data", &data).with("table", &table);
        if it.drop.as_ref().map_or(Ok(false), |when| when.holds(&scope()))? {
            return Ok(None);
        }
        match &it.change {
            Change::None => {}
            Change::Mapping { data: whole, set, remove } => data = map(&data, (whole, set, remove), &scope())?,
            Change::Junction(junction) => data = self.call((bundle, junction), data, &mut table, host).await?,
            Change::Stylesheet(stylesheet) => {
                let (_, text) = source.take().ok_or("a stylesheet takes XML, and this is JSON")?;
                let Some((done, xml)) = stylesheet.transform(text, &table)? else { return Ok(None) };
                (name, data, *text) = (done.name, done.data, xml);
            }
        }
        if !matches!(it.change, Change::None) && data.is_null() {
            return Ok(None);
        }
        if let Some((tag, text)) = source.filter(|_| !matches!(it.change, Change::None)) {
            text.clear();
            shape::write(tag, &data, text)?;
        }
        let scope = around.clone().with("data", &data).with("table", &table);
        it.promote.iter().try_for_each(|(attribute, value)| promote(event, attribute, value.expand(&scope)?))?;
        Ok(Some(Done { name, data }))
    }
}

type Mapping<'a> = (&'a Option<Template>, &'a [(String, Template)], &'a [String]);

fn map(data: &Value, (whole, set, remove): Mapping<'_>, scope: &Scope<'_>) -> Result<Value, String> {
    let mut mapped = whole.as_ref().map_or_else(|| Ok(data.clone()), |whole| whole.expand(scope))?;
    for (key, value) in set {
        let fields = mapped.as_object_mut().ok_or("`set` adds to an object, and the data is none")?;
        fields.insert(key.clone(), value.expand(scope)?);
    }
    remove.iter().for_each(|path| remove_at(&mut mapped, path.trim_start_matches('/')));
    Ok(mapped)
}

/// A path goes through every item of a list.
fn remove_at(value: &mut Value, path: &str) {
    match (value, path.split_once('/')) {
        (Value::Array(items), _) => items.iter_mut().for_each(|item| remove_at(item, path)),
        (Value::Object(fields), None) => _ = fields.remove(path),
        (Value::Object(fields), Some((key, rest))) => {
            fields.get_mut(key).into_iter().for_each(|it| remove_at(it, rest))
        }
        _ => {}
    }
}

fn promote(event: &mut Event, attribute: &str, value: Value) -> Result<(), String> {
    match (attribute, value) {
        ("type", Value::String(kind)) => event.kind = kind,
        ("type", _) => return Err("the `type` that it promotes is not a text".into()),
        (_, Value::Null) => _ = event.attributes.remove(attribute),
        (_, Value::Array(_) | Value::Object(_)) => {
            return Err(format!("`{attribute}` is a list or a table, and an attribute is a text, a number or a truth"));
        }
        (_, value) => _ = event.attributes.insert(attribute.into(), value),
    }
    Ok(())
}
