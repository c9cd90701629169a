//! `pack`.

use std::{
    io::BufRead as _,
    path::{Path, PathBuf},
};

use anstream::{eprint, println};
use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use wvm_types::{
    Object,
    text::{hint, join, printable},
};

use super::{Exit, Output, paint, pair};
use crate::pack::{
    self, Pack, SETTINGS_FILE, Settings,
    host::{self, Change, Daemon},
    suggest::{Suggestion, suggest},
};

const PACKAGED_CONFIG: &str = "/etc/wvm/wvm.toml";

#[derive(Subcommand)]
pub enum Packs {
    /// List the packs that come with wvm
    Ls(Output),
    /// Show what a pack does, and its settings
    Show {
        pack: String,
        #[command(flatten)]
        output: Output,
    },
    /// Look at what runs on this host, and propose packs for it
    Suggest(Output),
    /// On a host, as root: allow what packs need there, or change or upgrade that
    Allow(Allow),
    /// Put packs into a fleet's folder, for `wvm apply`; or change or upgrade them there
    Add(Add),
}

#[derive(Args)]
struct Choice {
    /// Each is the name of one that comes with wvm, a path such as ./mine, or oci://REGISTRY/NAME:TAG
    #[arg(required = true, value_name = "PACK")]
    packs: Vec<String>,
    /// Use the pack under another name, as for a second service
    #[arg(long = "as", value_name = "NAME")]
    name: Option<String>,
    /// A setting, for each of the packs that has it. A value of `-` is read from standard input
    #[arg(short, long = "set", value_name = "KEY=VALUE", value_parser = pair::<String, String>)]
    settings: Vec<(String, String)>,
}

#[derive(Args)]
pub struct Add {
    #[command(flatten)]
    choice: Choice,
    /// The hosts that they are for: labels, a name or `*`
    #[arg(long, value_name = "SELECTOR")]
    on: Option<String>,
    /// Have them only record what they would do; `-s shadow=false` ends that
    #[arg(long)]
    shadow: bool,
    /// The fleet's folder
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Allow {
    #[command(flatten)]
    choice: Choice,
    /// What this host is to the packs, such as `balancer`, if it is not one that they watch
    #[arg(long)]
    part: Option<String>,
    /// Take away all that was allowed for them
    #[arg(long, conflicts_with = "settings")]
    remove: bool,
    /// Print the files, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// The host's file
    #[arg(long, default_value = PACKAGED_CONFIG, value_name = "FILE")]
    config: PathBuf,
    /// The user that the daemon runs as
    #[arg(long, default_value = "wvm")]
    user: String,
    #[command(flatten)]
    output: Output,
}

/// One use of a pack.
struct Chosen {
    pack: Pack,
    name: String,
}

/// Who gives a setting.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Fleet,
    Host,
}

fn settings_of(pack: &Pack, side: Side) -> &Settings {
    if side == Side::Fleet { &pack.settings } else { &pack.host_settings }
}

impl Choice {
    /// The packs, and the settings that are given. Each of those must be this side's in one of the packs.
    fn read(&self, side: Side) -> Result<(Vec<Chosen>, Object)> {
        ensure!(self.name.is_none() || self.packs.len() == 1, "--as names one pack: give the others by themselves");
        let choose = |what: &String| {
            let pack = Pack::find(what)?;
            let name = self.name.clone().unwrap_or_else(|| pack.name.clone());
            pack::check_name(&name).map_err(anyhow::Error::msg)?;
            Ok(Chosen { pack, name })
        };
        let chosen = self.packs.iter().map(choose).collect::<Result<Vec<_>>>()?;
        let keys =
            |side| Vec::from_iter(chosen.iter().flat_map(|it| settings_of(&it.pack, side).iter().map(|(key, _)| key)));
        let mut given = Object::new();
        for (key, value) in &self.settings {
            match side {
                _ if keys(side).contains(&key) => {}
                Side::Fleet if keys(Side::Host).contains(&key) => {
                    bail!("`{key}` is each host's own setting: give it there, to `wvm pack allow`")
                }
                Side::Host if keys(Side::Fleet).contains(&key) => {
                    bail!("`{key}` is a setting for the whole fleet: give it to `wvm pack add`")
                }
                _ => bail!("there is no setting `{key}`: {}", hint(key, keys(side))),
            }
            let mut value = value.clone();
            if value == "-" {
                eprint!("{key}: ");
                value = std::io::stdin().lock().lines().next().transpose()?.unwrap_or_default();
            }
            given.insert(key.clone(), value.trim().into());
        }
        Ok((chosen, given))
    }
}

fn describe(pack: &Pack) -> Value {
    json!({
        "name": pack.name,
        "description": pack.description,
        "settings": pack.settings,
        "host_settings": pack.host_settings,
        "parts": Vec::from_iter(pack.parts()),
    })
}

fn print_settings(title: &str, settings: &Settings) {
    println!("\n{}", paint::bold(title));
    let row = |(name, setting): (&String, &pack::Setting)| {
        let default = setting.default().map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned));
        [name.clone(), default.unwrap_or("(required)".into()), setting.description().into()].map(|it| printable(&it))
    };
    paint::table(["SETTING", "DEFAULT", "MEANING"], settings.iter().map(row));
}

