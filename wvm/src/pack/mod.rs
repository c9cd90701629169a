//! Packs: a gauge, its worklets and what a host must allow for them, with a few settings left open.
//!
//! A pack's TOML files have `{{ setting }}` in them. They are filled in whenever the pack is read, so that a fleet's folder
//! has the pack's own files as they came, and its settings apart.

pub mod host;
pub mod suggest;

mod privileges;
mod settings;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use include_dir::{Dir, DirEntry, include_dir};
use regex::{Captures, Regex};
use serde::Deserialize;
use tempfile::TempDir;
use wvm_author::{GAUGE_FILE, GaugeFiles, Own, Verdict, artifact, files, run_tests};
use wvm_types::{Object, Problems, Source, limits, text::hint};
use wvm_worklet::is_reference;

pub use self::settings::{Setting, Settings};
use self::suggest::Signs;

pub const PACK_FILE: &str = "pack.toml";
pub const SETTINGS_FILE: &str = "settings.toml";
/// What a host must allow. A host that plays another part in the repair, such as a balancer, has `host-PART.toml`.
/// Only these files have a host's settings in them.
const HOST_FILE: &str = "host.toml";
const PAGE_FILE: &str = "README.md";

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../packs");
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{\{ *(\w+) *\}\}").expect("it is valid"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PackFile {
    version: Option<u32>,
    name: String,
    description: String,
    #[serde(default)]
    settings: Settings,
    #[serde(default)]
    host_settings: Settings,
    #[serde(default)]
    suggest: Signs,
}

pub struct Pack {
    pub name: String,
    pub description: String,
    /// The settings that are kept in a fleet's folder. Each host gives `host_settings` for itself.
    pub settings: Settings,
    pub host_settings: Settings,
    signs: Signs,
    /// The pack's files, by their paths in its folder. The [`SETTINGS_FILE`] is not among them.
    files: BTreeMap<PathBuf, Vec<u8>>,
}

/// Refuses a name that could not be part of a capability, a key and the name of a file that sudo reads.
pub fn check_name(name: &str) -> Result<(), String> {
    const LONGEST: usize = 40;
    let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    if is_plain && name.len() <= LONGEST && name.starts_with(|c: char| c.is_ascii_lowercase()) {
        return Ok(());
    }
    Err(format!("{name:?} cannot name a pack: use up to {LONGEST} small letters, digits and `-`, as in `shop-api`"))
}

/// The paths of the files in a pack's folder, from that folder.
fn list_files(root: &Path) -> Result<Vec<PathBuf>> {
    let (mut dirs, mut found) = (vec![PathBuf::new()], Vec::new());
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(root.join(&dir)).with_context(|| format!("cannot read {}", root.display()))? {
            let entry = entry?;
            let path = dir.join(entry.file_name());
            if entry.file_name().as_encoded_bytes().starts_with(b".") || path == Path::new(SETTINGS_FILE) {
                continue;
            }
            if entry.file_type()?.is_dir() { &mut dirs } else { &mut found }.push(path);
            let most = limits::ARTIFACT_FILES;
            ensure!(found.len() + dirs.len() <= most, "{} has over {most} files", root.display());
        }
    }
    Ok(found)
}

fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = fs::create_dir_all(files::folder_of(path)).and_then(|()| fs::write(path, bytes));
    written.with_context(|| format!("cannot write {}", path.display()))
}

