//! `[secrets]`: values that a host's adapters use, and that nothing which they answer may contain.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use wvm_types::{Fault, Name, Problems, limits, text::hint};

use crate::Answer;

const REFERENCE: &str = "${secret.";
/// A shorter one would be found in innocent text, and blanking it there would give it away.
const SHORTEST: usize = 8;
/// What stands on each side of a cut in a long text.
const CUT: &str = "…";

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum SecretSource {
    /// Relative to the host's file, or with `$CREDENTIALS_DIRECTORY/` before it to the credentials of the systemd unit.
    File(PathBuf),
    /// A variable of the daemon's environment.
    Env(String),
}

#[derive(Clone, Default)]
pub struct Secrets(BTreeMap<Name, String>);

fn variable(name: &str) -> Result<String, String> {
    std::env::var(name).map_err(|_| format!("the variable {name} is not set"))
}

fn locate(path: &Path, base: &Path) -> Result<PathBuf, String> {
    Ok(match path.strip_prefix("$CREDENTIALS_DIRECTORY") {
        Ok(rest) => Path::new(&variable("CREDENTIALS_DIRECTORY")?).join(rest),
        Err(_) => base.join(path),
    })
}

/// Writes each reference to a secret in the one way that is looked for.
fn tighten(text: &str) -> String {
    text.replace("${ secret.", REFERENCE)
}

impl SecretSource {
    /// The file that holds it, if one does.
    pub fn file(&self, base: &Path) -> Option<PathBuf> {
        if let Self::File(path) = self { locate(path, base).ok() } else { None }
    }

    fn read(&self, base: &Path) -> Result<String, String> {
        let text = match self {
            Self::Env(name) => variable(name)?,
            Self::File(path) => {
                let path = locate(path, base)?;
                let read = std::fs::File::open(&path)
                    .and_then(|file| std::io::read_to_string(std::io::Read::take(file, limits::CAPTURE_BYTES as u64)));
                read.map_err(|why| format!("cannot read {}: {why}", path.display()))?
            }
        };
        let secret = text.trim_start_matches('\u{feff}').trim();
        match secret.len() {
            SHORTEST..=limits::SECRET_BYTES => Ok(secret.into()),
            _ => Err(format!("a secret has from {SHORTEST} bytes to {}", limits::size(limits::SECRET_BYTES))),
        }
    }
}

impl Secrets {
    pub fn read(sources: &BTreeMap<Name, SecretSource>, base: &Path, problems: &mut Problems) -> Self {
        let read = |(name, it): (&Name, &SecretSource)| {
            (name.clone(), problems.take(format!("secrets/{name}"), it.read(base)).unwrap_or_default())
        };
        Self(sources.iter().map(read).collect())
    }

    /// The names of the secrets that a text refers to.
    pub fn named_in(text: &str) -> Vec<String> {
        let name = |piece: &str| piece.split('}').next().unwrap_or_default().trim().to_owned();
        tighten(text).split(REFERENCE).skip(1).map(name).collect()
    }

    /// A stand-in for each secret that a text refers to, for checking a file away from its hosts.
    pub fn stand_ins(text: &str) -> Self {
        Self(Self::named_in(text).iter().filter_map(|name| Some((name.parse().ok()?, "stand-in".into()))).collect())
    }

    /// Puts each secret in the place of its `${secret.NAME}`.
    pub(crate) fn fill<'a>(&self, texts: impl IntoIterator<Item = &'a mut String>) -> Result<(), String> {
        for text in texts {
            let spaced = tighten(text);
            let mut pieces = spaced.split(REFERENCE);
            *text = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                let (name, rest) = piece.split_once('}').ok_or("a `${secret.` is never closed")?;
                let secret = self
                    .0
                    .get(name.trim())
                    .ok_or_else(|| format!("there is no secret `{name}`: {}", hint(name, self.0.keys())))?;
                text.extend([secret, rest]);
            }
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Blanks each secret as it stands, as JSON has it and as a URL does, and whatever a cut has left of it.
    fn blank(&self, text: &mut String) {
        for (name, secret) in &self.0 {
            let (mark, json) = (format!("[secret {name}]"), Value::from(secret.as_str()).to_string());
            let encoded = percent_encoding::utf8_percent_encode(secret, percent_encoding::NON_ALPHANUMERIC).to_string();
            for form in [secret, &json[1..json.len() - 1], &encoded] {
                if text.contains(form) {
                    *text = text.replace(form, &mark);
                }
            }
            let pieces: Vec<String> = text.split(CUT).map(|piece| blank_ends(piece, secret, &mark)).collect();
            *text = pieces.join(CUT);
        }
    }

    pub(crate) fn blank_all(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.blank(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.blank_all(item)),
            Value::Object(fields) => {
                for (mut key, mut field) in std::mem::take(fields) {
                    self.blank(&mut key);
                    self.blank_all(&mut field);
                    fields.insert(key, field);
                }
            }
            _ => {}
        }
    }

    pub(crate) fn withhold(&self, mut answer: Result<Answer, Fault>) -> Result<Answer, Fault> {
        match &mut answer {
            Ok(answer) => self.blank_all(&mut answer.value),
            Err(Fault::Denied(why) | Fault::Failed(why) | Fault::Timeout(why)) => self.blank(why),
        }
        answer
    }
}

/// Puts `mark` in the place of the secret's end where `piece` begins with it, and of its start where it ends with it.
fn blank_ends(piece: &str, secret: &str, mark: &str) -> String {
    let lengths = || (SHORTEST..secret.len()).rev();
    let piece = match lengths().find_map(|length| piece.strip_prefix(secret.get(secret.len() - length..)?)) {
        Some(rest) => format!("{mark}{rest}"),
        None => piece.to_owned(),
    };
    match lengths().find_map(|length| piece.strip_suffix(secret.get(..length)?)) {
        Some(kept) => format!("{kept}{mark}"),
        None => piece,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_a_cut_has_split_is_blanked_on_both_sides() {
        let secrets = Secrets([("token".parse().unwrap(), "0123456789abcdefghijkl".into())].into());
        let mut text = "a 0123456789…[5 bytes left out]…bcdefghijkl z".to_owned();
        secrets.blank(&mut text);
        assert_eq!(text, "a [secret token]…[5 bytes left out]…[secret token] z");
    }
}
