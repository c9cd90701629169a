//! The tables. Each file has one table's rows, its queries and its writes.

pub mod audit;
pub mod custody;
pub mod dead_letters;
pub mod events;
pub mod gauges;
pub mod incidents;
pub mod launches;
pub mod leases;
pub mod losses;
pub mod members;
pub mod outbox;
pub mod pages;
pub mod runs;
pub mod tuples;

mod bindings;
mod claims;
pub mod journal;
mod parked;
mod records;

use std::str::FromStr;

use anyhow::Result;
use rusqlite::Row;
use serde::de::DeserializeOwned;

/// Reads a column that holds the text of one of our types.
fn parse<T: FromStr<Err = String>>(row: &Row<'_>, column: usize) -> Result<T> {
    row.get_ref(column)?.as_str()?.parse().map_err(anyhow::Error::msg)
}

fn parse_or_null<T: FromStr<Err = String>>(row: &Row<'_>, column: usize) -> Result<Option<T>> {
    row.get_ref(column)?.as_str_or_null()?.map(str::parse).transpose().map_err(anyhow::Error::msg)
}

/// Reads a column of JSON. A column that is NULL is read as JSON's `null`.
fn from_json<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> Result<T> {
    Ok(serde_json::from_str(row.get_ref(column)?.as_str_or_null()?.unwrap_or("null"))?)
}

/// A list in which `instr` can find one whole item, or any if it is given the list of none.
fn between_commas(items: impl IntoIterator<Item: std::fmt::Display>) -> String {
    String::from_iter(items.into_iter().map(|item| format!(",{item}"))) + ","
}
