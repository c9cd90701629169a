//! A run's route as boxes and arrows: the steps as its edits have left them, and how each went on each host.

use std::collections::BTreeMap;

use serde::Serialize;
use wvm_author::chart::{Edge, Stop, chart, describe_target};
use wvm_types::{Name, Outcome, text::join};
use wvm_worklet::{Insertion, Itinerary, ProgramStep, Record, Report, Run};

use super::{Badge, Tone, runs::status_badge};

const HOSTS_NAMED: usize = 3;
const PROGRAM_STEPS_SHOWN: usize = 50;

#[derive(Serialize)]
pub struct RouteBox {
    title: String,
    lines: Vec<Badge>,
    tone: Tone,
    /// They lead to places in the list of boxes.
    edges: Vec<Edge>,
}

/// What one box stands for.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    /// A step of the manifest, a spare that no edit has used, or with the place after the last step the end.
    Planned(usize),
    Inserted(Insertion),
}

fn target(run: &Run, itinerary: &Itinerary, place: usize) -> String {
    match itinerary.hosts.get(&place) {
        Some(hosts) => join(hosts, ", "),
        None => match describe_target(&run.plan.steps[place], &run.plan.steps, &run.params) {
            here if here == "here" => "the same host".into(),
            other => other,
        },
    }
}

/// Where the step that is due will run.
pub fn due_target(run: &Run) -> String {
    let place = run.due_place().filter(|place| !run.plan.steps[*place].is_only_an_approval());
    place.map(|place| target(run, &run.itinerary(), place)).unwrap_or_default()
}

fn result_of(record: &Record) -> (Tone, String) {
    match record.outcome {
        Outcome::Ok => (Tone::Good, "ok".into()),
        Outcome::Skipped => (Tone::Plain, "skipped".into()),
        Outcome::Undone => (Tone::Warn, "undone".into()),
        _ if record.undo => (Tone::Bad, "undo failed".into()),
        failure => (Tone::Bad, failure.to_string()),
    }
}

/// How a step went, by its latest entry for each host. The worst comes first.
fn results(records: &[&Record]) -> Vec<Badge> {
    let visits = records.iter().filter(|record| record.control.is_none());
    let latest = BTreeMap::from_iter(visits.map(|record| (record.host.as_ref(), result_of(record))));
    let mut hosts = BTreeMap::<(Tone, String), Vec<&Name>>::new();
    for (host, result) in latest {
        hosts.entry(result).or_default().extend(host);
    }
    // A guard or an approval that stopped the step counts only if nothing has come after it.
    if let Some(last) = records.last().filter(|last| last.control.is_some() && last.outcome != Outcome::Ok) {
        hosts.entry(result_of(last)).or_default();
    }
    let line = |((tone, result), hosts): ((Tone, String), Vec<&Name>)| match hosts.len() {
        0 => Badge::new(result, tone),
        1..=HOSTS_NAMED => Badge::new(format!("{result} on {}", join(hosts, ", ")), tone),
        count => Badge::new(format!("{result} on {count} hosts"), tone),
    };
    hosts.into_iter().rev().map(line).collect()
}

fn slots(run: &Run, itinerary: &Itinerary) -> Vec<Slot> {
    let end = run.plan.steps.len();
    let mut slots = Vec::new();
    for place in (0..run.plan.main).chain([end]) {
        let before =
            itinerary.inserted.iter().filter(|it| it.before == place || place == end && it.before >= run.plan.main);
        slots.extend(before.copied().map(Slot::Inserted));
        slots.push(Slot::Planned(place));
    }
    let unused = (run.plan.main..end).filter(|spare| itinerary.inserted.iter().all(|it| it.spare != *spare));
    slots.extend(unused.map(Slot::Planned));
    slots
}

/// The first box on the way to a place of the plan, which is a spare if one has been put before it.
fn entrance(slots: &[Slot], place: usize) -> Option<usize> {
    let own = slots.iter().position(|slot| *slot == Slot::Planned(place))?;
    Some(own - slots[..own].iter().rev().take_while(|slot| matches!(slot, Slot::Inserted(_))).count())
}

