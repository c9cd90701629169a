//! A worklet as its author has it: a checked manifest and its modules.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use wvm_fleet::clock;
use wvm_types::{Name, Object, Problems, RunId, Time};
use wvm_worklet::{Charter, Mandate, Modules, Plan};

use super::junctions::{self, Own};
use crate::{files, operator::Uploads};

pub const MANIFEST_FILE: &str = "worklet.toml";

pub struct Worklet {
    pub file: PathBuf,
    pub plan: Plan,
    pub modules: Modules,
    pub uploads: Uploads,
}

impl Worklet {
    /// `path` is a manifest, or the folder of one.
    pub fn load(path: &Path, own: Own) -> Result<Self> {
        let file = if path.is_dir() { path.join(MANIFEST_FILE) } else { path.to_owned() };
        let source = files::source(&file)?;
        let is_gauge =
            source.load(|table: toml::Table| Ok(table.contains_key("rule") || table.contains_key("probe")))?;
        ensure!(!is_gauge, "{} is a gauge and not a worklet: `wvm apply` takes it", file.display());
        let plan = source.load(|manifest| {
            let mut problems = Problems::default();
            let plan = Plan::compile(manifest, &mut problems);
            junctions::check(plan.actions(), &mut problems);
            problems.finish(plan)
        })?;
        let (modules, uploads) =
            junctions::modules(&Vec::from_iter(plan.actions()), (&source, files::folder_of(&file)), own)?;
        Ok(Self { file, plan, modules, uploads })
    }

    /// Whether a module is left out, because it has yet to be built.
    pub fn lacks_a_module(&self) -> bool {
        self.plan.actions().any(|action| !self.modules.contains_key(action.junction.module))
    }

    pub fn charter(&self, params: Object, issued: Time, mandate: Mandate) -> Charter {
        Charter { manifest: self.plan.manifest.clone(), modules: self.modules.clone(), params, issued, mandate }
    }

    /// The charter of one run.
    pub fn charter_for(&self, params: Object, id: RunId, origin: Name, dry_run: bool) -> Charter {
        self.charter(params, clock::now(), Mandate::Once { id, origin, dry_run })
    }
}
