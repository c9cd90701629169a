//! End-to-end tests: real daemons, real WebAssembly and the real outside programs.

#![allow(clippy::unwrap_used)]

mod adapters;
mod approvals;
mod authoring;
mod children;
mod clones;
mod crashes;
mod demo;
mod enrolment;
mod envelopes;
mod flow;
mod following;
mod gauges;
mod harness;
mod heal_web;
mod jackets;
mod junctions;
mod listeners;
mod locks;
mod messages;
mod modules;
mod moves;
mod names;
mod probes;
mod recipes;
mod registry;
mod rerouting;
mod residents;
mod resolving;
mod routes;
mod rules;
mod schedules;
mod schemas;
mod servers;
mod streams;
mod systemd;
mod tuples;
mod watching;
mod xml;