fn lines(run: &Run, report: &Report, itinerary: &Itinerary, place: usize, records: &[&Record]) -> Vec<Badge> {
    let step = &run.plan.steps[place];
    let on = target(run, itinerary, place);
    let mut lines = results(records);
    if run.due_place() == Some(place) {
        let Badge { text, tone } = status_badge(report.status);
        let text = match run.due_host() {
            _ if run.is_undoing() => format!("undoing, {text}"),
            Some(host) => format!("{text} on {host}"),
            None if step.is_only_an_approval() => text,
            None => format!("{text} · on {on}"),
        };
        lines.insert(0, Badge { text, tone });
    }
    if itinerary.removed.contains(&place) {
        lines.push(Badge::new("taken out by an edit", Tone::Plain));
    } else if lines.is_empty() {
        let approval = if step.approval.is_some() { "needs approval · " } else { "" };
        lines.push(Badge::new(format!("{approval}on {on}"), Tone::Plain));
    }
    if place < run.plan.main && itinerary.hosts.contains_key(&place) {
        lines.push(Badge::new("redirected by an edit", Tone::Plain));
    }
    lines
}

fn end_box(run: &Run) -> RouteBox {
    let Badge { text, tone } = run.verdict().map_or(Badge::new("", Tone::Plain), status_badge);
    let title = if text.is_empty() { "End".into() } else { format!("Ended: {text}") };
    RouteBox { title, lines: Vec::new(), tone, edges: Vec::new() }
}

/// The steps that a route function has asked for so far, in a row. What it will ask for next is not known.
fn program_boxes(run: &Run, report: &Report) -> Vec<RouteBox> {
    let itinerary = run.itinerary();
    let plain = |title: String| RouteBox { title, lines: Vec::new(), tone: Tone::Plain, edges: Vec::new() };
    let steps = Vec::from_iter(run.program_steps());
    let earlier = steps.len().saturating_sub(PROGRAM_STEPS_SHOWN);
    let mut boxes = Vec::from_iter((earlier > 0).then(|| plain(format!("{earlier} earlier steps"))));
    for ProgramStep { place, records } in &steps[earlier..] {
        let step = &run.plan.steps[*place];
        let lines = match records.last() {
            Some(last) if step.is_only_an_approval() && last.outcome == Outcome::Ok => {
                vec![Badge::new("approved", Tone::Good)]
            }
            _ => lines(run, report, &itinerary, *place, records),
        };
        let tone = lines.iter().map(|line| line.tone).max().unwrap_or(Tone::Plain);
        boxes.push(RouteBox { title: step.id.clone(), lines, tone, edges: Vec::new() });
    }
    if run.verdict().is_none() && !run.is_undoing() {
        boxes.push(plain("Yet to be chosen".into()));
    }
    for (index, route_box) in boxes.iter_mut().enumerate() {
        route_box.edges.push(Edge { to: index + 1, label: String::new(), is_detour: false });
    }
    boxes.push(end_box(run));
    boxes
}

pub fn boxes(run: &Run, report: &Report) -> Vec<RouteBox> {
    if run.plan.is_program() {
        return program_boxes(run, report);
    }
    let itinerary = run.itinerary();
    let slots = slots(run, &itinerary);
    let stops = chart(&run.plan, &run.params);
    let mut records = BTreeMap::<&str, Vec<&Record>>::new();
    for record in run.visits() {
        records.entry(&record.step).or_default().push(record);
    }

    let describe = |(index, slot): (usize, &Slot)| {
        let (Slot::Planned(place) | Slot::Inserted(Insertion { spare: place, .. })) = *slot;
        let Some(Stop { id, spare, edges, .. }) = stops.get(place) else { return end_box(run) };
        let mut lines = lines(run, report, &itinerary, place, records.get(id.as_str()).map_or(&[], Vec::as_slice));
        let tone = lines.iter().map(|line| line.tone).max().unwrap_or(Tone::Plain);
        let edges = match slot {
            Slot::Inserted(_) => {
                lines.push(Badge::new("put in by an edit", Tone::Plain));
                vec![Edge { to: index + 1, label: String::new(), is_detour: false }]
            }
            Slot::Planned(_) if *spare => {
                lines.push(Badge::new("a spare step", Tone::Plain));
                Vec::new()
            }
            Slot::Planned(_) => {
                let moved =
                    |edge: &Edge| Some(Edge { to: entrance(&slots, edge.to)?, label: edge.label.clone(), ..*edge });
                edges.iter().filter_map(moved).collect()
            }
        };
        RouteBox { title: id.clone(), lines, tone, edges }
    };
    slots.iter().enumerate().map(describe).collect()
}
