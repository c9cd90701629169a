//! The `std` junctions, which are part of the binary.

use std::sync::LazyLock;

use bytes::Bytes;
use wvm_types::Digest;

pub static STD: Bytes = Bytes::from_static(include_bytes!("../../agents/std/junctions.wasm"));
pub static STD_DIGEST: LazyLock<Digest> = LazyLock::new(|| Digest::of(&STD));
