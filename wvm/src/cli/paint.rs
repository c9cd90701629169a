//! Colours and tables. Colour is dropped when the output is not a terminal.

use std::fmt::Display;

use anstream::{eprintln, println};
use anstyle::{AnsiColor, Style};
use wvm_protocol::Fate;
use wvm_types::{
    Name, RunId, Span, Time,
    text::{join, printable, some_of},
};

use crate::operator::{Denials, OrderResult};

fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

pub fn bold(text: impl Display) -> String {
    styled(Style::new().bold(), text)
}

pub fn dim(text: impl Display) -> String {
    styled(Style::new().dimmed(), text)
}

pub fn caution(text: impl Display) -> String {
    styled(AnsiColor::Yellow.on_default(), text)
}

pub fn verdict(good: bool, text: impl Display) -> String {
    styled(if good { AnsiColor::Green } else { AnsiColor::Red }.on_default(), text)
}

pub fn warn(text: impl Display) {
    eprintln!("{} {}", caution("warning:"), join(text.to_string().lines().map(printable), "\n         "));
}

pub fn warn_unreachable(hosts: &[Name]) {
    if !hosts.is_empty() {
        warn(format_args!("no answer from {}, so this may be incomplete", join(hosts, ", ")));
    }
}

pub fn warn_denials(found: &Denials) {
    for denial in &found.denials {
        eprintln!(
            "{} {}",
            verdict(false, "problem:"),
            printable(&format!("{}: {}", denial.subject, denial.describe()))
        );
    }
    if !found.unchecked.is_empty() {
        warn(format_args!("{} did not say what would be allowed there", some_of(&found.unchecked)));
    }
}

/// A length of time, as exactly as a person cares.
pub fn span(span: Span) -> String {
    match span.duration().as_secs() {
        0 => format!("{}ms", span.duration().as_millis()),
        1..60 => format!("{:.1}s", span.duration().as_secs_f32()),
        seconds @ 60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

pub fn ago(time: Time) -> String {
    format!("{} ago", span(wvm_fleet::clock::now().since(time)))
}

pub fn table<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    let rows: Vec<[String; N]> =
        std::iter::once(heads.map(str::to_owned)).chain(rows.map(|row| row.map(|cell| printable(&cell)))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80));
    for (index, row) in rows.iter().enumerate() {
        let line = join(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")), "  ");
        println!("{}", if index == 0 { dim(line.trim_end()) } else { line.trim_end().to_owned() });
    }
}

/// Says what came of an order. `next` is added to a result that leaves something to follow.
pub fn order_result(result: &OrderResult, next: &str) {
    result.warnings.iter().for_each(warn);
    let text = printable(&result.text);
    match result.fate {
        Fate::Made | Fate::Pending => println!("{text}{next}"),
        Fate::Refused => println!("{}", verdict(false, text)),
    }
}

pub fn how_to_follow(run: RunId) -> String {
    format!(" To follow it: wvm status {run} --wait")
}
