//! A worklet that is one program: what its module declares, and the manifest that this comes to.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use bytes::Bytes;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use wvm_jacket::JacketSpec;
use wvm_node::{Guests as _, program::Replay};
use wvm_types::{Digest, Object, Problems, limits, text::hint};
use wvm_worklet::{Manifest, Run};

use crate::{
    BUILT_FILE, MANIFEST_FILE, Own, SCRIPT_FILE, Uploads, files,
    junctions::{own_module, with_interpreter},
    local,
};

/// The section of a program's module that has its [`Description`], as one line of JSON.
pub const PROGRAM_SECTION: &str = "wvm-program";
/// The attributes of the Rust SDK leave a line here: `program`, or `junction` for one that has keys.
const DECLARES_SECTION: &str = "wvm-declares";

const WORKLET_KEYS: [&str; 8] =
    ["name", "description", "expires", "undo_grace", "lock", "witnesses", "takeover_after", "children"];
/// Any other key of a junction or a child is for its jacket.
const JUNCTION_KEYS: [&str; 6] = ["within", "needs", "reach", "takeover_after", "reboots", "approval"];
const CHILD_KEYS: [&str; 7] = ["worklet", "with", "permit", "within", "reach", "takeover_after", "approval"];

/// What an SDK says of a program.
#[derive(Deserialize)]
struct Description {
    worklet: Declaration,
    params: Vec<Declaration>,
    junctions: Vec<Declaration>,
}

/// A function or a field, with the keys of its attribute.
#[derive(Clone, Deserialize)]
struct Declaration {
    name: String,
    /// Its file, from the program's folder, and its line.
    place: String,
    keys: Object,
}

pub struct Program {
    pub module: Bytes,
    /// The file that it is made from, which a registry is to have.
    pub file: PathBuf,
    description: Description,
    /// The children of the description, which are steps after its junctions.
    children: Vec<Declaration>,
}

/// The description of a component that has just been built from a crate, if that is a program.
pub fn describe(component: &[u8]) -> Result<Option<String>> {
    let declares = wvm_sandbox::notes(component, DECLARES_SECTION).map_err(anyhow::Error::msg)?;
    match declares.iter().filter(|line| *line == "program").count() {
        0 if declares.is_empty() => return Ok(None),
        0 => bail!(
            "the keys of #[wvm::junction] count only in a program: add a function with #[wvm::worklet], or move them to {MANIFEST_FILE}"
        ),
        count => ensure!(count == 1, "a crate has one function with #[wvm::worklet], and this has {count}"),
    }
    let digest = Digest::of(component);
    let uploads = Uploads::from([(digest, Bytes::copy_from_slice(component))]);
    Ok(Some(local::ask(&uploads, digest, "(describe)", &json!({}))?.to_string()))
}

/// The file of the program that is a folder's worklet, if it seems to have one.
pub fn find_program(dir: &Path) -> Option<PathBuf> {
    any_program(dir).filter(|_| !dir.join(MANIFEST_FILE).exists())
}

/// The same, even if a manifest stands before it. This builds nothing, so it goes by the source's text.
pub fn any_program(dir: &Path) -> Option<PathBuf> {
    let mentions = |path: &Path, marks: [&str; 2]| {
        files::text(path, limits::FILE_BYTES).is_ok_and(|text| marks.iter().any(|mark| text.contains(mark)))
    };
    let mut sources = fs::read_dir(dir.join("src")).into_iter().flatten().flatten();
    let [script, cargo, built] = [SCRIPT_FILE, "Cargo.toml", BUILT_FILE].map(|name| dir.join(name));
    if script.exists() {
        mentions(&script, ["@wvm.worklet", "@worklet"]).then_some(script)
    } else if cargo.exists() {
        sources.any(|source| mentions(&source.path(), ["#[wvm::worklet", "#[worklet"])).then_some(cargo)
    } else {
        files::read(&built, limits::MODULE_BYTES).is_ok_and(|module| is_program(&module)).then_some(built)
    }
}

fn is_program(module: &[u8]) -> bool {
    wvm_sandbox::notes(module, PROGRAM_SECTION).is_ok_and(|lines| !lines.is_empty())
}