impl Pack {
    pub fn built_in() -> Result<Vec<Self>> {
        let read = |dir: &Dir<'_>| {
            let (mut entries, mut files) = (Vec::from_iter(dir.entries()), BTreeMap::new());
            while let Some(entry) = entries.pop() {
                match entry {
                    DirEntry::Dir(inner) => entries.extend(inner.entries()),
                    DirEntry::File(file) => {
                        _ = files.insert(file.path().strip_prefix(dir.path())?.into(), file.contents().into())
                    }
                }
            }
            Self::of(files, dir.path())
        };
        BUILT_IN.dirs().map(read).collect()
    }

    /// `what` is the name of a pack that comes with wvm, a path with `/` in it, or a reference to a registry.
    pub fn find(what: &str) -> Result<Self> {
        if is_reference(what) {
            let dir = tempfile::tempdir()?;
            let entry = artifact::unpack(&artifact::resolve(what)?, dir.path())?;
            ensure!(entry.ends_with(PACK_FILE), "{what} is not a pack");
            return Self::read(files::folder_of(&entry));
        }
        if what.contains('/') || what == "." {
            return Self::read(what.as_ref());
        }
        let packs = Self::built_in()?;
        let advice = hint(what, packs.iter().map(|pack| &pack.name));
        let found = packs.into_iter().find(|pack| pack.name == what);
        found.with_context(|| format!("there is no pack `{what}`: {advice} For a folder, write ./{what}"))
    }

    pub fn read(dir: &Path) -> Result<Self> {
        ensure!(dir.join(PACK_FILE).exists(), "{} has no {PACK_FILE}", dir.display());
        let read = |path: PathBuf| Ok((path.clone(), files::read(&dir.join(path), limits::FILE_BYTES)?));
        Self::of(list_files(dir)?.into_iter().map(read).collect::<Result<_>>()?, dir)
    }

    /// The files of a pack that is to be published, its own first.
    pub fn paths(dir: &Path) -> Result<Vec<PathBuf>> {
        let others = Self::read(dir)?.files.into_keys().map(|path| dir.join(path));
        Ok([dir.join(PACK_FILE)].into_iter().chain(others).collect())
    }

    /// `dir` is where its files are said to be.
    fn of(files: BTreeMap<PathBuf, Vec<u8>>, dir: &Path) -> Result<Self> {
        let text = |name: &str| {
            let bytes = files.get(Path::new(name)).with_context(|| format!("{} has no {name}", dir.display()))?;
            anyhow::Ok(String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').to_owned())
        };
        for required in [HOST_FILE, GAUGE_FILE, PAGE_FILE] {
            text(required)?;
        }
        let templates = |of_hosts: bool| {
            let found = files.iter().filter(|(path, _)| is_template(path) && is_host_file(path) == of_hosts);
            String::from_iter(found.map(|(_, bytes)| String::from_utf8_lossy(bytes)))
        };
        let (host, others) = (templates(true), templates(false));
        let source = Source { name: dir.join(PACK_FILE).display().to_string(), text: text(PACK_FILE)? };
        let mut pack = source.load(|file: PackFile| {
            let mut problems = Problems::default();
            problems.check_version(file.version);
            problems.take("name", check_name(&file.name));
            let settings = Settings::of_every_fleet().and(file.settings);
            let host_settings = Settings::of_every_host().and(file.host_settings);
            for (table, settings, text) in [("settings", &settings, &others), ("host_settings", &host_settings, &host)]
            {
                for (name, _) in settings.iter().filter(|(name, _)| !uses(text, name)) {
                    problems.add(
                        format!("{table}/{name}"),
                        format!("no file has `{{{{ {name} }}}}`, so it would do nothing"),
                    );
                }
            }
            let PackFile { name, description, suggest, .. } = file;
            problems.finish(Self { name, description, settings, host_settings, signs: suggest, files: BTreeMap::new() })
        })?;
        pack.files = files;
        Ok(pack)
    }

    pub fn page(&self) -> String {
        String::from_utf8_lossy(&self.files[Path::new(PAGE_FILE)]).into_owned()
    }

    /// The parts, such as `balancer`, that hosts which the gauge does not watch play in the repair.
    pub fn parts(&self) -> impl Iterator<Item = &str> {
        self.files.keys().filter_map(|path| part_of(path))
    }

    /// The file that says what the hosts of a part must allow, and the settings that it uses.
    pub fn host_file(&self, part: Option<&str>) -> Result<(PathBuf, Settings)> {
        let path = PathBuf::from(part.map_or(HOST_FILE.into(), |part| format!("host-{part}.toml")));
        let Some(bytes) = self.files.get(&path).filter(|_| is_host_file(&path)) else {
            let part = part.unwrap_or_default();
            match self.parts().next() {
                Some(_) => bail!("{} has no part `{part}`: {}", self.name, hint(part, self.parts())),
                None => bail!("{} has no parts: leave out --part", self.name),
            }
        };
        let text = String::from_utf8_lossy(bytes);
        Ok((path, self.host_settings.only(|name, _| uses(&text, name))))
    }

    /// One of its files, with these settings filled in. `name` is what this use of the pack is called.
    fn fill(&self, path: &Path, name: &str, values: &Object) -> Result<String> {
        let mut unknown = None;
        let text = String::from_utf8_lossy(&self.files[path]);
        let filled = PLACEHOLDER.replace_all(&text, |found: &Captures<'_>| match values.get(&found[1]) {
            _ if &found[1] == "name" => name.to_owned(),
            Some(value) => value.as_str().map_or_else(|| value.to_string(), str::to_owned),
            None => unknown.insert(found[1].to_owned()).clone(),
        });
        let Some(unknown) = unknown else { return Ok(filled.into_owned()) };
        Err(anyhow!("{} of {name} has no setting `{unknown}`: {}", path.display(), hint(&unknown, values.keys())))
    }

    /// A folder with its gauge, its worklets and their tests, as these settings make them.
    fn render(&self, name: &str, settings: &Source) -> Result<TempDir> {
        let values = self.settings.read(settings)?;
        let dir = tempfile::tempdir()?;
        for (path, bytes) in self.files.iter().filter(|(path, _)| !is_host_file(path)) {
            let filled = is_template(path).then(|| self.fill(path, name, &values)).transpose()?;
            write_file(&dir.path().join(path), filled.as_ref().map_or(bytes, |text| text.as_bytes()))?;
        }
        let gauge = files::source(&dir.path().join(GAUGE_FILE))?.load(Ok::<serde_json::Value, _>);
        let acts =
            |gauge: serde_json::Value| gauge["rule"].as_array().into_iter().flatten().any(|it| it["shadow"] != true);
        let would_act = values["shadow"] == true && gauge.is_ok_and(acts);
        ensure!(!would_act, "a rule of {name} would act in shadow: give each one `shadow = {{{{ shadow }}}}`");
        Ok(dir)
    }

    /// Its gauge with these settings. A mistake is shown in `dir`, where the pack is or is to be.
    fn gauge(&self, dir: &Path, settings: &Source, own: Own) -> Result<GaugeFiles> {
        let rendered = self.render(&name_of(dir)?, settings)?;
        GaugeFiles::load(rendered.path(), own).map_err(|why| as_if_in(dir, &rendered, &why))
    }

    /// The text of the settings that the pack is to have in `dir`: those that it has there, with these changed.
    pub fn prepare(&self, dir: &Path, changes: &Object) -> Result<Source> {
        if dir.exists() {
            let is_same = Self::read(dir).is_ok_and(|there| there.name == self.name);
            ensure!(
                is_same,
                "{} exists, and is not the pack {}: choose another name with --as",
                dir.display(),
                self.name
            );
        } else {
            ensure!(changes.contains_key("on"), "say which hosts {} is for, as in --on role=web", self.name);
        }
        let settings = self.settings.edit(&dir.join(SETTINGS_FILE), changes)?;
        self.gauge(dir, &settings, Own::Skip)?;
        Ok(settings)
    }

    /// Puts its files in `dir`, in place of those of an earlier version.
    pub fn add(&self, dir: &Path, settings: &Source) -> Result<()> {
        self.files.iter().try_for_each(|(path, bytes)| write_file(&dir.join(path), bytes))?;
        write_file(&dir.join(SETTINGS_FILE), settings.text.as_bytes())
    }
}

