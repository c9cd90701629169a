//! Run by `xtask/fuzz`, which names the decoder in `WVM_DECODER`.

#![no_main]

use std::sync::LazyLock;

use wvm_fuzz::{DECODERS, Decoder};

static DECODER: LazyLock<Decoder> = LazyLock::new(|| {
    let name = std::env::var("WVM_DECODER").unwrap_or_default();
    DECODERS.iter().find(|(known, _)| *known == name).expect("WVM_DECODER names a decoder").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| DECODER(bytes));
