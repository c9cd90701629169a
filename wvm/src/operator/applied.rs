//! The gauges, schemas, policies and inventories that the fleet has, as their signers wrote them.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use wvm_gauges::Deployment;
use wvm_protocol::routes;
use wvm_types::{Identity, Signed};
use wvm_worklet::Charter;

use super::Operator;

pub struct AppliedDocument {
    pub deployment: Deployment,
    pub signer: Arc<Identity>,
    /// The charters of the worklets that its rules launch, by the names of their templates.
    pub charters: BTreeMap<String, Charter>,
}

impl AppliedDocument {
    /// Reads what `signer` is known to have signed.
    pub fn read(signed: &Signed, signer: Arc<Identity>) -> Result<Self> {
        let deployment: Deployment = serde_json::from_slice(&signed.body)?;
        let read = |(name, charter): (&String, &Signed)| Ok((name.clone(), serde_json::from_slice(&charter.body)?));
        let charters = deployment.templates.iter().map(read).collect::<Result<_>>()?;
        Ok(Self { deployment, signer, charters })
    }
}

impl Operator {
    pub async fn applied(&self) -> Result<Vec<AppliedDocument>> {
        let open = |signed| AppliedDocument::read(signed, self.credentials.trust.open::<Deployment>(signed)?.1);
        self.call(routes::APPLIED).await?.documents.iter().map(open).collect()
    }
}