/// The module that `path` has or comes to. That is a folder, its script or its Cargo.toml, or else a built module.
fn read_module(path: &Path) -> Result<Vec<u8>> {
    let is_source = path.ends_with(SCRIPT_FILE) || path.ends_with("Cargo.toml");
    if !path.is_dir() && !is_source {
        ensure!(path.extension().is_none_or(|it| it != "py"), "a script must be called {SCRIPT_FILE}: rename it");
        return files::read(path, limits::MODULE_BYTES);
    }
    let dir = if is_source { files::folder_of(path) } else { path };
    own_module(dir, Own::Build)?.context("the module was not built")
}

impl Program {
    /// Whether a worklet at this path is a program, and no manifest.
    pub fn is_at(path: &Path) -> bool {
        let has = |name: &str| path.join(name).exists();
        match path.is_dir() {
            true => !has(MANIFEST_FILE) && [SCRIPT_FILE, "Cargo.toml", BUILT_FILE].into_iter().any(has),
            false => path.ends_with("Cargo.toml") || path.extension().is_some_and(|it| it == "py" || it == "wasm"),
        }
    }

    /// Builds it if need be, since only its module can say what it declares.
    pub fn load(path: &Path) -> Result<Self> {
        let module = Bytes::from(read_module(path)?);
        let dir = if path.is_dir() { path } else { files::folder_of(path) };
        let file = match dir.join(SCRIPT_FILE) {
            _ if path.extension().is_some_and(|it| it == "wasm") && !path.is_dir() => path.to_owned(),
            script if script.exists() => script,
            _ => dir.join(BUILT_FILE),
        };
        let lines = wvm_sandbox::notes(&module, PROGRAM_SECTION).map_err(|why| anyhow!("{}: {why}", file.display()))?;
        let line = lines.first().with_context(|| {
            format!("{} has no {MANIFEST_FILE}, and no function that is marked as a `worklet`", dir.display())
        })?;
        let mut description: Description = serde_json::from_str(line).context("the program may need a newer wvm")?;
        description.junctions.sort_by_key(|junction| {
            junction.place.rsplit_once(':').map(|(file, line)| (file.to_owned(), line.parse::<u32>().ok()))
        });
        let Declaration { place, keys, .. } = &description.worklet;
        let children = keys.get("children").and_then(Value::as_object).into_iter().flatten();
        let declare = |(name, keys): (&String, &Value)| Declaration {
            name: name.clone(),
            place: place.clone(),
            keys: keys.as_object().cloned().unwrap_or_default(),
        };
        let children = children.map(declare).collect();
        Ok(Self { module, file, description, children })
    }

    /// Gives its manifest to `check`, as [`wvm_types::Source::load`] does that of a file.
    pub fn check<U>(&self, check: impl FnOnce(Manifest) -> Result<U, Problems>) -> Result<U> {
        self.manifest().and_then(check).map_err(|problems| anyhow!("{}", self.place(&problems).join("\n")))
    }

    /// Each problem of its manifest as a line that starts with the place of the declaration which it is about.
    pub fn place(&self, problems: &Problems) -> Vec<String> {
        let Description { worklet, params, junctions } = &self.description;
        let place = |(path, message): (&str, &str)| {
            let parts = Vec::from_iter(path.split('/').filter(|part| *part != "jacket"));
            let step = |index: &str| junctions.iter().chain(&self.children).nth(index.parse().ok()?);
            let (declared, keys) = match parts[..] {
                ["step", index, ref keys @ ..] if let Some(step) = step(index) => (step, keys),
                ["params", name, ref keys @ ..] if let Some(it) = params.iter().find(|it| it.name == name) => {
                    (it, keys)
                }
                _ => (worklet, &parts[..]),
            };
            let key = keys.first().filter(|key| !["id", "step"].contains(key));
            let key = key.map(|key| format!(", `{key}`")).unwrap_or_default();
            let file = files::folder_of(&self.file).join(&declared.place);
            format!("{}: in `{}`{key}: {message}", file.display(), declared.name)
        };
        problems.iter().map(place).collect()
    }

