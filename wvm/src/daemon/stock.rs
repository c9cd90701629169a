//! The modules on this host, as `wvm modules` lists, pins and prunes them.
use wvm_protocol::{Chore, Holder, Module, Tend, Tended};

use super::Node;

impl Node {
    pub async fn stock(&self) -> Vec<Module> {
        let (schemas, mut modules) = (self.gauges.schemas(), Vec::new());
        for it in self.registry.stock() {
            let schema =
                schemas.iter().find(|schema| schema.listing.digest == it.digest).map(|it| it.listing.to_string());
            let bytes = if schema.is_none() { self.registry.peek(it.digest).await } else { None };
            let junctions = bytes.and_then(|bytes| wvm_sandbox::junctions(&bytes).ok()).unwrap_or_default();
            let compiled = self.sandbox.is_compiled(&it.digest) || self.schemas.bundles.compiled(&it.digest).is_some();
            let holder = Holder { host: self.name.clone(), pinned: it.is_kept, in_use: it.is_used, compiled };
            modules.push(Module { digest: it.digest, bytes: it.bytes, schema, junctions, holders: vec![holder] });
        }
        modules
    }

    /// Pins, unpins or prunes modules here. It gives `None` if the request is for another host.
    pub async fn tend(&self, Tend { chore, host }: Tend) -> Option<Tended> {
        host.is_none_or(|host| host == self.name).then_some(())?;
        let sizes = match chore {
            Chore::Prune => Ok(self.registry.prune()),
            Chore::Unpin(digest) => self.registry.keep(digest, false).map(Vec::from_iter),
            Chore::Pin(digest) => {
                let _meanwhile = self.registry.pin(digest);
                self.module_bytes(digest, &[]).await.and_then(|_| self.registry.keep(digest, true)).map(Vec::from_iter)
            }
        };
        let (error, sizes) = (sizes.as_ref().err().map(ToString::to_string), sizes.unwrap_or_default());
        Some(Tended { host: self.name.clone(), modules: sizes.len(), bytes: sizes.iter().sum(), error })
    }
}
