//! Write Worklet VM junctions, and whole worklets, in Rust. [`Route`] has an example of a worklet.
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
pub mod program;
pub mod route;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;
pub mod tuples;

mod answers;
mod context;
mod entry;
mod error;

#[cfg(target_arch = "wasm32")]
use bindings::wvm::junction::host;
#[cfg(not(target_arch = "wasm32"))]
use testing::host;

pub use context::{Arrival, Context};
pub use error::{Error, ErrorKind, Result};
pub use program::{Host, Params, Route, Selector, child};
pub use serde_json::{Value, json};
pub use wvm_macros::{Params, junction, probe, worklet};

/// The arguments of a junction that takes none.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoArgs {}

/// What the attributes expand to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        entry::{Module, invoke, register},
        program::declare::{Declaration, declare, register_program},
    };
}

mod bindings {
    wit_bindgen::generate!({ path: "../../wit", world: "junctions" });

    // Other linkers refuse the names of a component's exports, and a crate's own tests are built for them.
    #[cfg(target_arch = "wasm32")]
    use crate::entry::Module;
    #[cfg(target_arch = "wasm32")]
    export!(Module);
}