fn is_template(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "toml") && path != Path::new(PACK_FILE)
}

fn part_of(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("host-")?.strip_suffix(".toml").filter(|part| check_name(part).is_ok())
}

fn is_host_file(path: &Path) -> bool {
    path == Path::new(HOST_FILE) || part_of(path).is_some()
}

fn uses(template: &str, setting: &str) -> bool {
    PLACEHOLDER.captures_iter(template).any(|found| found[1] == *setting)
}

/// A pack is called after its folder, so a fleet can have one pack several times.
fn name_of(dir: &Path) -> Result<String> {
    let whole = dir.canonicalize().or_else(|_| std::path::absolute(dir))?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy().into_owned();
    check_name(&name).map_err(anyhow::Error::msg)?;
    Ok(name)
}

fn as_if_in(dir: &Path, rendered: &TempDir, why: &anyhow::Error) -> anyhow::Error {
    let text = format!("{why:#}").replace(&rendered.path().display().to_string(), &dir.display().to_string());
    // Whoever prints it says that it is an error.
    anyhow!("{}", text.strip_prefix("error: ").unwrap_or(&text))
}

/// The gauge of the pack that has been added in `dir`.
pub fn load_gauge(dir: &Path, own: Own) -> Result<GaugeFiles> {
    let pack = Pack::read(dir)?;
    pack.gauge(dir, &pack.settings.edit(&dir.join(SETTINGS_FILE), &Object::new())?, own)
}

/// Runs the tests of the pack in `dir`. Each is of the worklet that its gauge's first rule dispatches.
pub async fn test(dir: &Path) -> Result<Vec<Verdict>> {
    let pack = Pack::read(dir)?;
    let rendered = pack.render(&name_of(dir)?, &pack.settings.edit(&dir.join(SETTINGS_FILE), &Object::new())?)?;
    let test = async {
        let gauge = GaugeFiles::load(rendered.path(), Own::Build)?.gauge;
        let first = gauge.launches().find_map(|(_, launch)| launch.worklet.as_ref().ok());
        run_tests(&rendered.path().join(first.map_or(GAUGE_FILE, String::as_str))).await
    };
    let mut verdicts = Box::pin(test).await.map_err(|why| as_if_in(dir, &rendered, &why))?;
    for verdict in &mut verdicts {
        verdict.file = dir.join(verdict.file.strip_prefix(rendered.path())?);
    }
    Ok(verdicts)
}
