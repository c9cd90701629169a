//! Turns a module into native code. A daemon has a process of its own do that, which can be given limits, and whose
//! memory goes back to the system.

use std::{
    io::{self, Read as _, Write as _},
    os::unix::process::ExitStatusExt as _,
    process::Stdio,
};

use bytes::Bytes;
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use tokio::{io::AsyncWriteExt as _, process::Command};
use wasmtime::{Config, Engine, WasmBacktraceDetails, component::Component};
use wvm_types::{Span, limits, text::clip};

/// The hidden subcommand that is to call [`compile_input`].
pub const COMPILE: &str = "compile-module";

pub(crate) fn engine() -> Result<Engine, String> {
    let mut config = Config::new();
    config.epoch_interruption(true).wasm_backtrace_details(WasmBacktraceDetails::Disable);
    // A route function must come to the same answer, and run out of fuel at the same place, on every host.
    config.consume_fuel(true).cranelift_nan_canonicalization(true).relaxed_simd_deterministic(true);
    config.native_unwind_info(false).generate_address_map(false);
    Engine::new(&config).map_err(|error| format!("cannot start the WebAssembly engine: {error:#}"))
}

/// What [`Engine::precompile_component`] has made in this program, now or before a restart.
///
/// Loading it runs it, so only [`compile`] and the disk cache, which authenticates what it reads, may make one.
pub(crate) struct NativeCode(pub Vec<u8>);

impl NativeCode {
    /// It fails if the code is from another version of the engine, or for another processor.
    pub fn load(&self, engine: &Engine) -> Result<Component, String> {
        // SAFETY: these bytes are the whole output of `precompile_component`. They have come straight from memory or
        // through a pipe, or were read into memory and then found to bear this host's MAC. They never come from a peer.
        #[expect(unsafe_code)]
        unsafe { Component::deserialize(engine, &self.0) }.map_err(|error| format!("{error:#}"))
    }
}

fn native_code(engine: &Engine, bytes: &[u8]) -> Result<Vec<u8>, String> {
    let component = crate::contents::unpack(bytes)?;
    crate::junctions(&component)?;
    engine.precompile_component(&component).map_err(|error| format!("{error:#}"))
}

/// Puts this process under limits, and compiles its standard input to its standard output.
pub fn compile_input(seconds: u64) -> io::Result<()> {
    for (resource, most) in
        [(Resource::Core, 0), (Resource::Cpu, seconds), (Resource::Data, limits::COMPILER_BYTES as u64)]
    {
        // It fails only if the limit is lower already.
        let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most + 1) });
    }
    // When memory is short the kernel is to kill a compiler, which has inherited the daemon's protection.
    let _ = std::fs::write("/proc/self/oom_score_adj", "0");
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    let code = engine().and_then(|engine| native_code(&engine, &bytes)).map_err(io::Error::other)?;
    io::stdout().write_all(&code).and_then(|()| io::stdout().flush())
}

async fn native_code_apart(bytes: &[u8], time: Span) -> Result<Vec<u8>, String> {
    // That very file, even if an upgrade has replaced it.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("wvm").args([COMPILE, &time.duration().as_secs().max(1).to_string()]).env("RUST_BACKTRACE", "0");
    // The program's allocator would otherwise reserve a gigabyte at once, which counts against the limit of memory.
    command.env("MIMALLOC_ARENA_RESERVE", "32MiB");
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
    let mut child = child.map_err(|why| format!("the compiler cannot be started: {why}"))?;
    if let Some(mut input) = child.stdin.take() {
        // If it has gone, its status says why.
        let _ = input.write_all(bytes).await;
    }
    let ended = child.wait_with_output().await.map_err(|why| why.to_string())?;
    let said = clip(String::from_utf8_lossy(&ended.stderr).trim(), limits::ERROR_BYTES);
    match ended.status.signal().and_then(Signal::from_named_raw) {
        _ if ended.status.success() => Ok(ended.stdout),
        None => Err(said.trim_start_matches("error: ").into()),
        Some(Signal::XCPU) => {
            Err(format!("compiling it takes more than {time} (`limits.compile_time` in the host's file)"))
        }
        Some(_) => Err(format!(
            "the compiler, which has {}, ended with {}: {said}",
            limits::size(limits::COMPILER_BYTES),
            ended.status
        )),
    }
}

/// With a limit of processor time it is compiled apart, and else here.
pub(crate) async fn compile(engine: Engine, bytes: Bytes, limit: Option<Span>) -> Result<NativeCode, String> {
    let code = match limit {
        Some(time) => native_code_apart(&bytes, time).await?,
        None => {
            let work = tokio::task::spawn_blocking(move || native_code(&engine, &bytes));
            work.await.map_err(|error| format!("the compiler failed: {error}"))??
        }
    };
    Ok(NativeCode(code))
}
