//! Reads the text of a TOML file, and points at the line of each mistake in it.

use std::{fmt::Display, ops::Range};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use crate::text;

const MISTAKES_SHOWN: usize = 20;

/// Mistakes in a document, each at a path of keys and indices such as `step/1/jacket/when`.
#[derive(Debug, Default)]
pub struct Problems(Vec<(String, String)>);

impl Problems {
    pub fn add(&mut self, path: impl Display, message: impl Display) {
        self.0.push((path.to_string(), message.to_string()));
    }

    /// The value, or nothing if it is a mistake, which is then noted.
    pub fn take<T>(&mut self, path: impl Display, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|message| self.add(path, message)).ok()
    }

    /// Notes each mistake that was made, of a table of whether it was, its path and what to say.
    pub fn add_if<P: Display, M: Display>(&mut self, mistakes: impl IntoIterator<Item = (bool, P, M)>) {
        mistakes.into_iter().filter(|(is_made, ..)| *is_made).for_each(|(_, path, message)| self.add(path, message));
    }

    /// Notes a `version` key that this release does not know.
    pub fn check_version(&mut self, version: Option<u32>) {
        if let Some(version) = version.filter(|version| *version != 1) {
            self.add("version", format!("this wvm reads version 1, not {version}: upgrade wvm, or correct the number"));
        }
    }

    /// The value, provided that nothing was noted.
    pub fn finish<T>(self, value: T) -> Result<T, Self> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }
}

impl Display for Problems {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let lines = self.0.iter().take(MISTAKES_SHOWN).map(|(path, message)| format!("{path}: {message}"));
        f.write_str(&text::join(lines, "; "))
    }
}

/// Mistakes laid out for a person, each under its line of source.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Diagnostics(String);

pub struct Source {
    pub name: String,
    pub text: String,
}

type Mistake = (Range<usize>, String);

impl Source {
    /// Reads the file as a `T` and passes that to `check`, reporting as many mistakes as can be told apart.
    pub fn load<T: DeserializeOwned, U>(&self, check: impl FnOnce(T) -> Result<U, Problems>) -> Result<U, Diagnostics> {
        let table = DeTable::parse(&self.text).map_err(|error| self.render(&[mistake(&error)]))?;
        let mut root = Spanned::new(0..0, DeValue::Table(table.into_inner()));
        let mut mistakes = Vec::new();
        while let (DeValue::Table(table), true) = (root.get_ref(), mistakes.len() < MISTAKES_SHOWN) {
            let error = match T::deserialize(Deserializer::from(Spanned::new(0..0, table.clone()))) {
                Ok(raw) => {
                    match check(raw) {
                        Ok(value) if mistakes.is_empty() => return Ok(value),
                        Ok(_) => {}
                        Err(found) => mistakes.extend(found.0.into_iter().map(|(at, why)| (locate(&root, &at), why))),
                    }
                    break;
                }
                Err(error) => error,
            };
            let (span, message) = mistake(&error);
            let Some((kind, word, known)) = unknown_word(&message) else {
                mistakes.push((span, message.replace("missing field", "missing key")));
                break;
            };
            mistakes.push((span.clone(), format!("unknown {kind} `{word}`: {}", text::hint(word, &known))));
            // Reading on as if the key were right finds the file's other mistakes.
            if !correct_key(root.get_mut(), &span, text::nearest(word, known)) {
                break;
            }
        }
        Err(self.render(&mistakes))
    }

    /// Each of these as one line that starts with its place in the file. They are for what is allowed, and probably
    /// not meant.
    pub fn warnings(&self, problems: Problems) -> Vec<String> {
        let Ok(table) = DeTable::parse(&self.text) else { return Vec::new() };
        let root = Spanned::new(0..0, DeValue::Table(table.into_inner()));
        let place = |(path, message): (String, String)| {
            let before = &self.text[..locate(&root, &path).start];
            format!("{}:{}: {message}", self.name, before.matches('\n').count() + 1)
        };
        problems.0.into_iter().take(MISTAKES_SHOWN).map(place).collect()
    }

