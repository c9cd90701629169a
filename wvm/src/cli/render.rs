//! A run, for people. All that a host or a junction wrote goes through `printable`.

use anstream::println;
use serde_json::Value;
use wvm_types::{
    Outcome,
    text::{clip, join, printable},
};
use wvm_worklet::{CallResult, Citation, ControlStep, Record, Report, Residence, Status};

use super::{
    outputs::is_noise,
    paint::{self, bold, caution, dim, verdict},
};

const LINES_SHOWN: usize = 20;

pub fn heading(run: &Report) {
    let dry = if run.dry_run { caution(" (dry run)") } else { String::new() };
    println!(
        "{}{dry}  run {}  {}",
        bold(&run.name),
        run.id,
        dim(format_args!("from {}, signed by {}", run.origin, run.signer))
    );
    run.parent.iter().for_each(|parent| println!("  {}", dim(format_args!("a child of run {parent}"))));
    if !run.witnesses.is_empty() {
        println!("  {}", dim(format_args!("witnessed by {}", join(&run.witnesses, ", "))));
    }
    if let Some(rerun) = &run.rerun {
        println!("  {}", dim(printable(&format!("a rerun of {}, from step {}", rerun.of, rerun.from))));
    }
    if let Some(cause) = &run.cause {
        let seen =
            cause.event.data["error"].as_str().map(|error| format!(": {}", clip(error, 200))).unwrap_or_default();
        println!(
            "  {}",
            dim(printable(&format!(
                "dispatched by gauge {}, rule {}, for {}{seen}",
                cause.gauge, cause.rule, cause.key
            )))
        );
        let cite = |it: &Citation| {
            printable(&clip(&format!("after {} on {} at {}, id {}", it.kind, it.host, it.time, it.id), 200))
        };
        cause.events.iter().for_each(|event| println!("  {}", dim(cite(event))));
    }
}

fn detail(label: &str, text: &str) {
    let mut lines = text.lines().map(|line| printable(&clip(line, 600)));
    println!("      {}{}", dim(label), lines.next().unwrap_or_default());
    lines
        .by_ref()
        .take(LINES_SHOWN)
        .for_each(|line| println!("      {:width$}{line}", "", width = label.chars().count()));
    if let left @ 1.. = lines.count() {
        println!("      {}", dim(format_args!("… {left} more lines, which --json has")));
    }
}

pub fn record(record: &Record) {
    let host = record.host.as_ref().map_or("-", |host| host.as_str());
    let colour = |text: String| match record.outcome {
        Outcome::Skipped | Outcome::Undone => caution(text),
        outcome => verdict(!outcome.is_failure(), text),
    };
    let mark = match record.outcome {
        Outcome::Ok => '✓',
        Outcome::Undone => '↩',
        Outcome::Skipped => '-',
        _ => '✗',
    };
    let step = if record.undo { format!("undo {}", record.step) } else { record.step.clone() };
    let host = if record.control == Some(ControlStep::Approval) { "(approval)" } else { host };
    let count = |count: u32, above: u32, of: &str| (count > above).then(|| format!(", {count} {of}"));
    let resident = record.resident.map(|residence| match residence {
        Residence::Left => ", left a resident".to_owned(),
        Residence::Woken => ", woke its resident".to_owned(),
        Residence::Moved => ", followed its resident".to_owned(),
        Residence::Ended => ", as a resident".to_owned(),
    });
    let attempts =
        [resident, count(record.rounds, 1, "rounds"), count(record.attempts, record.rounds.max(1), "attempts")];
    let attempts: String = attempts.into_iter().flatten().collect();
    let took = dim(format_args!("{}{attempts}", paint::span(record.ended.since(record.started))));
    println!(
        "  {} {step:<14} {host:<14} {} {took}",
        colour(mark.to_string()),
        colour(format!("{:<7}", record.outcome.to_string()))
    );
    for call in record.calls.iter() {
        let times = if call.count > 1 { format!(" ({} times)", call.count) } else { String::new() };
        match call.result {
            CallResult::Withheld => detail("would change: ", &format!("{}{times}", call.capability)),
            CallResult::Unfinished if call.changed() => {
                detail("may have changed: ", &format!("{}{times}", call.capability))
            }
            CallResult::Done if call.changed() => detail("changed: ", &format!("{}{times}", call.capability)),
            _ => {}
        }
    }
    let editor = record.output["by"].as_str().filter(|_| record.control == Some(ControlStep::Reroute));
    record.edits.iter().for_each(|edit| detail("edit: ", &edit.to_string()));
    editor.iter().for_each(|editor| detail("by: ", editor));
    record.children.iter().for_each(|child| detail("child: ", &format!("run {child}")));
    record.error.iter().for_each(|error| detail("error: ", error));
    if record.is_unaccounted {
        detail("note: ", "it may have changed its host, and how that ended is unknown");
    }
    record.notes.iter().for_each(|note| detail("note: ", note));
    if !record.logs.is_empty() {
        detail("log: ", &record.logs.join("\n"));
    }
    let was_withheld = record.calls.withheld();
    // The answer of a lone adapter call has fields that say nothing here.
    let is_telling = |(key, value): &(&String, &Value)| {
        !is_noise(key, value) && !matches!(key.as_str(), "error" | "bytes" | "removed")
    };
    let output = match &record.output {
        Value::Null => String::new(),
        _ if matches!(record.control, Some(ControlStep::Takeover | ControlStep::Restart | ControlStep::Program)) => {
            String::new()
        }
        _ if editor.is_some() || !record.children.is_empty() => String::new(),
        Value::Object(fields) => {
            let is_answer = record.calls.iter().count() == 1;
            join(
                fields
                    .iter()
                    .filter(|field| {
                        (!is_answer || is_telling(field)) && field.1.as_object().is_none_or(|it| !it.is_empty())
                    })
                    .map(|(key, value)| format!("{key}={value}")),
                " ",
            )
        }
        other => other.to_string(),
    };
    if !output.is_empty() && !was_withheld {
        detail("output: ", &if record.outcome.is_failure() { output } else { clip(&output, 200) });
    }
}

