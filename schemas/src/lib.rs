//! Events that describe themselves: the bundles that cover their parts, and the validating and processing of those.
//!
//! Pure: bundles, tables and junctions are asked of a [`Host`].

pub mod xml;

mod bundle;
mod catalogue;
mod json;
mod parts;
mod processor;
mod rejection;
mod shape;
mod understand;
mod xsd;
mod xslt;

pub use bundle::{Bundle, BundleSpec, Files, Packed};
pub use catalogue::{Catalogue, Claim, Language, Listing};
pub use processor::Call;
pub use rejection::{Reason, Rejection};
pub use understand::{Host, Shelf, Understood, names_a_schema, understand};
