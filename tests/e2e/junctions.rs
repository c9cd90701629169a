//! The sandbox's limits, and what a user is told when a junction breaks one.

use serde_json::{Value, json};
use wasm_encoder as wasm;

use crate::harness::*;

fn fleet() -> Option<TestFleet> {
    let module = build(&in_repository("agents/misbehave"))?;
    let fleet = TestFleet::of(&["a"], "");
    std::fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    Some(fleet)
}

fn step(junction: &str, more: &str) -> String {
    format!("[[step]]\nid = \"{junction}\"\nrun = \"#{junction}\"\n{more}\n")
}

fn entry(fleet: &TestFleet, junction: &str, more: &str) -> Value {
    fleet.run(&step(junction, more), &[])["trail"][0].clone()
}

#[test]
fn a_panic_a_trap_and_each_limit_reach_the_user_with_their_message() {
    let Some(fleet) = fleet() else { return };
    for (junction, message) in [
        ("panic", "no disk called panic"),
        ("recurse", "call stack exhausted"),
        ("hoard", "memory limit of 64 MiB"),
        ("gush", "over the limit of 1 MiB"),
        ("shout", "limit of 100 events"),
    ] {
        let entry = entry(&fleet, junction, "");
        assert_eq!(entry["outcome"], "failed");
        has(&entry["error"], message);
    }
    has(&entry(&fleet, "pester", "needs = [\"host.facts\"]")["error"], "limit of 10000 adapter calls");
    has(&entry(&fleet, "count", "with = { stray = 1 }")["error"], "unknown field `stray`");

    let logs = entry(&fleet, "chatter", "")["logs"].clone();
    has(logs.as_array().unwrap().last().unwrap(), "more lines, over the limit of 16 KiB");
    assert!(!fleet.wvm(&["run", "."]).says("line 0").stdout.contains('\u{1b}'));
}

#[test]
fn every_run_of_a_junction_is_a_fresh_instance() {
    let Some(fleet) = fleet() else { return };
    let run = fleet.run(&(step("count", "") + &step("count", "").replacen("count", "again", 1)), &[]);
    assert_eq!([&run["trail"][0]["output"], &run["trail"][1]["output"]], [1, 1]);
    assert_eq!(run["state"], json!({"visited": ["a", "a"]}));
}

#[test]
fn a_call_that_the_step_did_not_ask_for_is_denied() {
    let Some(fleet) = fleet() else { return };
    fleet.write("a/data/secret", "x");
    for (capability, why) in [
        ("files.read:data/secret", "add it to the step's `needs`"),
        ("files.read:data/public/../secret", "leads out of its root"),
    ] {
        let entry = entry(
            &fleet,
            "reach",
            &format!("needs = [\"files.read:data/public\"]\nwith = {{ capability = \"{capability}\" }}"),
        );
        assert_eq!(entry["outcome"], "denied");
        has(&entry["error"], why);
    }
}

#[test]
fn more_junctions_spin_than_there_are_cores_and_all_are_stopped() {
    let Some(fleet) = fleet() else { return };
    let spinners = std::thread::available_parallelism().unwrap().get().min(16) + 2;
    let endless: Vec<String> =
        (0..spinners).map(|_| fleet.launch(&step("spin", "jacket = { timeout = \"1h\" }"))).collect();

    let timed = entry(&fleet, "spin", "jacket = { timeout = \"1s\" }");
    assert_eq!((&timed["outcome"], &timed["logs"]), (&json!("timeout"), &json!(["spinning"])));
    assert_eq!(entry(&fleet, "count", "")["outcome"], "ok");

    for id in endless {
        assert_eq!(fleet.wvm(&["cancel", &id, "--json"]).code(0).json()["status"], "cancelled");
    }
    let threads = || std::fs::read_dir(format!("/proc/{}/task", fleet.host("a").pid)).unwrap().flatten();
    let is_busy = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") R "))
    };
    wait_for("every thread to rest", || !threads().any(is_busy));
}

/// Adds a core module to the junctions, with a table, and with this function, which runs as they are instantiated.
fn graft(fleet: &TestFleet, write: impl FnOnce(&mut wasm::InstructionSink<'_>)) {
    let (mut types, mut functions) = (wasm::TypeSection::new(), wasm::FunctionSection::new());
    let (mut tables, mut code) = (wasm::TableSection::new(), wasm::CodeSection::new());
    let (mut start, mut module) = (wasm::Function::new([(1000, wasm::ValType::I32)]), wasm::Module::new());
    write(&mut start.instructions());
    start.instructions().end();
    types.ty().function([], []);
    let table = wasm::TableType {
        element_type: wasm::RefType::FUNCREF,
        table64: false,
        minimum: 0,
        maximum: None,
        shared: false,
    };
    module.section(&types).section(functions.function(0)).section(tables.table(table));
    module.section(&wasm::StartSection { function_index: 0 }).section(code.function(&start));

    let mut bytes = std::fs::read(in_repository("agents/misbehave/junctions.wasm")).unwrap();
    let parts = wasmparser::Parser::new(0).parse_all(&bytes);
    let index = parts.filter(|part| matches!(part, Ok(wasmparser::Payload::ModuleSection { .. }))).count() as u32;
    let (mut more, mut instances) = (wasm::Component::new(), wasm::InstanceSection::new());
    more.section(&wasm::ModuleSection(&module))
        .section(instances.instantiate(index, [("", wasm::ModuleArg::Instance(0)); 0]));
    bytes.extend(&more.finish()[wasm::Component::HEADER.len()..]);
    std::fs::write(fleet.path("junctions.wasm"), bytes).unwrap();
}

#[test]
fn a_table_that_grows_without_end_is_stopped() {
    let Some(fleet) = fleet() else { return };
    graft(&fleet, |code| {
        code.loop_(wasm::BlockType::Empty)
            .ref_null(wasm::HeapType::FUNC)
            .i32_const(1000)
            .table_grow(0)
            .drop()
            .br(0)
            .end();
    });
    has(&entry(&fleet, "count", "")["error"], "table");
}

#[test]
fn a_module_that_is_slow_to_compile_holds_up_no_other_and_is_given_up() {
    let Some(fleet) = fleet() else { return };
    // Many values that are live across many loops.
    let tangle = |loops: u32| {
        graft(&fleet, |code| {
            for (one, other) in (0..loops).map(|it| (it % 1000, it * 7 % 1000)) {
                code.loop_(wasm::BlockType::Empty)
                    .local_get(one)
                    .local_get(other)
                    .i32_add()
                    .local_tee(one)
                    .br_if(0)
                    .end();
            }
        });
    };
    tangle(100_000);
    let slow = fleet.launch(&step("count", ""));
    assert_eq!(fleet.call("host.facts", "")["outcome"], "ok");
    assert_eq!(fleet.wvm(&["cancel", &slow, "--json"]).code(0).json()["status"], "cancelled");

    assert!(fleet.reload("a", |file| file + "[limits]\ncompile_time = \"1s\""));
    tangle(100_001);
    has(&entry(&fleet, "count", "")["error"], "compiling it takes more than 1s");
}
