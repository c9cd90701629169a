//! Reads the text of a TOML file, and points at the line of each mistake in it.

use std::{fmt::Display, ops::Range};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::{Deserialize as _, de::DeserializeOwned};
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer, ValueDeserializer},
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

    /// The path and the message of each, for what has no TOML file to show them in.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().take(MISTAKES_SHOWN).map(|(path, message)| (path.as_str(), message.as_str()))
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

#[derive(Clone)]
pub struct Source {
    pub name: String,
    pub text: String,
}

type Mistake = (Range<usize>, String);

impl Source {
    /// Reads the file as a `T` and passes that to `check`, reporting as many mistakes as can be told apart.
    pub fn load<T: DeserializeOwned, U>(&self, check: impl FnOnce(T) -> Result<U, Problems>) -> Result<U, Diagnostics> {
        Self::load_merged(std::slice::from_ref(self), |_| false, check)
    }

    /// The same for several files that make one document. Their tables are merged and their top-level lists are joined.
    /// Any other value that two of them give must be the same, as must a table at a path for which `is_one_thing` holds.
    pub fn load_merged<T: DeserializeOwned, U>(
        sources: &[Self],
        is_one_thing: fn(&[&str]) -> bool,
        check: impl FnOnce(T) -> Result<U, Problems>,
    ) -> Result<U, Diagnostics> {
        // With as many spaces before it as the earlier files have bytes, each file has places of its own.
        let padded = Vec::from_iter(starts(sources).map(|(start, source)| " ".repeat(start) + &source.text));
        let mut whole = DeTable::default();
        let mut conflicts = Vec::new();
        for text in &padded {
            let table = DeTable::parse(text).map_err(|error| render(sources, &[mistake(&error)]))?;
            merge(&mut whole, table.into_inner(), &[], is_one_thing, &mut conflicts);
        }
        if !conflicts.is_empty() {
            let explain = |Conflict { path, first, second }| {
                let [first, later] = [first, second.start].map(|place| &source_at(sources, place).1.name);
                (second, format!("{first} and {later} disagree about `{path}`: give it in only one of them"))
            };
            return Err(render(sources, &Vec::from_iter(conflicts.into_iter().map(explain))));
        }
        let mut root = Spanned::new(0..0, DeValue::Table(whole));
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
        Err(render(sources, &mistakes))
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
}

/// Each file, with the place at which it starts among them all.
fn starts(sources: &[Source]) -> impl Iterator<Item = (usize, &Source)> {
    sources.iter().scan(0, |next, source| Some((std::mem::replace(next, *next + source.text.len() + 1), source)))
}

fn source_at(sources: &[Source], place: usize) -> (usize, &Source) {
    starts(sources).take_while(|(start, _)| *start <= place).last().expect("the first file starts at 0")
}

/// Two values for one key.
struct Conflict {
    path: String,
    first: usize,
    second: Range<usize>,
}

fn merge<'a>(
    whole: &mut DeTable<'a>,
    part: DeTable<'a>,
    above: &[&str],
    is_one_thing: fn(&[&str]) -> bool,
    conflicts: &mut Vec<Conflict>,
) {
    let plain = |value: &Spanned<DeValue<'a>>| toml::Value::deserialize(ValueDeserializer::from(value.clone())).ok();
    for (key, value) in part {
        let Some(known) = whole.get_mut(&key) else {
            whole.insert(key, value);
            continue;
        };
        let path = [above, &[key.get_ref().as_ref()]].concat();
        let conflict = Conflict { path: path.join("."), first: known.span().start, second: key.span() };
        let is_same = plain(known) == plain(&value);
        match (known.get_mut(), value.into_inner()) {
            _ if is_same => {}
            (DeValue::Table(known), DeValue::Table(more)) if !is_one_thing(&path) => {
                merge(known, more, &path, is_one_thing, conflicts);
            }
            (DeValue::Array(known), DeValue::Array(more)) if above.is_empty() => {
                for item in more {
                    known.push(item);
                }
            }
            _ => conflicts.push(conflict),
        }
    }
}

fn render(sources: &[Source], mistakes: &[Mistake]) -> Diagnostics {
    let mut mistakes = mistakes.to_vec();
    mistakes.sort_by_key(|(span, _)| span.start);
    let shown = mistakes.iter().take(MISTAKES_SHOWN).map(|(span, message)| {
        let (start, source) = source_at(sources, span.start);
        let marked = AnnotationKind::Primary.span(span.start - start..span.end - start);
        let line = Snippet::source(&source.text).path(&source.name).annotation(marked);
        Renderer::plain().render(&[Level::ERROR.primary_title(message).element(line)])
    });
    let more = mistakes.len().checked_sub(MISTAKES_SHOWN + 1).map(|rest| format!("… and {} more", rest + 1));
    Diagnostics(text::join(shown.chain(more), "\n\n"))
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
