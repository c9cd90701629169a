//! An incident is one episode of trouble, from its first sign to its end.
//!
//! A host that learns something of an incident makes a [`Note`], which goes into that host's [`Part`] of it. Parts are
//! replicated, and each host works the same [`Incident`] out from all of them. This crate is pure: it is told the time.

pub mod lifecycle;

mod incident;
mod needs;
mod note;
mod part;
mod subject;
#[cfg(test)]
mod tests;

pub use incident::{Incident, Record};
pub use needs::{Need, Reason};
pub use note::{Block, Change, Entry, EntryKind, Mark, Note, Remains, RunNote, RunState, Trouble};
pub use part::Part;
pub use subject::{Heading, IncidentId, Kind, Subject};
