//! `push` and `pull`.

use std::path::PathBuf;

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use wvm_registry::oci::{self, Address, Layer};
use wvm_types::text::{join, printable};

use super::{Exit, Output};
use crate::pack::{PACK_FILE, Pack};
use wvm_author::{BundleFiles, MANIFEST_FILE, Own, SCHEMA_FILE, Worklet, artifact};

#[derive(Args)]
pub struct Push {
    /// The folder or the file of a worklet or a schema bundle, or the folder of a pack
    path: PathBuf,
    /// oci://REGISTRY/NAME:TAG
    reference: Address,
    #[command(flatten)]
    output: Output,
}

impl Push {
    pub(super) async fn main(self) -> Result<Exit> {
        let has = |name: &str| self.path.join(name).exists();
        ensure!(
            !has(SCHEMA_FILE) || !has(MANIFEST_FILE),
            "that folder has {MANIFEST_FILE} and {SCHEMA_FILE}: name the one to push"
        );
        let packed = if has(PACK_FILE) {
            artifact::pack(&Pack::paths(&self.path)?)?
        } else if has(SCHEMA_FILE) || self.path.ends_with(SCHEMA_FILE) {
            let files = BundleFiles::load(&self.path, Own::Build)?;
            let (mut packed, bytes) =
                (artifact::pack(&files.files)?, files.uploads[&files.bundle.listing.digest].clone());
            // As hosts know it, so that they can fetch it by its digest.
            packed.layers.push(Layer { name: None, media_type: oci::BUNDLE.into(), bytes });
            packed
        } else {
            artifact::pack(&Worklet::load(&self.path, Own::Build)?.files)?
        };
        let files: Vec<String> = packed.layers.iter().filter_map(|it| it.name.clone()).collect();
        let exact = oci::push(&self.reference, packed).await?;
        self.output
            .show(&json!({"reference": exact, "files": files}), |_| println!("Pushed {}.\n{exact}", join(&files, ", ")))
    }
}

#[derive(Args)]
pub struct Pull {
    /// oci://REGISTRY/NAME:TAG, or with @sha256:DIGEST
    reference: Address,
    /// A folder that is empty, or is to be made
    dir: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Pull {
    pub(super) async fn main(self) -> Result<Exit> {
        let is_empty = std::fs::read_dir(&self.dir).map_or(!self.dir.exists(), |mut entries| entries.next().is_none());
        ensure!(is_empty, "{} is not empty: name a new folder", self.dir.display());
        let (pulled, exact) = oci::pull(&self.reference).await?;
        let entry = artifact::unpack(&pulled, &self.dir)?;
        self.output.show(&json!({"reference": exact, "path": entry}), |_| {
            println!("Pulled {exact}\n{}", printable(&entry.display().to_string()));
        })
    }
}