pub fn waiting(run: &Report) {
    if let (Some(awaited), Some(step), Some(custodian)) = (&run.waiting_for, &run.step, &run.custodian) {
        println!("  {} {step:<14} {custodian:<14} {} for {}", caution('…'), caution(run.status), printable(awaited));
    }
}

/// Says so if a run succeeded although some visits failed, or although its dry run did not get to the program's end.
pub fn passed_over(run: &Report) -> Option<String> {
    let is_cut_short = |last: &Record| last.control == Some(ControlStep::Program) && last.outcome == Outcome::Skipped;
    if run.status == Status::Succeeded && run.trail.last().is_some_and(is_cut_short) {
        return Some("the program stopped early, so the rest of its route was not tried: see the note above".into());
    }
    let visits = || {
        run.trail.iter().filter(|record| !matches!(record.control, Some(ControlStep::Reroute | ControlStep::Program)))
    };
    let failed = visits().filter(|record| record.outcome.is_failure()).count();
    (run.status == Status::Succeeded && failed > 0)
        .then(|| format!("{failed} of its {} visits failed", visits().count()))
}

pub fn ending(run: &Report) {
    let Some(ended) = run.ended else {
        let place = run.step.iter().zip(&run.custodian).map(|(step, host)| format!(" at step {step}, held by {host}"));
        return println!("{}{}", caution(run.status), join(place, ""));
    };
    println!(
        "{} after {}",
        verdict(run.status == Status::Succeeded, run.status),
        paint::span(ended.since(run.launched))
    );
    passed_over(run).iter().for_each(|note| println!("  {}", caution(note)));
    if let Some(error) = &run.error {
        println!("  why: {}", printable(&clip(error.lines().next().unwrap_or_default(), 600)));
    }
    for left in &run.remains_changed {
        let changes = printable(&join(&left.changes, ", "));
        println!("  {} {} on {} ({changes}), because {}", caution("remains changed:"), left.step, left.host, left.why);
    }
    if !run.not_run.is_empty() {
        let steps = run.not_run.iter().map(|it| {
            if it.hosts.is_empty() { it.step.clone() } else { format!("{} on {}", it.step, join(&it.hosts, ", ")) }
        });
        println!("  not run: {}", join(steps, "; "));
    }
    if !run.output.is_null() {
        println!("  output: {}", printable(&clip(&run.output.to_string(), 400)));
    }
    if run.state.as_object().is_some_and(|state| !state.is_empty()) {
        println!("  state: {}", printable(&clip(&run.state.to_string(), 400)));
    }
}

pub fn report(run: &Report) {
    heading(run);
    run.trail.iter().for_each(record);
    waiting(run);
    ending(run);
}
