//! Write Worklet VM junctions in Rust.
//!
//! ```no_run
//! use wvm::{Context, Result};
//!
//! #[derive(serde::Deserialize)]
//! struct Repair {
//!     service: String,
//! }
//!
//! #[wvm::junction]
//! fn repair(ctx: &mut Context, args: Repair) -> Result<bool> {
//!     ctx.service(&args.service).restart()?;
//!     Ok(ctx.http("local").get("/healthz")?.ok())
//! }
//! ```

pub mod adapters;
pub mod route;
pub mod tuples;

mod answers;
mod context;
mod entry;
mod error;

pub use context::{Arrival, Context};
pub use error::{Error, ErrorKind, Result};
pub use serde_json::{Value, json};
pub use wvm_macros::junction;

/// The arguments of a junction that takes none.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoArgs {}

/// What `#[junction]` expands to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::entry::{Module, invoke, register};
}

mod bindings {
    wit_bindgen::generate!({ path: "../../wit", world: "junctions" });

    // Other linkers refuse the names of a component's exports, and a crate's own tests are built for them.
    #[cfg(target_arch = "wasm32")]
    use crate::entry::Module;
    #[cfg(target_arch = "wasm32")]
    export!(Module);
}
