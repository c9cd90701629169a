//! Lets a pack work on this host: its fragment of the host's file, and its rules of polkit and sudo.

use std::{
    fs::{self, Permissions},
    io::{ErrorKind, Write as _},
    os::unix::fs::{PermissionsExt as _, fchown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result, ensure};
use wvm_author::files;
use wvm_types::{Object, Source};

use super::{Pack, privileges::Allowance};
use crate::config::{FRAGMENTS_DIR, HostFile};

/// The rules of sudo follow from the settings in here, so it is not beneath the folder that the daemon's user owns.
const SETTINGS_DIR: &str = "/etc/wvm-packs";
const POLKIT_DIR: &str = "/etc/polkit-1/rules.d";
const SUDOERS_DIR: &str = "/etc/sudoers.d";

/// The daemon that packs are allowed for.
pub struct Daemon<'a> {
    pub config: &'a Path,
    pub user: &'a str,
    /// The part that this host plays in a repair, such as `balancer`. A host that the pack's gauge watches has none.
    pub part: Option<&'a str>,
}

/// A file as it is to be.
pub struct Change {
    pub path: PathBuf,
    /// The file's content, or `None` if the file is to be removed.
    pub text: Option<String>,
    pub is_secret: bool,
}

/// The output of a program, or what it said if it failed.
pub(super) fn run(program: &str, args: &[&str]) -> Result<String> {
    let ended = Command::new(program).args(args).output().with_context(|| format!("cannot run `{program}`"))?;
    ensure!(ended.status.success(), "`{program}` failed: {}", String::from_utf8_lossy(&ended.stderr).trim());
    Ok(String::from_utf8_lossy(&ended.stdout).trim().to_owned())
}

