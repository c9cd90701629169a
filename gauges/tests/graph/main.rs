//! The graph on a virtual clock.

#![allow(clippy::unwrap_used)]

mod clock;
mod limits;
mod patterns;
mod rig;
mod rules;
mod sharing;
mod streams;
