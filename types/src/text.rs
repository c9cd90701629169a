//! Helpers for the wording of messages.

use std::{error::Error, fmt::Display};

/// `text`, cut to at most `bytes` with a mark where it was cut.
pub fn clip(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(bytes.saturating_sub('…'.len_utf8()))])
}

/// `text` with whatever could steer a terminal or forge a log line written as an escape.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The innermost error is the one that says what happened.
pub fn cause(error: &(dyn Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string();
    // This is how rustls says that the other process has gone.
    if innermost.contains("close_notify") { "the connection was lost".to_owned() } else { innermost }
}

pub fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// The first few of a list, and how many more there are.
pub fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown = join(items.by_ref().take(SHOWN), ", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// The one of `known` that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = clip(word, 128).to_lowercase();
    let likeness = |other: &str| {
        let other = &other.to_lowercase();
        strsim::normalized_damerau_levenshtein(&word, other).max(strsim::jaro_winkler(&word, other) - 0.2)
    };
    let scored = known.into_iter().map(|other| (likeness(other), other));
    scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, other)| other)
}

/// The end of a message about an unknown `word`: what was probably meant, or else what there is.
pub fn hint<T: AsRef<str>>(word: &str, known: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 16;
    let known: Vec<T> = known.into_iter().collect();
    let words = || known.iter().map(AsRef::as_ref);
    match nearest(word, words()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if known.is_empty() => "there are none".to_owned(),
        None => {
            let more = if known.len() > SHOWN { ", …" } else { "" };
            format!("choose from {}{more}", join(words().take(SHOWN).map(|word| format!("`{word}`")), ", "))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_keeps_characters_whole() {
        assert_eq!(clip("ééééé", 8), "éé…");
        assert_eq!(clip("short", 5), "short");
    }

    #[test]
    fn escapes_cannot_reach_a_terminal() {
        assert_eq!(printable("é\u{1b}[2J\r\n\u{202e}"), "é\\u{1b}[2J\\r\\n\\u{202e}");
    }

    #[test]
    fn a_hint_names_a_near_word_or_lists_them_all() {
        assert_eq!(hint("timout", ["retry", "timeout"]), "did you mean `timeout`?");
        assert_eq!(hint("retries", ["retry", "timeout"]), "did you mean `retry`?");
        assert_eq!(hint("banana", ["retry", "timeout"]), "choose from `retry`, `timeout`");
    }
}
