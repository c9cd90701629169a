//! What compiles and runs junctions. The daemon's is the sandbox, and the simulator has its own.

use std::sync::Arc;

use futures_util::{FutureExt as _, future::BoxFuture};
use wvm_sandbox::{Ending, Host, Input, Logs, Module, ModuleSource, Sandbox};
use wvm_types::Digest;

pub trait Guests: Send + Sync {
    fn is_compiled(&self, digest: &Digest) -> bool;

    /// A module that is ready to run. `source` is read only if the module must be compiled.
    fn load<'a>(
        self: Arc<Self>,
        digest: Digest,
        source: &'a dyn ModuleSource,
    ) -> BoxFuture<'a, Result<Box<dyn Guest>, String>>;
}

pub trait Guest: Send + Sync {
    /// Runs one junction. Dropping the future stops it.
    fn run<'a>(&'a self, input: Input<'a>, host: &'a mut dyn Host, logs: &'a Logs) -> BoxFuture<'a, Ending>;
}

struct Sandboxed {
    sandbox: Arc<Sandbox>,
    module: Arc<Module>,
}

impl Guests for Sandbox {
    fn is_compiled(&self, digest: &Digest) -> bool {
        Sandbox::is_compiled(self, digest)
    }

    fn load<'a>(
        self: Arc<Self>,
        digest: Digest,
        source: &'a dyn ModuleSource,
    ) -> BoxFuture<'a, Result<Box<dyn Guest>, String>> {
        Box::pin(async move {
            let module = self.module(digest, source).await?;
            Ok(Box::new(Sandboxed { sandbox: self, module }) as Box<dyn Guest>)
        })
    }
}

impl Guest for Sandboxed {
    fn run<'a>(&'a self, input: Input<'a>, host: &'a mut dyn Host, logs: &'a Logs) -> BoxFuture<'a, Ending> {
        self.sandbox.run(self.module.clone(), input, host, logs).boxed()
    }
}
