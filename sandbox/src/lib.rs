//! Compiles, keeps and runs WebAssembly components within limits. The only user of wasmtime.

mod cache;
mod contents;
mod guest;
mod instance;

use std::sync::Arc;

use tokio::sync::Semaphore;
use wasmtime::{
    Config, Engine, WasmBacktraceDetails,
    component::{Component, HasSelf, Linker},
};
use wvm_types::{Digest, limits};

use crate::{
    cache::Cache,
    guest::{Guest, Junctions, JunctionsPre},
};

pub use contents::{junctions, notes};
pub use guest::Logs;
pub use instance::{Ending, Host, Input, Slot};

/// A compiled component, linked and ready to instantiate. The cache keeps it for as long as anyone holds it.
pub struct Module {
    linked: JunctionsPre<Guest>,
    size_bytes: usize,
}

pub struct Sandbox {
    linker: Arc<Linker<Guest>>,
    cache: Cache,
    /// Compiling is outside a junction's limits, so one module is compiled at a time.
    compiler: Arc<Semaphore>,
    slots: Arc<Semaphore>,
}

impl Sandbox {
    /// `budget_bytes` bounds the compiled code that is kept while nothing uses it.
    pub fn new(budget_bytes: usize) -> Result<Self, String> {
        let mut config = Config::new();
        config.epoch_interruption(true).wasm_backtrace_details(WasmBacktraceDetails::Disable);
        config.native_unwind_info(false).generate_address_map(false);
        let engine = Engine::new(&config).map_err(|error| format!("cannot start the WebAssembly engine: {error:#}"))?;
        let mut linker = Linker::new(&engine);
        Junctions::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| guest).map_err(|error| format!("{error:#}"))?;
        Ok(Self {
            linker: Arc::new(linker),
            cache: Cache::new(budget_bytes),
            compiler: Arc::new(Semaphore::new(1)),
            slots: Arc::new(Semaphore::new(limits::JUNCTIONS_RUNNING + limits::JUNCTIONS_SPARE)),
        })
    }

    pub fn set_budget(&self, bytes: usize) {
        self.cache.set_budget(bytes);
    }

    pub fn is_compiled(&self, digest: &Digest) -> bool {
        self.cache.contains(digest)
    }

    /// The compiled module. `source` is awaited only if it must be compiled, and once however many ask.
    pub async fn load<B: AsRef<[u8]> + Send + 'static>(
        &self,
        digest: Digest,
        source: impl Future<Output = Result<B, String>>,
    ) -> Result<Arc<Module>, String> {
        let compile = async {
            let bytes = source.await?;
            let turn = self.compiler.clone().acquire_owned().await.map_err(|error| error.to_string())?;
            let linker = self.linker.clone();
            let work = tokio::task::spawn_blocking(move || (compile(&linker, bytes.as_ref()), turn).0);
            let compiled = work.await.unwrap_or_else(|error| Err(format!("the compiler failed: {error}")));
            compiled.map_err(|why| format!("module {} cannot be used: {why}", digest.short()))
        };
        self.cache.get_or(digest, compile).await
    }

    /// Waits until fewer than the limit of junctions are running.
    pub async fn slot(&self) -> Slot {
        Slot(self.slots.clone().acquire_owned().await.expect("the semaphore is never closed"))
    }
}

fn compile(linker: &Linker<Guest>, bytes: &[u8]) -> Result<Module, String> {
    junctions(bytes)?;
    let component = Component::from_binary(linker.engine(), bytes).map_err(|error| format!("{error:#}"))?;
    let image = component.image_range();
    let linked = linker
        .instantiate_pre(&component)
        .and_then(JunctionsPre::new)
        .map_err(|error| format!("it does not fit the contract wvm:junction@1.0.0 that this host offers: {error:#}"))?;
    Ok(Module { linked, size_bytes: image.end.addr() - image.start.addr() })
}
