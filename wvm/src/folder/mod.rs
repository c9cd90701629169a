//! A folder of gauges, schemas and policies, as a team keeps it in git, and how it differs from what the fleet has.

mod changes;
mod differences;
mod ownership;
mod signatures;

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use wvm_author::{BundleFiles, GaugeFiles, Own, SCRIPT_FILE, Worklet, check_script, files, find_program};
use wvm_gauges::Inventory;
use wvm_types::{Digest, Name, Problems, Selector, limits};

pub use self::changes::{Action, Change, Comparison, Options, check_claims};
use crate::{
    config::{FRAGMENTS_DIR, machine_name},
    file_kind::FileKind,
    pack::{self, PACK_FILE},
    policy::PolicyFile,
};

/// It gives the folder a name, which stays the same in every checkout.
pub const FOLDER_FILE: &str = "fleet.toml";
/// These hold other programs' files, or the scripts of `wvm test`.
const SKIPPED: [&str; 6] = ["target", "node_modules", "tests", FRAGMENTS_DIR, "Cargo.toml", "pyproject.toml"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FolderFile {
    version: Option<u32>,
    name: Name,
}

/// In the order in which they are applied, since a gauge may need the other two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Schema,
    Policy,
    Gauge,
}

/// What one thing is called in the fleet.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Id {
    pub kind: Kind,
    pub name: String,
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.serialize(&mut *f)?;
        write!(f, " {}", self.name)
    }
}

enum Content {
    Schema(BundleFiles),
    Policy(PolicyFile),
    Gauge(Box<GaugeFiles>),
}

struct Thing {
    path: PathBuf,
    content: Content,
}

pub struct Folder {
    /// What its inventory is kept under. A lone file has none.
    pub name: Option<Name>,
    /// Whether that is from its [`FOLDER_FILE`]. Otherwise it follows from this machine's name and the folder's path.
    pub is_named: bool,
    things: BTreeMap<Id, Thing>,
    pub warnings: Vec<String>,
}

/// The program in a folder, or else its script.
pub fn code_to_check(dir: &Path) -> Option<PathBuf> {
    find_program(dir).or_else(|| Some(dir.join(SCRIPT_FILE)).filter(|script| script.exists()))
}

fn walk(dir: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(depth <= limits::FOLDER_DEPTH, "{} is over {} folders deep", dir.display(), limits::FOLDER_DEPTH);
    // A pack's other files mean nothing until its settings are filled in.
    if dir.join(PACK_FILE).exists() {
        found.push(dir.join(PACK_FILE));
        return Ok(());
    }
    let entries = std::fs::read_dir(dir).and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.with_context(|| format!("cannot read {}", dir.display()))?;
    paths.sort();
    found.extend(code_to_check(dir));
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with('.') || SKIPPED.contains(&&*name) || depth == 0 && name == FOLDER_FILE {
            continue;
        }
        if path.is_dir() {
            walk(&path, depth + 1, found)?;
        } else if name.ends_with(".toml") {
            ensure!(found.len() < limits::FOLDER_FILES, "the folder has over {} TOML files", limits::FOLDER_FILES);
            found.push(path);
        }
    }
    Ok(())
}

/// The TOML files, programs and scripts in a folder and below it, or else that one file, each with what it is.
pub fn find_files(path: &Path) -> Result<Vec<(PathBuf, Option<FileKind>)>> {
    let mut paths = Vec::new();
    if path.is_dir() {
        walk(path, 0, &mut paths)?
    } else {
        paths.push(path.to_owned())
    }
    paths.into_iter().map(|path| FileKind::of(&path).map(|kind| (path, kind))).collect()
}

/// The gauge of a gauge's file, or of a pack's.
pub fn load_gauge(path: &Path, own: Own) -> Result<GaugeFiles> {
    if path.ends_with(PACK_FILE) { pack::load_gauge(files::folder_of(path), own) } else { GaugeFiles::load(path, own) }
}

fn read_name(dir: &Path) -> Result<Name> {
    Ok(files::source(&dir.join(FOLDER_FILE))?.load(|FolderFile { version, name }| {
        let mut problems = Problems::default();
        problems.check_version(version);
        problems.finish(name)
    })?)
}

impl Folder {
    /// Reads and checks all that is in a folder, or in one file.
    pub fn load(path: &Path, own: Own) -> Result<Self> {
        let is_named = path.join(FOLDER_FILE).exists();
        let name = if is_named {
            Some(read_name(path)?)
        } else if path.is_dir() {
            let place = [machine_name().into(), path.canonicalize()?.into_os_string()];
            let place = Digest::of_parts(&place.each_ref().map(|part| part.as_encoded_bytes()));
            format!("{}{}", Inventory::UNNAMED, place.short()).parse().ok()
        } else {
            None
        };
        let mut folder = Self { name, is_named, things: BTreeMap::new(), warnings: Vec::new() };
        for (file, kind) in find_files(path)? {
            folder.add(file, kind, own)?;
        }
        Ok(folder)
    }

    pub fn is_empty(&self) -> bool {
        self.things.is_empty()
    }

    /// The hosts that each gauge and policy is for.
    pub fn selectors(&self) -> impl Iterator<Item = (&Id, &Selector)> {
        self.things.iter().filter_map(|(id, thing)| match &thing.content {
            Content::Schema(_) => None,
            Content::Policy(file) => Some((id, &file.on)),
            Content::Gauge(files) => Some((id, &files.gauge.on)),
        })
    }

    fn add(&mut self, path: PathBuf, kind: Option<FileKind>, own: Own) -> Result<()> {
        let (kind, name, content) = match kind {
            Some(FileKind::Schema) => {
                let files = BundleFiles::load(&path, own)?;
                (Kind::Schema, files.bundle.listing.to_string(), Content::Schema(files))
            }
            Some(FileKind::Policy) => {
                let file = PolicyFile::load(&path)?;
                (Kind::Policy, file.name.to_string(), Content::Policy(file))
            }
            Some(FileKind::Gauge | FileKind::Pack) => {
                let files = load_gauge(&path, own)?;
                self.warnings.extend(files.warnings());
                (Kind::Gauge, files.gauge.name.to_string(), Content::Gauge(Box::new(files)))
            }
            // A worklet goes to the fleet with the gauges that dispatch it.
            Some(FileKind::Worklet) => return Worklet::load(&path, Own::Skip).map(drop),
            Some(FileKind::Script) => return check_script(files::folder_of(&path)),
            Some(FileKind::Host) | None => {
                self.warnings
                    .push(format!("{} is left out: it is no gauge, schema, policy or worklet", path.display()));
                return Ok(());
            }
        };
        let id = Id { kind, name };
        if let Some(other) = self.things.get(&id) {
            bail!("{} and {} are both {id}: rename one", other.path.display(), path.display());
        }
        self.things.insert(id, Thing { path, content });
        Ok(())
    }
}
