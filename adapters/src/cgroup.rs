//! The limit on memory that the daemon's control group, or one above it, sets.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use crate::host::{Mount, mounts};

/// The files of the memory controller, in one version of control groups.
struct Controller {
    limit: &'static str,
    usage: &'static str,
    /// The line of `memory.stat` with the cache that the kernel would drop before it killed anything.
    reclaimable: &'static str,
}

const VERSION_1: Controller =
    Controller { limit: "memory.limit_in_bytes", usage: "memory.usage_in_bytes", reclaimable: "total_inactive_file " };
const VERSION_2: Controller =
    Controller { limit: "memory.max", usage: "memory.current", reclaimable: "inactive_file " };

/// The folders of a process's group and of those above it, as far as they are mounted.
pub struct MemoryGroups(Vec<(PathBuf, &'static Controller)>);

#[derive(Debug, PartialEq)]
pub struct Usage {
    pub limit_bytes: u64,
    pub used_bytes: u64,
}

impl MemoryGroups {
    pub fn of_this_process() -> Self {
        Self::new(&fs::read_to_string("/proc/self/cgroup").unwrap_or_default(), &mounts().unwrap_or_default())
    }

    /// `memberships` has lines of `NUMBER:CONTROLLERS:GROUP`.
    fn new(memberships: &str, mounts: &[Mount]) -> Self {
        let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
        let mut folders = Vec::new();
        for (controllers, group) in memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
            for mount in mounts {
                let controller = match mount.kind.as_str() {
                    "cgroup2" if controllers.is_empty() => &VERSION_2,
                    "cgroup" if has_memory(controllers) && has_memory(&mount.options) => &VERSION_1,
                    _ => continue,
                };
                let Ok(beneath) = Path::new(group).strip_prefix(&mount.root) else { continue };
                folders.extend(beneath.ancestors().map(|group| (mount.point.join(group), controller)));
            }
        }
        Self(folders)
    }

    /// The group with the lowest limit, if that is below the machine's memory.
    pub fn tightest(&self, machine_bytes: u64) -> io::Result<Option<Usage>> {
        let mut tightest = None;
        let mut lowest = machine_bytes;
        for (folder, controller) in &self.0 {
            let limit = match fs::read_to_string(folder.join(controller.limit)) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                // A group without a limit has `max`.
                text => text?.trim().parse().unwrap_or(u64::MAX),
            };
            if limit < lowest {
                lowest = limit;
                tightest = Some((folder, controller));
            }
        }
        let Some((folder, controller)) = tightest else { return Ok(None) };
        let usage: u64 = fs::read_to_string(folder.join(controller.usage))?.trim().parse().map_err(io::Error::other)?;
        let stat = fs::read_to_string(folder.join("memory.stat"))?;
        let reclaimable = stat.lines().find_map(|line| line.strip_prefix(controller.reclaimable)?.parse().ok());
        Ok(Some(Usage { limit_bytes: lowest, used_bytes: usage.saturating_sub(reclaimable.unwrap_or(0)) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_version_2_the_lowest_limit_above_a_process_binds_it() {
        let point = tempfile::tempdir().unwrap();
        let mount = Mount {
            root: "/".into(),
            point: point.path().into(),
            kind: "cgroup2".into(),
            source: "cgroup2".into(),
            options: "rw".into(),
        };
        for (group, limit) in [("pod", "1000\n"), ("pod/app", "max\n")] {
            let folder = point.path().join(group);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("memory.max"), limit).unwrap();
            fs::write(folder.join("memory.current"), "700\n").unwrap();
            fs::write(folder.join("memory.stat"), "active_file 50\ninactive_file 200\n").unwrap();
        }
        let groups = MemoryGroups::new("0::/pod/app\n", &[mount]);
        assert_eq!(groups.tightest(5000).unwrap(), Some(Usage { limit_bytes: 1000, used_bytes: 500 }));
        assert_eq!(groups.tightest(900).unwrap(), None);
    }
}
