//! Corrects the CEL library where it gives a wrong value in place of an error.
//!
//! It reads as much of a duration as it can and ignores the rest, keeps a timestamp's offset for its accessors, and
//! writes an infinity as `null` and a duration as nanoseconds.

use std::sync::LazyLock;

use cel::{
    Context, ExecutionError, IdedExpr,
    common::ast::{CallExpr, EntryExpr, Expr},
};
use regex::Regex;
use serde_json::Value;
use wvm_types::Span;

/// No expression can name these functions.
const DURATION_TEXT: &str = "@duration";
const IN_UTC: &str = "@utc";

/// The durations that the CEL specification has, which the library reads whole.
static CEL_DURATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^-?(0|(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?(ns|us|ms|s|m|h))+)$").expect("it is a constant")
});

/// Wraps the argument of each `duration()`, and the result of each `timestamp()`. Says whether there were any.
pub(crate) fn correct(node: &mut IdedExpr) -> bool {
    let wrap = |node: &mut IdedExpr, function: &str| {
        let inner = IdedExpr { id: node.id, expr: std::mem::take(&mut node.expr) };
        node.expr = Expr::Call(CallExpr { func_name: function.into(), target: None, args: vec![inner] });
    };
    let children: Vec<&mut IdedExpr> = match &mut node.expr {
        Expr::Call(call) => call.target.as_deref_mut().into_iter().chain(&mut call.args).collect(),
        Expr::Comprehension(each) => vec![&mut each.iter_range, &mut each.loop_step],
        Expr::Select(select) => vec![&mut select.operand],
        Expr::List(list) => list.elements.iter_mut().collect(),
        Expr::Map(map) => {
            let entries = map.entries.iter_mut().flat_map(|entry| match &mut entry.expr {
                EntryExpr::MapEntry(entry) => vec![&mut entry.key, &mut entry.value],
                EntryExpr::StructField(field) => vec![&mut field.value],
            });
            entries.collect()
        }
        _ => Vec::new(),
    };
    let corrected = children.into_iter().map(correct).filter(|is_corrected| *is_corrected).count();
    match &mut node.expr {
        Expr::Call(call) if call.func_name == "duration" && call.args.len() == 1 => {
            wrap(&mut call.args[0], DURATION_TEXT)
        }
        Expr::Call(call) if call.func_name == "timestamp" => wrap(node, IN_UTC),
        _ => return corrected > 0,
    }
    true
}

/// Adds the functions that [`correct`] has put into an expression.
pub(crate) fn add_functions(context: &mut Context<'_, '_>) -> Result<(), cel::DeclarationError> {
    context.add_function(DURATION_TEXT, |value: cel::Value| match value {
        cel::Value::String(text) => {
            duration_text(&text).map(cel::Value::from).map_err(|why| ExecutionError::function_error("duration", why))
        }
        other => Ok(other),
    })?;
    context.add_function(IN_UTC, |value: cel::Value| match value {
        cel::Value::Timestamp(time) => Ok::<_, ExecutionError>(cel::Value::Timestamp(time.to_utc().fixed_offset())),
        other => Ok(other),
    })
}

/// A duration as the library reads it. It may be written as CEL has it, or as a file's keys take it.
pub(crate) fn duration_text(text: &str) -> Result<String, String> {
    if CEL_DURATION.is_match(text) {
        return Ok(text.into());
    }
    text.parse().map(|span: Span| format!("{}ms", span.as_millis()))
}

pub(crate) fn to_json(value: &cel::Value) -> Result<Value, String> {
    match value {
        cel::Value::Float(number) if !number.is_finite() => {
            Err(format!("it gave {number}, which is no number that JSON has: is something divided by zero?"))
        }
        cel::Value::Duration(length) => {
            let sign = if *length < chrono::Duration::zero() { "-" } else { "" };
            let seconds = format!("{}.{:09}", length.abs().num_seconds(), length.abs().subsec_nanos());
            Ok(format!("{sign}{}s", seconds.trim_end_matches('0').trim_end_matches('.')).into())
        }
        cel::Value::List(items) => items.iter().map(to_json).collect(),
        cel::Value::Map(map) => map.map.iter().map(|(key, value)| Ok((key.to_string(), to_json(value)?))).collect(),
        other => other.json().map_err(|why| why.to_string()),
    }
}