impl Daemon<'_> {
    /// What the files of one use of a pack are named after. A host may play several parts, and no name has a `_`.
    fn stem(&self, name: &str) -> String {
        self.part.map_or_else(|| name.to_owned(), |part| format!("{name}_{part}"))
    }

    fn secret_path(&self, name: &str, key: &str) -> PathBuf {
        Path::new(SETTINGS_DIR).join(format!("{}.{key}.secret", self.stem(name)))
    }

    /// The files of one use of a pack: its settings, its fragment, and its rules of polkit and of sudo.
    fn paths(&self, name: &str) -> [PathBuf; 4] {
        let name = self.stem(name);
        [
            Path::new(SETTINGS_DIR).join(format!("{name}.toml")),
            files::folder_of(self.config).join(FRAGMENTS_DIR).join(format!("pack-{name}.toml")),
            Path::new(POLKIT_DIR).join(format!("50-wvm-{name}.rules")),
            Path::new(SUDOERS_DIR).join(format!("wvm-{name}")),
        ]
    }

    /// The files that allow a pack under this name. It refuses if the host lacks something that the pack needs.
    pub fn allow(&self, pack: &Pack, name: &str, given: &Object) -> Result<Vec<Change>> {
        let [settings_path, fragment_path, polkit_path, sudoers_path] = self.paths(name);
        let (template, declared) = pack.host_file(self.part)?;
        let plain = declared.only(|_, setting| !setting.is_secret());
        let settings = plain.edit(&settings_path, given)?;
        let mut values = plain.read(&settings)?;
        let mut changes = Vec::new();
        for (key, setting) in declared.iter().filter(|(_, setting)| setting.is_secret()) {
            let path = self.secret_path(name, key);
            values.insert(key.clone(), path.display().to_string().into());
            match given.get(key).map(|value| setting.accept(key, value)).transpose().map_err(anyhow::Error::msg)? {
                Some(value) => changes.push(Change { path, text: value.as_str().map(Into::into), is_secret: true }),
                None => {
                    ensure!(path.exists(), "`{key}` needs a value, as with -s {key}=VALUE: {}", setting.description())
                }
            }
        }

        let notice = format!("`wvm pack allow` wrote this for the pack {}, and writes it anew each time.", pack.name);
        let text = format!("# {notice}\n{}", pack.fill(&template, name, &values)?);
        let fragment = Source { name: fragment_path.display().to_string(), text };
        let allowance = Allowance(fragment.load(Ok)?);
        let polkit = allowance.polkit_rule(self.user).map(|rule| format!("// {notice}\n{rule}"));
        let sudoers = allowance.sudoers(self.user)?.map(|lines| format!("# {notice}\n{lines}"));
        let lacks = |what: &str| format!("this host has no {what}, which {name} needs, so nothing was changed");
        for unit in allowance.units() {
            let state = run("systemctl", &["show", "--property=LoadState", "--value", "--", unit])?;
            ensure!(state == "loaded", lacks(&format!("unit {unit}")));
        }
        for path in allowance.paths()? {
            ensure!(Path::new(&path).exists(), lacks(&path));
        }
        ensure!(polkit.is_none() || Path::new(POLKIT_DIR).exists(), lacks("polkit"));
        ensure!(sudoers.is_none() || Path::new(SUDOERS_DIR).exists(), lacks("sudo"));

        let texts = [Some(settings.text), Some(fragment.text), polkit, sudoers];
        let files = [settings_path, fragment_path, polkit_path, sudoers_path].into_iter().zip(texts);
        changes.extend(files.map(|(path, text)| Change { path, text, is_secret: false }));
        changes.retain(|change| change.text.is_some() || change.path.exists());
        Ok(changes)
    }

    /// The removal of all that [`Daemon::allow`] has written under this name.
    pub fn disallow(&self, pack: &Pack, name: &str) -> Result<Vec<Change>> {
        let (_, declared) = pack.host_file(self.part)?;
        let secrets = declared.iter().map(|(key, _)| self.secret_path(name, key));
        let found = self.paths(name).into_iter().chain(secrets).filter(|path| path.exists());
        let changes = Vec::from_iter(found.map(|path| Change { path, text: None, is_secret: false }));
        ensure!(!changes.is_empty(), "no pack is allowed here under the name {name}");
        Ok(changes)
    }

    /// Makes the changes, or none of them if sudo or the host's file would then be refused.
    pub fn apply(&self, changes: &[Change]) -> Result<()> {
        ensure!(rustix::process::geteuid().is_root(), "this writes to /etc: run it with sudo, or look with --dry-run");
        HostFile::load(self.config).context("the host must have joined a fleet first")?;
        for text in changes.iter().filter(|it| it.path.starts_with(SUDOERS_DIR)).filter_map(|it| it.text.as_ref()) {
            let mut draft = tempfile::NamedTempFile::new()?;
            draft.write_all(text.as_bytes())?;
            run("visudo", &["--check", "--file", &draft.path().to_string_lossy()])?;
        }
        let before = |change: &Change| match fs::read_to_string(&change.path) {
            Err(why) if why.kind() != ErrorKind::NotFound => Err(why),
            text => Ok(Change { path: change.path.clone(), text: text.ok(), is_secret: change.is_secret }),
        };
        let before = changes.iter().map(before).collect::<Result<Vec<_>, _>>()?;
        let written = changes.iter().try_for_each(|change| self.write(change));
        written.and_then(|()| HostFile::load(self.config).map(drop)).or_else(|why| {
            before.iter().try_for_each(|change| self.write(change))?;
            Err(why)
        })
    }

    fn write(&self, Change { path, text, is_secret }: &Change) -> Result<()> {
        let write = || {
            let Some(text) = text else {
                if path.exists() {
                    fs::remove_file(path)?;
                }
                return Ok(());
            };
            let dir = files::folder_of(path);
            if !dir.exists() {
                fs::create_dir(dir)?;
                fs::set_permissions(dir, Permissions::from_mode(0o755))?;
            }
            // Its name starts with a dot, so neither sudo, polkit nor the daemon reads it.
            let mut draft = tempfile::NamedTempFile::new_in(dir)?;
            draft.write_all(text.as_bytes())?;
            let mode = match is_secret {
                true => 0o400,
                false if path.starts_with(SUDOERS_DIR) => 0o440,
                false => 0o644,
            };
            if *is_secret {
                fchown(&draft, Some(run("id", &["-u", "--", self.user])?.parse()?), None)?;
            }
            draft.as_file().set_permissions(Permissions::from_mode(mode))?;
            draft.as_file().sync_all()?;
            anyhow::Ok(draft.persist(path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Has the packaged daemon read its file again, if it is running.
pub fn reload() -> Result<()> {
    run("systemctl", &["try-reload-or-restart", "wvm.service"]).map(drop)
}
