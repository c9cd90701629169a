//! Modules on their way from host to host, and in each host's cache.

use std::{fs, path::PathBuf};

use wvm_node::builtin::STD;
use wvm_types::Digest;

use crate::harness::*;

/// Makes the fleet's folder hold a module that no host has seen: `std`, with a custom section of one byte.
pub fn new_module(fleet: &TestFleet, mark: u8) -> Digest {
    let module = [&STD[..], &[0, 3, 1, b'x', mark]].concat();
    fs::write(fleet.path("junctions.wasm"), &module).unwrap();
    Digest::of(&module)
}

fn cached(fleet: &TestFleet, host: &str, module: Digest) -> PathBuf {
    fleet.path(&format!("{host}/state/modules/{module}"))
}

fn echo(on: &str) -> String {
    format!("[[step]]\nid = \"{on}\"\non = \"{on}\"\nrun = \"#echo\"\n")
}

#[test]
fn hosts_ahead_fetch_before_the_run_comes_and_once_however_many_come() {
    let fleet = TestFleet::of(&["a", "b", "c", "aside"], GATE);
    let module = new_module(&fleet, 1);
    let ids: Vec<String> = (0..5).map(|_| fleet.launch(&[gate("a"), echo("b"), echo("c")].concat())).collect();
    wait_for("the prefetch", || ["b", "c"].iter().all(|host| cached(&fleet, host, module).exists()));
    fleet.write("a/data/go", "");
    assert!(ids.iter().all(|id| fleet.finish(id)["status"] == "succeeded"));
    assert_eq!(["b", "c", "aside"].map(|host| fleet.log(host).matches("fetched a module").count()), [1, 1, 0]);
}

#[test]
fn a_damaged_module_is_mended_from_a_peer_and_never_passed_on() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    let module = new_module(&fleet, 1);
    fleet.run(&echo("b"), &[]);
    fleet.kill("b");
    fs::write(cached(&fleet, "b", module), &STD[..]).unwrap();
    fleet.start("b");
    assert_eq!(fleet.run(&echo("b"), &[])["status"], "succeeded");
    assert_eq!(Digest::of(&fs::read(cached(&fleet, "b", module)).unwrap()), module);
}

#[test]
fn a_module_that_no_host_has_whole_is_refused() {
    let mut fleet = TestFleet::of(&["a", "b"], GATE);
    let module = new_module(&fleet, 1);
    fleet.kill("b");
    let id = fleet.launch(&[gate("a"), echo("b")].concat());
    fs::write(cached(&fleet, "a", module), &STD[..]).unwrap();
    fleet.start("b");
    fleet.write("a/data/go", "");
    has(&fleet.finish(&id)["error"], "cannot be had from any host");
    assert!(!cached(&fleet, "b", module).exists());
}

#[test]
fn the_budgets_drop_old_modules_and_keep_what_a_live_run_needs() {
    let fleet =
        TestFleet::of(&["a"], &format!("{GATE}\n[limits]\nmodule_cache = \"1 KiB\"\ncompiled_cache = \"1 KiB\""));
    let needed = new_module(&fleet, 0);
    let id = fleet.launch(&[gate("a"), echo("a")].concat());
    let passing =
        [1, 2].map(|mark| (new_module(&fleet, mark), assert_eq!(fleet.run(&echo("a"), &[])["status"], "succeeded")).0);
    wait_for("the older one to go", || !cached(&fleet, "a", passing[0]).exists());
    assert!(cached(&fleet, "a", needed).exists());
    fleet.write("a/data/go", "");
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
}

#[test]
fn what_is_not_a_module_of_junctions_is_refused() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.write("junctions.wasm", "not a module");
    fleet.write("worklet.toml", &format!("name = \"w\"\n{}", echo("a")));
    fleet.wvm(&["run", "."]).code(2).says("not a WebAssembly component");
    fs::write(fleet.path("junctions.wasm"), b"\0asm\x0d\0\x01\0").unwrap();
    has(&fleet.run(&echo("a"), &[])["error"], "does not fit the contract");
}

#[test]
fn a_host_takes_no_module_over_its_own_limit_from_an_operator_or_from_another_host() {
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", "");
    fleet.add("b", "fleet=test", "[limits]\nmodule_size = '1 MiB'");
    fleet.start_all();
    let mut module = STD.to_vec();
    let padding = wasm_encoder::CustomSection { name: "x".into(), data: vec![0; 1 << 20].into() };
    wasm_encoder::ComponentSection::append_to_component(&padding, &mut module);
    fs::write(fleet.path("junctions.wasm"), module).unwrap();
    let run = fleet.run(&(echo("a") + &echo("b")), &["--via=a"]);
    assert_eq!(trail(&run), ["a@a ok", "b@b denied"]);
    has(&run["error"], "over the limit of 1 MiB (`limits.module_size`");
    fleet.wvm(&["run", ".", "--via=b"]).says("`limits.module_size`").says("1 MiB");
}
