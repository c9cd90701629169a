//! A worklet as its author has it: a checked manifest and its modules.

use std::{
    collections::{BTreeSet, btree_map::Entry},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use wvm_fleet::clock;
use wvm_node::builtin::{STD, STD_DIGEST};
use wvm_registry::oci;
use wvm_types::{Name, Object, Problems, RunId, Source, Time, limits};
use wvm_worklet::{Charter, Mandate, Manifest, Modules, OWN_MODULE, Plan, STD_MODULE, Step, Target, is_reference};

use crate::{
    BUILT_FILE, SCRIPT_FILE, artifact,
    junctions::{self, Own},
    lint,
    program::{self, Program},
};
use crate::{Uploads, files};

pub const MANIFEST_FILE: &str = "worklet.toml";

pub struct Worklet {
    /// Those on this machine that it was made from, its manifest first.
    pub files: Vec<PathBuf>,
    pub plan: Plan,
    pub modules: Modules,
    pub uploads: Uploads,
    /// What the descriptors show to be wrong in its file, and in those of its children.
    lints: Vec<String>,
}

/// What a worklet's manifest comes from.
enum Definition {
    Manifest { source: Source, file: PathBuf },
    Program(Box<Program>),
}

impl Definition {
    fn read(path: &Path) -> Result<Self> {
        if Program::is_at(path) {
            return Ok(Self::Program(Program::load(path)?.into()));
        }
        let file = if path.is_dir() { path.join(MANIFEST_FILE) } else { path.to_owned() };
        let source = files::source(&file)?;
        let table = source.load(Ok::<toml::Table, _>)?;
        let is_gauge = ["rule", "probe", "stream"].iter().any(|key| table.contains_key(*key));
        ensure!(!is_gauge, "{} is a gauge and not a worklet: `wvm apply` takes it", file.display());
        let why = "a program has no such file: `wvm new NAME --program` makes one";
        ensure!(!table.contains_key("program"), "{} has the key `program`, and {why}", file.display());
        Ok(Self::Manifest { source, file })
    }

    fn file(&self) -> &Path {
        match self {
            Self::Manifest { file, .. } => file,
            Self::Program(program) => &program.file,
        }
    }

    /// Gives the manifest to `check`, and shows each problem where its author can mend it.
    fn check<U>(&self, check: impl FnOnce(Manifest) -> Result<U, Problems>) -> Result<U> {
        match self {
            Self::Manifest { source, .. } => Ok(source.load(check)?),
            Self::Program(program) => program.check(check),
        }
    }

    fn warnings(&self, problems: Problems) -> Vec<String> {
        match self {
            Self::Manifest { source, .. } => source.warnings(problems),
            Self::Program(program) => program.place(&problems),
        }
    }
}

impl Worklet {
    /// `path` is a manifest or a program, the folder of one, or a reference.
    pub fn load(path: &Path, own: Own) -> Result<Self> {
        Ok(Self::load_within(path, own, (1, &mut 0))?.0)
    }

    /// Where the worklet is that a file in `dir` names, if it is anywhere.
    pub(crate) fn locate(dir: &Path, name: &str) -> Result<PathBuf, String> {
        match dir.join(name) {
            _ if is_reference(name) => name.parse::<oci::Address>().map(|_| name.into()),
            path if path.exists() => Ok(path),
            path => Err(format!(
                "there is no {}: give a worklet's folder or file, relative to this file, or an oci:// reference",
                path.display()
            )),
        }
    }

    /// `files` counts those of the whole family. The manifest comes with its children bundled.
    fn load_within(path: &Path, own: Own, (generation, files): (usize, &mut usize)) -> Result<(Self, Manifest)> {
        if let Some(reference) = path.to_str().filter(|it| is_reference(it)) {
            let (pulled, dir) = (artifact::resolve(reference)?, tempfile::tempdir()?);
            let is_worklet = pulled.entry.is_some() && artifact::layer(&pulled, oci::BUNDLE).is_none();
            ensure!(is_worklet, "{reference} is not a worklet");
            let (worklet, manifest) =
                Self::load_within(&artifact::unpack(&pulled, dir.path())?, own, (generation, files))?;
            return Ok((Self { files: Vec::new(), ..worklet }, manifest));
        }
        let definition = Definition::read(path)?;
        let dir = files::folder_of(definition.file());
        let (mut modules, mut uploads) = (Modules::new(), Uploads::new());
        let mut made_from = vec![definition.file().to_owned()];
        let mut lints = Vec::new();
        // A child's mistakes are in a file of its own, so they pass through as the inner error.
        let (plan, manifest) = definition.check(|mut manifest: Manifest| {
            *files += BTreeSet::from_iter(manifest.children().into_iter().map(|(path, _)| path)).len();
            check_children(&manifest, dir, (generation, *files))?;
            for (path, _) in manifest.children() {
                let Entry::Vacant(place) = manifest.bundled.entry(path) else { continue };
                let (child, bundle) = match Self::load_within(
                    &Self::locate(dir, place.key()).unwrap_or_default(),
                    own,
                    (generation + 1, files),
                ) {
                    Ok(loaded) => loaded,
                    Err(why) => return Ok(Err(why)),
                };
                modules.extend(child.modules.iter().map(|(key, digest)| (Plan::module_key(place.key(), key), *digest)));
                uploads.extend(child.uploads);
                made_from.extend(child.files);
                lints.extend(child.lints);
                place.insert(bundle);
            }
            let mut problems = Problems::default();
            let plan = Plan::compile(manifest.clone(), &mut problems);
            junctions::check(plan.actions(), &mut problems);
            problems.finish(Ok((plan, manifest)))
        })??;
        let (its_modules, its_uploads) = match &definition {
            Definition::Manifest { source, .. } => {
                junctions::modules(&Vec::from_iter(plan.actions()), (source, dir), own)?
            }
            Definition::Program(program) => junctions::gather([(OWN_MODULE, program.module.clone())]),
        };
        if its_modules.contains_key(OWN_MODULE) && definition.file().extension().is_none_or(|it| it != "wasm") {
            made_from.push(dir.join(BUILT_FILE));
            made_from.extend(Some(dir.join(SCRIPT_FILE)).filter(|script| script.exists()));
        }
        if definition.file().ends_with(MANIFEST_FILE) && program::any_program(dir).is_some() {
            let file = definition.file().display();
            lints.push(format!("{file} is used, and not the program beside it: remove one of them"));
        }
        modules.extend(its_modules);
        uploads.extend(its_uploads);
        lints.extend(definition.warnings(lint::worklet(&serde_json::to_value(&manifest)?)));
        Ok((Self { files: made_from, plan, modules, uploads, lints }, manifest))
    }

    /// A worklet that has no file, and uses `std` alone.
    pub fn of_std(manifest: &serde_json::Value) -> Result<Self> {
        let plan = Plan::new(serde::Deserialize::deserialize(manifest)?).map_err(|why| anyhow::anyhow!("{why}"))?;
        let (modules, uploads) = ([(STD_MODULE.into(), *STD_DIGEST)].into(), [(*STD_DIGEST, STD.clone())].into());
        Ok(Self { files: Vec::new(), plan, modules, uploads, lints: Vec::new() })
    }

    /// What is allowed, and probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let has_expiry = serde_json::from_str(self.plan.manifest.get()).is_ok_and(|it: Manifest| it.expires.is_some());
        let endless =
            self.plan.steps.iter().filter(|step| !has_expiry && step.jacket.schedule.outlasts(self.plan.expires));
        let warn = |step: &Step| {
            format!(
                "the schedule of step {} may go on past the default expiry of {}: set `expires`",
                step.id, self.plan.expires
            )
        };
        endless.map(warn).chain(self.lints.clone()).collect()
    }

    /// What `wvm check` says of a worklet that would stall if one of its hosts were lost.
    pub fn advice(&self) -> Option<String> {
        let plan = &self.plan;
        let steps = plan.family_steps();
        let crosses_hosts = steps.iter().any(|step| !matches!(step.target, Target::Here | Target::Origin));
        let has_chosen = serde_json::from_str(plan.manifest.get()).is_ok_and(|it: Manifest| it.witnesses.is_some());
        let stake = match () {
            _ if has_chosen => return None,
            _ if steps.iter().any(|step| step.reboots) => {
                "reboots a host, and nothing would notice if that did not come back"
            }
            _ if plan.lock.is_some() && crosses_hosts => {
                "crosses hosts with a lock, which stays taken if the host that has the run dies"
            }
            _ if crosses_hosts && steps.iter().any(|step| step.undo.is_some()) => {
                "crosses hosts with an undo, which waits for a person if the host that has the run dies"
            }
            _ => return None,
        };
        Some(format!("{} {stake}: add `witnesses = 3` at the top", plan.name))
    }

    pub(crate) fn lints(&self) -> &[String] {
        &self.lints
    }

    /// Whether a module is left out, because it has yet to be built.
    pub fn lacks_a_module(&self) -> bool {
        self.plan.modules().iter().any(|key| !self.modules.contains_key(key))
    }

    pub fn charter(&self, params: Object, issued: Time, mandate: Mandate) -> Charter {
        Charter {
            manifest: self.plan.manifest.clone(),
            modules: self.modules.clone(),
            params,
            issued,
            mandate,
            rerun: None,
        }
    }

    /// The charter of one run.
    pub fn charter_for(&self, params: Object, id: RunId, origin: Name, dry_run: bool) -> Charter {
        self.charter(params, clock::now(), Mandate::Once { id, origin, dry_run })
    }
}

fn check_children(manifest: &Manifest, dir: &Path, (generation, files): (usize, usize)) -> Result<(), Problems> {
    let mut problems = Problems::default();
    if !manifest.bundled.is_empty() {
        problems.add("bundled", "`bundled` is filled in from the children's own files: remove it");
    }
    for (child, place) in manifest.children() {
        problems.take(place, Worklet::locate(dir, &child));
    }
    if let Some((_, place)) = manifest.children().pop() {
        problems.take(place, check_family(generation, files));
    }
    problems.finish(())
}

fn check_family(generation: usize, files: usize) -> Result<(), String> {
    match () {
        _ if generation >= limits::GENERATIONS => Err(format!(
            "a family has at most {} generations, so a worklet cannot be its own child",
            limits::GENERATIONS
        )),
        _ if files > limits::BUNDLED => {
            Err(format!("a worklet and its children use at most {} others", limits::BUNDLED))
        }
        _ => Ok(()),
    }
}
