//! How a node asks its daemon for new settings. Only the daemon reads the host's file and keeps its certificate.

use std::sync::OnceLock;

use tokio::sync::{mpsc, oneshot};
use wvm_types::Blob;

const QUEUE: usize = 16;

pub enum Reconfiguration {
    /// The policies that operators have signed are others now.
    Policies,
    /// An authority has certified this host's key with other labels.
    Certificate(Blob),
}

/// With the place for the answer, which is given once the new settings are in force.
type Request = (Reconfiguration, oneshot::Sender<Result<(), String>>);
pub type Reconfigurations = mpsc::Receiver<Request>;

#[derive(Default)]
pub struct Reconfigurer(OnceLock<mpsc::Sender<Request>>);

impl Reconfigurer {
    /// For the daemon, once and before the node starts.
    pub fn listen(&self) -> Reconfigurations {
        let (sender, requests) = mpsc::channel(QUEUE);
        self.0.get_or_init(|| sender);
        requests
    }

    pub async fn ask(&self, change: Reconfiguration) -> Result<(), String> {
        let requests = self.0.get().ok_or("this host has no file to take its settings from")?;
        let (answer, answered) = oneshot::channel();
        let stopping = || "this host is stopping".to_owned();
        requests.send((change, answer)).await.map_err(|_| stopping())?;
        answered.await.map_err(|_| stopping())?
    }
}
