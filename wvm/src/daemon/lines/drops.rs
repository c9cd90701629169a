//! Counts the datagrams that the kernel dropped because a listener was behind.

use std::{collections::BTreeMap, io, os::fd::AsFd};

use parking_lot::Mutex;
use wvm_protocol::DroppedDatagrams;
use wvm_types::Time;

use crate::config::Endpoint;

/// Where the inode and the count of drops are in a row of `/proc/net/udp`.
const INODE_COLUMN: usize = 9;
const DROPS_COLUMN: usize = 12;

/// The host's UDP listeners, by the inode of each one's socket.
#[derive(Default)]
pub struct DropCounts(Mutex<BTreeMap<u64, DroppedDatagrams>>);

impl DropCounts {
    pub fn watch(&self, endpoint: Endpoint, socket: impl AsFd) -> io::Result<()> {
        let inode = rustix::fs::fstat(socket)?.st_ino;
        self.0.lock().insert(inode, DroppedDatagrams { listener: endpoint.to_string(), count: 0, noticed: None });
        Ok(())
    }

    /// Brings each listener's count up to date with the kernel's, and gives them all.
    pub fn read(&self, now: Time) -> Vec<DroppedDatagrams> {
        let mut listeners = self.0.lock();
        if listeners.is_empty() {
            return Vec::new();
        }
        // A host without IPv6 has no second table.
        let tables = ["/proc/net/udp", "/proc/net/udp6"].map(std::fs::read_to_string);
        for row in tables.iter().flatten().flat_map(|table| table.lines()) {
            let number = |column| row.split_whitespace().nth(column)?.parse::<u64>().ok();
            if let Some(listener) = number(INODE_COLUMN).and_then(|inode| listeners.get_mut(&inode))
                && let Some(count) = number(DROPS_COLUMN).filter(|count| *count != listener.count)
            {
                listener.count = count;
                listener.noticed = Some(now);
            }
        }
        listeners.values().cloned().collect()
    }
}