fn print_suggestion(Suggestion { pack, name, why, settings, missing }: &Suggestion) {
    let what = if name == pack { pack.clone() } else { format!("{pack} --as {name}") };
    let quoted = |value: &str| if value.contains('[') { format!("'{value}'") } else { value.to_owned() };
    let found = settings.iter().map(|(key, value)| format!(" -s {key}={}", quoted(value)));
    let flags: String = found.chain(missing.iter().map(|key| format!(" -s {key}=-"))).collect();
    println!("{}: {}", paint::bold(name), printable(why));
    println!("  on this host:        sudo wvm pack allow {what}{}", printable(&flags));
    println!("  in a fleet's folder: wvm pack add {what} --on SELECTOR\n");
}

impl Packs {
    pub(super) fn main(self) -> Result<Exit> {
        match self {
            Self::Ls(output) => {
                let packs = Pack::built_in()?;
                output.show(&json!({"packs": Vec::from_iter(packs.iter().map(describe))}), |_| {
                    paint::table(
                        ["PACK", "WHAT IT DOES"],
                        packs.iter().map(|it| [it.name.clone(), it.description.clone()]),
                    );
                })
            }
            Self::Show { pack, output } => {
                let pack = Pack::find(&pack)?;
                let mut shown = describe(&pack);
                shown["page"] = pack.page().into();
                let mut of_hosts = vec![("On each host, with `wvm pack allow`".to_owned(), pack.host_file(None)?.1)];
                for part in pack.parts() {
                    let title = format!("On each {part}, with `wvm pack allow --part {part}`");
                    of_hosts.push((title, pack.host_file(Some(part))?.1));
                }
                output.show(&shown, |_| {
                    pack.page().lines().for_each(|line| println!("{}", printable(line)));
                    print_settings("For the fleet, with `wvm pack add`", &pack.settings);
                    for (title, settings) in &of_hosts {
                        print_settings(title, settings);
                    }
                })
            }
            Self::Suggest(output) => {
                let suggestions = suggest(&Pack::built_in()?)?;
                output.show(&json!({"suggestions": suggestions}), |_| {
                    suggestions.iter().for_each(print_suggestion);
                    println!("`wvm pack ls` also has packs for services and jobs of your own.");
                })
            }
            Self::Allow(allow) => allow.main(),
            Self::Add(add) => add.main(),
        }
    }
}

impl Add {
    fn main(self) -> Result<Exit> {
        let (chosen, mut given) = self.choice.read(Side::Fleet)?;
        given.extend(self.on.map(|on| ("on".into(), on.into())));
        given.extend(self.shadow.then(|| ("shadow".into(), true.into())));
        let dirs = Vec::from_iter(chosen.iter().map(|it| self.dir.join(&it.name)));
        // All are checked before any is written.
        let settings = chosen.iter().zip(&dirs).map(|(it, dir)| it.pack.prepare(dir, &given));
        let settings = settings.collect::<Result<Vec<_>>>()?;
        for ((it, dir), settings) in chosen.iter().zip(&dirs).zip(&settings) {
            it.pack.add(dir, settings)?;
        }
        self.output.show(&json!({"paths": dirs}), |_| {
            for (it, dir) in chosen.iter().zip(&dirs) {
                println!("Added {}. Its settings are in {}.", it.name, dir.join(SETTINGS_FILE).display());
                for part in it.pack.parts() {
                    println!("Each {part} must allow it too, with `--part {part}`.");
                }
            }
            println!(
                "Run `sudo wvm pack allow` for it on each of its hosts, and then:\n\n  wvm apply {}",
                self.dir.display()
            );
        })
    }
}

impl Allow {
    fn main(self) -> Result<Exit> {
        let (chosen, given) = self.choice.read(Side::Host)?;
        let daemon = Daemon { config: &self.config, user: &self.user, part: self.part.as_deref() };
        let files = chosen.iter().map(|it| it.pack.host_file(daemon.part)).collect::<Result<Vec<_>>>()?;
        if let Some(key) = given.keys().find(|key| files.iter().all(|(_, settings)| settings.get(key).is_none())) {
            bail!("`{key}` is a setting of another part: `wvm pack show` says which host is given it");
        }
        let mut changes = Vec::new();
        for Chosen { pack, name } in &chosen {
            changes.extend(if self.remove {
                daemon.disallow(pack, name)?
            } else {
                daemon.allow(pack, name, &given)?
            });
        }
        let is_packaged = self.config == Path::new(PACKAGED_CONFIG);
        if !self.dry_run {
            daemon.apply(&changes)?;
            if is_packaged {
                host::reload()?;
            }
        }
        let text_of =
            |change: &Change| change.text.clone().map(|text| if change.is_secret { "(secret)".into() } else { text });
        let files = Vec::from_iter(changes.iter().map(|change| json!({"path": change.path, "text": text_of(change)})));
        self.output.show(&json!({"dry_run": self.dry_run, "files": files}), |_| {
            for change in &changes {
                match (text_of(change), self.dry_run) {
                    (Some(text), true) => {
                        println!("{}", paint::bold(change.path.display()));
                        text.lines().for_each(|line| println!("  {}", printable(line)));
                    }
                    (Some(_), false) => println!("Wrote {}", change.path.display()),
                    (None, true) => println!("Would remove {}", change.path.display()),
                    (None, false) => println!("Removed {}", change.path.display()),
                }
            }
            if !self.dry_run && !is_packaged {
                println!(
                    "Send the daemon SIGHUP, so that it reads its file for {}.",
                    join(chosen.iter().map(|it| &it.name), ", ")
                );
            }
        })
    }
}
