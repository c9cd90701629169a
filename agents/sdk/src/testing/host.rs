//! What stands in for a junction's imports outside the sandbox.

use super::{
    Call,
    walk::{self, Walk},
};
use crate::{
    bindings::wvm::junction::host::{Fault, FaultKind},
    program::STEP,
};

fn parse(json: &str) -> serde_json::Value {
    serde_json::from_str(json).expect("the SDK writes JSON")
}

pub fn call(capability: &str, args: &str) -> Result<String, Fault> {
    let args = parse(args);
    if capability == STEP {
        return Ok(walk::step(&args).to_string());
    }
    Walk::with(|walk| {
        let host = &walk.fleet.hosts[walk.here];
        let answers = &mut walk.fleet.answers;
        let Some(answer) = answers.iter_mut().find(|it| it.capability == capability && host.matches(&it.hosts)) else {
            panic!("the test has no answer for `{capability}` on {}, with {args}", host.name)
        };
        let reply = (answer.reply)(&args);
        walk.calls.push(Call { host: host.name.clone(), capability: capability.into(), args });
        let fault = |error: crate::Error| Fault { kind: FaultKind::Failed, message: error.to_string() };
        reply.map(|answer| answer.to_string()).map_err(fault)
    })
}

pub fn emit(event_type: &str, data: &str) -> Result<(), Fault> {
    Walk::with(|walk| walk.events.push((event_type.into(), parse(data))));
    Ok(())
}

pub fn log(line: &str) {
    Walk::with(|walk| walk.logs.push(line.into()));
}

pub fn sleep(milliseconds: u64) {
    Walk::with(|walk| walk.now = walk.now.saturating_add_unsigned(milliseconds));
}

pub fn now() -> i64 {
    Walk::with(|walk| walk.now)
}

pub fn panicking(message: &str) {
    eprintln!("{message}");
}
