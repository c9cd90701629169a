//! End-to-end tests: real daemons, real WebAssembly and the real outside programs.

#![allow(clippy::unwrap_used)]

mod adapters;
mod approvals;
mod authoring;
mod clones;
mod crashes;
mod demo;
mod enrolment;
mod envelopes;
mod flow;
mod gauges;
mod harness;
mod heal_web;
mod junctions;
mod locks;
mod modules;
mod resolving;
mod routes;
mod systemd;
