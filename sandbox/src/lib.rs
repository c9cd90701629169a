//! Compiles, keeps and runs WebAssembly components within limits. The only user of wasmtime.

mod cache;
mod compiler;
mod contents;
mod guest;
mod instance;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use wasmtime::component::{Component, HasSelf, Linker};
use wvm_types::{Digest, Span, limits};

use crate::{
    cache::Cache,
    guest::{Guest, Junctions, JunctionsPre},
};

pub use compiler::{COMPILE, compile_input};
pub use contents::{junctions, notes};
pub use guest::Logs;
pub use instance::{Ending, Host, Input};

/// A compiled component, linked and ready to instantiate. The cache keeps it for as long as anyone holds it.
pub struct Module {
    linked: JunctionsPre<Guest>,
    size_bytes: usize,
}

pub struct Sandbox {
    linker: Linker<Guest>,
    cache: Cache,
    compilers: Semaphore,
    compile_time: Mutex<Option<Span>>,
    slots: Arc<Semaphore>,
}

impl Sandbox {
    /// `budget_bytes` bounds the compiled code that is kept while nothing uses it.
    pub fn new(budget_bytes: usize) -> Result<Self, String> {
        let mut linker = Linker::new(&compiler::engine()?);
        Junctions::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| guest).map_err(|error| format!("{error:#}"))?;
        Ok(Self {
            linker,
            cache: Cache::new(budget_bytes),
            compilers: Semaphore::new(limits::COMPILERS),
            compile_time: Mutex::default(),
            slots: Arc::new(Semaphore::new(limits::JUNCTIONS_RUNNING + limits::JUNCTIONS_SPARE)),
        })
    }

    pub fn set_budget(&self, bytes: usize) {
        self.cache.set_budget(bytes);
    }

    /// From now on each module is compiled by this program's [`COMPILE`], which is given this much processor time.
    pub fn compile_apart(&self, time: Span) {
        *self.compile_time.lock() = Some(time);
    }

    pub fn is_compiled(&self, digest: &Digest) -> bool {
        self.cache.contains(digest)
    }

    /// The compiled module. `source` is awaited only if it must be compiled, and once however many ask.
    pub async fn module<B: AsRef<[u8]> + Send + 'static>(
        &self,
        digest: Digest,
        source: impl Future<Output = Result<B, String>>,
    ) -> Result<Arc<Module>, String> {
        let compile = async {
            let bytes = source.await?;
            let _turn = self.compilers.acquire().await.map_err(|error| error.to_string())?;
            let limit = *self.compile_time.lock();
            let compiled = Box::pin(compiler::compile(self.linker.engine().clone(), bytes, limit)).await;
            let compiled = compiled.and_then(|component| link(&self.linker, &component));
            compiled.map_err(|why| format!("module {} cannot be used: {why}", digest.short()))
        };
        self.cache.get_or(digest, compile).await
    }
}

fn link(linker: &Linker<Guest>, component: &Component) -> Result<Module, String> {
    let image = component.image_range();
    let linked = linker
        .instantiate_pre(component)
        .and_then(JunctionsPre::new)
        .map_err(|error| format!("it does not fit the contract wvm:junction@1.0.0 that this host offers: {error:#}"))?;
    Ok(Module { linked, size_bytes: image.end.addr() - image.start.addr() })
}
