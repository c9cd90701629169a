//! The gauges, schemas, policies and inventories that the fleet has, as their signers wrote them.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use wvm_gauges::Deployment;
use wvm_protocol::routes;
use wvm_types::{Identity, Signed};
use wvm_worklet::Charter;

use super::Operator;

/// A deployment whose signatures have been checked.
pub struct AppliedDocument {
    pub deployment: Deployment,
    pub signer: Arc<Identity>,
    /// The charters of the worklets that its rules launch, by the names of their templates.
    pub charters: BTreeMap<String, Charter>,
}

impl Operator {
    pub fn open_document(&self, signed: &Signed) -> Result<AppliedDocument> {
        let trust = &self.credentials.trust;
        let (deployment, signer) = trust.open::<Deployment>(signed)?;
        let open = |(name, signed): (&String, &Signed)| Ok((name.clone(), trust.open::<Charter>(signed)?.0));
        let charters = deployment.templates.iter().map(open).collect::<Result<_>>()?;
        Ok(AppliedDocument { deployment, signer, charters })
    }

    pub async fn applied(&self) -> Result<Vec<AppliedDocument>> {
        self.call(routes::APPLIED).await?.documents.iter().map(|signed| self.open_document(signed)).collect()
    }
}
