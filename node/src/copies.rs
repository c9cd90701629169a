//! Finds a second daemon with this host's name and key, as when a state folder or a whole machine has been cloned.
//!
//! A host that learns of a record of itself with another address asks the daemon there who it is. If that daemon has the
//! same name, the one that joined later stops, and the other reports it to `wvm doctor`.

use std::sync::Arc;

use parking_lot::Mutex;
use tracing::error;
use wvm_protocol::{
    Answer as _, CopySeen,
    peer::{self, Daemon},
};
use wvm_types::{Name, text::printable};

use crate::{Basics, Env, QUESTION, Transport};

pub struct Copies {
    env: Arc<Env>,
    /// This host.
    name: Name,
    transport: Arc<dyn Transport>,
    me: Mutex<Daemon>,
    latest: Mutex<Option<CopySeen>>,
}

/// The daemon that has had the host's name for longer sorts first.
fn seniority(daemon: &Daemon) -> impl Ord {
    (daemon.joined.is_none(), daemon.joined, &daemon.address)
}

impl Copies {
    pub(crate) fn new(basics: &Basics) -> Self {
        Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            transport: basics.transport.clone(),
            me: Mutex::new(Daemon { address: basics.settings.get().address.clone(), joined: None }),
            latest: Mutex::default(),
        }
    }

    pub(crate) fn note_joined(&self) {
        self.me.lock().joined = Some(self.env.now());
    }

    /// The latest copy that has been found since this daemon started.
    pub fn latest(&self) -> Option<CopySeen> {
        self.latest.lock().clone()
    }

    /// Asks whatever runs at another address of this host. If this daemon is a copy of that one, it fails for good.
    pub(crate) async fn look_at(&self, address: &str) {
        let request = peer::FIND_COPY.json(&self.me.lock());
        let Ok(connection) = self.transport.connect_to(address).await else { return };
        let reply = connection.send(request, QUESTION).await.ok().filter(|reply| reply.status.is_success());
        if let Some(Ok(Some(other))) = reply.map(|reply| Option::<Daemon>::decode(reply.body)) {
            self.meet(&other);
        }
    }

    /// Answers [`peer::FIND_COPY`].
    pub fn answer(&self, caller: &Name, other: &Daemon) -> Option<Daemon> {
        (*caller == self.name).then(|| {
            self.meet(other);
            self.me.lock().clone()
        })
    }

    fn meet(&self, other: &Daemon) {
        let me = self.me.lock().clone();
        let address = printable(&other.address);
        if seniority(other) < seniority(&me) {
            self.env.fail(format!(
                "{} is running already, at {address}, and this state folder is a copy of its own. To make a new host of \
                 this machine, remove the folder and `wvm join` under another name",
                self.name
            ));
        } else if *other != me {
            error!("a copy of this host was started at {address}, and has been told to stop");
            *self.latest.lock() = Some(CopySeen { address, at: self.env.now() });
        }
    }
}
