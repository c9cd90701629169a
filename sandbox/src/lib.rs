//! Compiles, keeps and runs WebAssembly components within limits. The only user of wasmtime.

mod cache;
mod compiler;
mod contents;
mod disk;
mod guest;
mod instance;
mod wasi;

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use wasmtime::component::{Component, HasSelf, Linker};
use wvm_types::{Digest, Span, limits};

use crate::{
    cache::Cache,
    guest::{Guest, Junctions, JunctionsPre},
};

pub use compiler::{COMPILE, compile_input};
pub use contents::{INTERPRETER_SECTION, NAMES_SECTION, SCRIPT_SECTION, interpreter_of, junctions, notes};
pub use disk::DiskCache;
pub use guest::Logs;
pub use instance::{Ending, Host, Input};

/// A compiled component, linked and ready to instantiate. The cache keeps it for as long as anyone holds it.
pub struct Module {
    linked: JunctionsPre<Guest>,
    script: Option<Script>,
    size_bytes: usize,
}

/// What an interpreter is given to load before each junction.
struct Script {
    code: Bytes,
    /// Held so that the cache keeps the interpreter, and counts its size, for as long as it keeps the script.
    _interpreter: Arc<Module>,
}

/// Where the bytes of modules come from.
pub trait ModuleSource: Sync {
    fn read(&self, digest: Digest) -> BoxFuture<'_, Result<Bytes, String>>;
}

impl ModuleSource for BTreeMap<Digest, Bytes> {
    fn read(&self, digest: Digest) -> BoxFuture<'_, Result<Bytes, String>> {
        let bytes = self.get(&digest).cloned().ok_or_else(|| format!("module {} is not here", digest.short()));
        Box::pin(std::future::ready(bytes))
    }
}

pub struct Sandbox {
    linker: Linker<Guest>,
    cache: Cache,
    disk: Mutex<Option<Arc<DiskCache>>>,
    compilers: Semaphore,
    compile_time: Mutex<Option<Span>>,
    slots: Arc<Semaphore>,
}

impl Sandbox {
    /// `budget_bytes` bounds the compiled code that is kept in memory while nothing uses it.
    pub fn new(budget_bytes: usize) -> Result<Self, String> {
        let mut linker = Linker::new(&compiler::engine()?);
        Junctions::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| guest).map_err(|error| format!("{error:#}"))?;
        Ok(Self {
            linker,
            cache: Cache::new(budget_bytes),
            disk: Mutex::default(),
            compilers: Semaphore::new(limits::COMPILERS),
            compile_time: Mutex::default(),
            slots: Arc::new(Semaphore::new(limits::JUNCTIONS_RUNNING + limits::JUNCTIONS_SPARE)),
        })
    }

    pub fn set_budget(&self, bytes: usize) {
        self.cache.set_budget(bytes);
    }

    /// From now on compiled code is looked for there first, and is kept there.
    pub fn keep_on_disk(&self, disk: DiskCache) {
        *self.disk.lock() = Some(Arc::new(disk));
    }

    /// From now on each module is compiled by this program's [`COMPILE`], which is given this much processor time.
    pub fn compile_apart(&self, time: Span) {
        *self.compile_time.lock() = Some(time);
    }

    /// Whether the module is in memory, ready to run.
    pub fn is_compiled(&self, digest: &Digest) -> bool {
        self.cache.contains(digest)
    }

    /// The compiled module. It is read from `source` only if it must be compiled, and once however many ask.
    pub async fn module(&self, digest: Digest, source: &dyn ModuleSource) -> Result<Arc<Module>, String> {
        let load = async {
            if let Some(module) = self.load_from_disk(digest).await {
                return Ok(module);
            }
            let bytes = source.read(digest).await?;
            match contents::script(&bytes) {
                Some((interpreter, code)) => self.load_script(interpreter, bytes.slice_ref(code), source).await,
                None => self.compile(digest, bytes).await,
            }
        };
        self.cache.get_or(digest, Box::pin(load)).await
    }

    /// An interpreter is always compiled, so one script cannot lead to another.
    async fn load_script(&self, interpreter: Digest, code: Bytes, source: &dyn ModuleSource) -> Result<Module, String> {
        let load = async {
            match self.load_from_disk(interpreter).await {
                Some(module) => Ok(module),
                None => self.compile(interpreter, source.read(interpreter).await?).await,
            }
        };
        let interpreter = self.cache.get_or(interpreter, Box::pin(load)).await?;
        Ok(Module {
            linked: interpreter.linked.clone(),
            size_bytes: code.len(),
            script: Some(Script { code, _interpreter: interpreter }),
        })
    }

    async fn load_from_disk(&self, digest: Digest) -> Option<Module> {
        let disk = self.disk.lock().clone()?;
        let engine = self.linker.engine().clone();
        let component = tokio::task::spawn_blocking(move || disk.read(digest)?.load(&engine).ok());
        self.link(&component.await.ok()??).ok()
    }

    async fn compile(&self, digest: Digest, bytes: Bytes) -> Result<Module, String> {
        let compile = async {
            let _turn = self.compilers.acquire().await.map_err(|error| error.to_string())?;
            let limit = *self.compile_time.lock();
            let engine = self.linker.engine().clone();
            let code = Box::pin(compiler::compile(engine.clone(), bytes, limit)).await?;
            let disk = self.disk.lock().clone();
            let load = tokio::task::spawn_blocking(move || {
                if let Some(disk) = disk {
                    disk.write(digest, &code);
                }
                code.load(&engine)
            });
            self.link(&load.await.map_err(|error| error.to_string())??)
        };
        compile.await.map_err(|why| format!("module {} cannot be used: {why}", digest.short()))
    }

    fn link(&self, component: &Component) -> Result<Module, String> {
        let image = component.image_range();
        let linked = wasi::linker_for(component, &self.linker)
            .and_then(|linker| linker.instantiate_pre(component))
            .and_then(JunctionsPre::new)
            .map_err(|why| format!("it does not fit the contract wvm:junction@1.0.0 that this host offers: {why:#}"))?;
        Ok(Module { linked, script: None, size_bytes: image.end.addr() - image.start.addr() })
    }
}
