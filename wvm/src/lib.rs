//! The `wvm` program: the daemon that drives the pure crates, and the commands of operators and authors.
//!
//! What is public here serves the tests and the benchmark. It is not an interface that releases keep.

pub mod cli;
pub mod local;
pub mod operator;

mod backup;
mod config;
mod console;
mod daemon;
mod doctor;
mod enrol;
mod file_kind;
mod folder;
mod pack;
mod pidfile;
mod policy;
mod profile;