    fn manifest(&self) -> Result<Manifest, Problems> {
        let Description { worklet, params, junctions } = &self.description;
        let mut problems = Problems::default();
        let mut top = json!({"name": worklet.name.replace('_', "-"), "program": true});
        for (key, value) in &worklet.keys {
            match key.as_str() {
                "children" if value.is_object() => {}
                "children" => {
                    problems.add(key, "it is a table that has `worklet` and `within` under each child's name")
                }
                _ if WORKLET_KEYS.contains(&key.as_str()) => {
                    let alone = json!({"name": "name", key: value});
                    problems.take(key, read::<Manifest>(&alone));
                    top[key] = value.clone();
                }
                _ => problems.add(key, format!("there is no such key: {}", hint(key, WORKLET_KEYS))),
            }
        }
        let mut steps = Vec::new();
        for junction in junctions {
            let step = json!({"id": junction.name, "run": format!("#{}", junction.name)});
            steps.push(fill_step(step, junction, &JUNCTION_KEYS, steps.len(), &mut problems));
        }
        for child in &self.children {
            if !child.keys.contains_key("worklet") {
                problems.add(format!("step/{}", steps.len()), "give the path of its `worklet`");
            }
            steps.push(fill_step(json!({"id": child.name}), child, &CHILD_KEYS, steps.len(), &mut problems));
        }
        top["step"] = steps.into();
        let param = |it: &Declaration| {
            Some((it.name.clone(), problems.take(format!("params/{}", it.name), read(&it.keys.clone().into()))?))
        };
        let params = params.iter().filter_map(param).collect();
        problems.finish(())?;
        let mut problems = Problems::default();
        match problems.take("name", read(&top)) {
            Some(manifest) => Ok(Manifest { params, ..manifest }),
            None => Err(problems),
        }
    }
}

fn read<T: DeserializeOwned>(value: &Value) -> Result<T, serde_json::Error> {
    T::deserialize(value)
}

/// Adds the keys of a declaration to its step, or to the step's jacket if they are not the step's `own`.
fn fill_step(mut step: Value, declared: &Declaration, own: &[&str], index: usize, problems: &mut Problems) -> Value {
    let schema = schemars::schema_for!(JacketSpec).to_value();
    let of_jackets = schema["properties"].as_object().into_iter().flat_map(|keys| keys.keys().map(String::as_str));
    let known = Vec::from_iter(own.iter().copied().chain(of_jackets));
    for (key, value) in &declared.keys {
        let path = format!("step/{index}/{key}");
        // Each is read alone, since the error would not say which key it is about.
        if own.contains(&key.as_str()) {
            problems.take(path, read::<Manifest>(&json!({"name": "name", "step": [{"id": "id", key: value}]})));
            step[key] = value.clone();
        } else if known.contains(&key.as_str()) {
            problems.take(path, read::<JacketSpec>(&json!({key: value})));
            step["jacket"][key] = value.clone();
        } else {
            problems.add(path, format!("there is no such key: {}", hint(key, &known)));
        }
    }
    step
}

/// Replays the programs that have led to where a run stands, with the modules that these paths have or come to.
///
/// The inner error says why the run is not borne out. The count is of the programs that were replayed.
pub async fn replay_programs(run: &Run, paths: &[PathBuf]) -> Result<Result<usize, String>> {
    let mut uploads = Uploads::new();
    for path in paths {
        uploads.extend(with_interpreter(read_module(path)?.into()).filter_map(|(digest, it)| Some((digest, it?))));
    }
    let programs = Vec::from_iter(run.programs().filter(|program| program.program_turns() > 0));
    for program in &programs {
        let module = program.program_input().map_err(anyhow::Error::msg)?.module;
        if !uploads.contains_key(&module) {
            return Ok(Err(format!(
                "the signatures hold, but {} is a program, whose steps only its module {} can bear out: give that, or the folder as it was at the launch, with --module",
                program.plan.name,
                module.short()
            )));
        }
        let sandbox = local::sandbox()?;
        let mut replay = Replay::start(program, limits::ROUTE_FUEL_TO_CHECK, |it| sandbox.load(it, &uploads)).await?;
        if let Err(why) = replay.follow(program, program.program_turns().checked_sub(1)).await {
            return Ok(Err(why.to_string()));
        }
    }
    Ok(Ok(programs.len()))
}
