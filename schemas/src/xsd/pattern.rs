//! XML Schema's regular expressions, in the syntax of the `regex` crate.

use regex::{Regex, RegexBuilder};
use wvm_types::limits;

const NAME_START: &str = r":A-Z_a-z\xC0-\xD6\xD8-\xF6\xF8-\x{2FF}\x{370}-\x{37D}\x{37F}-\x{1FFF}\x{200C}\x{200D}\x{2070}-\x{218F}\x{2C00}-\x{2FEF}\x{3001}-\x{D7FF}\x{F900}-\x{FDCF}\x{FDF0}-\x{FFFD}\x{10000}-\x{EFFFF}";
const NAME_REST: &str = r"\-.0-9\xB7\x{300}-\x{36F}\x{203F}\x{2040}";

/// One that matches a whole text if any of these does.
pub(super) fn compile(patterns: &[&str]) -> Result<Regex, String> {
    let build = |it: &str| RegexBuilder::new(it).size_limit(32 * limits::MIB).build();
    let translate = |pattern: &&str| {
        let translated = translate(pattern)?;
        // Alone first, so that a stray `)` cannot break out of the anchors.
        build(&translated).map(|_| translated).map_err(|why| match why {
            regex::Error::CompiledTooBig(_) => "its count is too large: write `+` or `*`, and give xs:maxLength".into(),
            why => why.to_string().lines().last().unwrap_or_default().to_owned(),
        })
    };
    let each =
        patterns.iter().map(|it| translate(it).map_err(|why| format!("the pattern {it:?} cannot be used: {why}")));
    build(&format!("^(?:{})$", each.collect::<Result<Vec<_>, _>>()?.join("|"))).map_err(|why| why.to_string())
}

fn translate(pattern: &str) -> Result<String, String> {
    let (mut out, mut depth, mut chars) = (String::new(), 0_usize, pattern.chars().peekable());
    while let Some(c) = chars.next() {
        match c {
            '\\' => {
                let escaped = chars.next().ok_or("it ends in `\\`")?;
                let not = if escaped.is_ascii_uppercase() { "^" } else { "" };
                out += &match escaped.to_ascii_lowercase() {
                    'i' => format!("[{not}{NAME_START}]"),
                    'c' => format!("[{not}{NAME_START}{NAME_REST}]"),
                    's' => format!(r"[{not} \t\r\n]"),
                    'w' => format!(r"[{not}[^\p{{P}}\p{{Z}}\p{{C}}]]"),
                    'p' => match chars.by_ref().take_while(|c| *c != '}').skip(1).collect::<String>().as_str() {
                        "IsBasicLatin" => format!(r"[{not}\x00-\x7F]"),
                        "IsLatin-1Supplement" => format!(r"[{not}\x80-\xFF]"),
                        category if category.len() <= 2 => format!(r"\{escaped}{{{category}}}"),
                        block => return Err(format!("the block {block} is not supported: write it as a range")),
                    },
                    _ if r"dDnrt\|.?*+(){}-[]^".contains(escaped) => format!(r"\{escaped}"),
                    _ => return Err(format!("XML Schema has no `\\{escaped}`")),
                };
            }
            // Each class is wrapped in another, since a `^` here negates what is left after a subtraction.
            '[' => {
                depth += 1;
                out += if chars.next_if_eq(&'^').is_some() { "[[^" } else { "[[" };
            }
            '-' if depth > 0 && chars.peek() == Some(&'[') => out += "]--[",
            ']' if depth > 0 => {
                depth -= 1;
                out += "]]";
            }
            '.' if depth == 0 => out += r"[^\r\n]",
            '(' if depth == 0 && chars.peek() == Some(&'?') => return Err("XML Schema has no `(?`".into()),
            '^' | '$' | '&' | '~' => out.extend(['\\', c]),
            _ => out.push(c),
        }
    }
    Ok(out)
}