    fn render(&self, mistakes: &[Mistake]) -> Diagnostics {
        let mut mistakes = mistakes.to_vec();
        mistakes.sort_by_key(|(span, _)| span.start);
        let shown = mistakes.iter().take(MISTAKES_SHOWN).map(|(span, message)| {
            let line =
                Snippet::source(&self.text).path(&self.name).annotation(AnnotationKind::Primary.span(span.clone()));
            Renderer::plain().render(&[Level::ERROR.primary_title(message).element(line)])
        });
        let more = mistakes.len().checked_sub(MISTAKES_SHOWN + 1).map(|rest| format!("… and {} more", rest + 1));
        Diagnostics(text::join(shown.chain(more), "\n\n"))
    }
}

fn mistake(error: &toml::de::Error) -> Mistake {
    (error.span().unwrap_or(0..0), error.message().to_owned())
}

/// Takes apart serde's "unknown field `a`, expected one of `b`, `c`".
fn unknown_word(message: &str) -> Option<(&'static str, &str, Vec<&str>)> {
    let kind = match message.split_once(" `")?.0 {
        "unknown field" => "key",
        "unknown variant" => "value",
        _ => return None,
    };
    let mut words = message.split('`').skip(1).step_by(2);
    Some((kind, words.next()?, words.collect()))
}

/// Renames the key at `span` to what was `meant`, or else drops it. False if no key is there.
fn correct_key(value: &mut DeValue<'_>, span: &Range<usize>, meant: Option<&str>) -> bool {
    match value {
        DeValue::Table(table) => {
            let Some(key) = table.keys().find(|key| key.span() == *span).cloned() else {
                return table.iter_mut().any(|(_, value)| correct_key(value.get_mut(), span, meant));
            };
            if let (Some(value), Some(meant)) = (table.remove(&key), meant) {
                table.entry(Spanned::new(span.clone(), meant.to_owned().into())).or_insert(value);
            }
            true
        }
        DeValue::Array(items) => items.iter_mut().any(|item| correct_key(item.get_mut(), span, meant)),
        _ => false,
    }
}

/// The place of the deepest part of `path` that the file has.
fn locate(root: &Spanned<DeValue<'_>>, path: &str) -> Range<usize> {
    let mut place = root;
    for part in path.split('/') {
        let by_index = || place.get_ref().get(part.parse::<usize>().ok()?);
        match place.get_ref().get(part).or_else(by_index) {
            Some(inner) => place = inner,
            None => break,
        }
    }
    place.span()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Span;

    #[derive(Debug, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        name: String,
        timeout: Option<Span>,
    }

    fn load(text: &str) -> Result<Option<Span>, String> {
        let check = |file: File| {
            let mut problems = Problems::default();
            if file.name.is_empty() {
                problems.add("name", "the name is empty");
            }
            problems.finish(file.timeout)
        };
        Source { name: "f.toml".into(), text: text.into() }.load(check).map_err(|error| error.to_string())
    }

    #[test]
    fn every_mistake_is_shown_at_its_line() {
        let shown = load("nmae = \"\"\n\ntimout = \"1s\"\n").unwrap_err();
        for part in ["did you mean `name`?", "the name is empty", "f.toml:1:8", "did you mean `timeout`?", "f.toml:3:1"]
        {
            assert!(shown.contains(part), "{part} is missing from:\n{shown}");
        }
    }

    #[test]
    fn a_number_without_a_unit_is_not_guessed_at() {
        assert!(load("name = \"a\"\ntimeout = 30").unwrap_err().contains("a duration with its unit"));
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        assert_eq!(load("\u{feff}name = \"a\"\r\ntimeout = \"5 min\"\r\n"), Ok(Some(Span::minutes(5))));
    }
}
