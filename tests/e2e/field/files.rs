//! A write changes the contents and nothing else; odd names; and the disks and memory of real machines.

use std::fs;

use serde_json::json;

use crate::{harness::*, namespaces::Namespace};

#[test]
fn a_daemon_that_is_not_root_writes_a_file_of_its_group_in_place_and_says_so() {
    let Some(fleet) = TestFleet::unprivileged("") else { return };
    fleet.shell(
        "cd a/data; mkdir closed; for file in shared closed/shared; do \
         echo 'a longer text' > $file; chown root:65534 $file; chmod 664 $file; done",
    );
    for file in ["shared", "closed/shared"] {
        assert_eq!(
            fleet.answer(&format!("files.write:data/{file}"), "text = 'new'"),
            json!({"bytes": 3, "atomic": false})
        );
        assert_eq!(fleet.shell(&format!("cd a/data; cat {file}; stat -c ' %u:%g %a' {file}")), "new 0:65534 664\n");
    }
    assert_eq!(fleet.answer("files.write:data/own", "text = 'new'")["atomic"], true);
    assert_eq!(fleet.shell("ls -A a/data"), "closed\nown\nshared\n");
}

#[test]
fn a_write_keeps_access_lists_attributes_and_other_names() {
    if program(&["setfacl"]).and_then(|_| program(&["getfattr"])).is_none() {
        return;
    }
    let fleet = TestFleet::of(&["a"], "");
    fleet.shell(
        "cd a/data; touch listed plain linked; chmod 600 listed; setfacl -m u:12345:r listed; \
         setfattr -n user.origin -v puppet listed; ln linked twin; ln -s $PWD/plain link; setfacl -d -m u:54321:rw .",
    );
    let describe = || fleet.shell("cd a/data; getfacl listed plain linked; getfattr -d listed; readlink link");
    let before = describe();
    let atomic = ["listed", "link", "linked"]
        .map(|it| fleet.answer(&format!("files.write:data/{it}"), "text = 'x'")["atomic"].take());
    assert_eq!(atomic, [true, true, false]);
    assert_eq!(describe(), before);
    assert_eq!(fleet.shell("cd a/data; cat listed plain twin"), "xxx");
}

#[test]
fn prune_removes_files_of_any_name_and_lists_those_that_it_cannot() {
    let Some(fleet) = TestFleet::unprivileged("") else { return };
    fleet.shell(
        r#"cd a/data; mkdir -m 1777 logs; cd logs
        for name in $(seq 10) '*.log.1' "$(printf 'a\tb')" "$(printf 'caf\351')" "$(printf 'caf\350')" 100%41; do
            echo x > "$name.gz"
        done
        chown 65534 ./*; echo x > roots.gz; touch -d '30 days ago' ./*"#,
    );
    let step = "[[step]]\nid = 's'\nrun = 'std#prune'\nneeds = ['files.list:data/logs', 'files.remove:data/logs']\n\
        with = { path = 'data/logs', older_than_days = 7, suffix = '.gz' }";
    let pruned = fleet.run(step, &[])["trail"][0]["output"].take();
    assert_eq!(json!([pruned["removed"], pruned["freed_bytes"], pruned["left"]]), json!([15, 30, 1]));
    assert_eq!(
        (&pruned["failed"][0]["name"], fleet.shell("ls a/data/logs").as_str()),
        (&json!("roots.gz"), "roots.gz\n")
    );
    assert_eq!(fleet.run(step, &[])["status"], "failed");
    for name in ["..", "%2E%2E", "a/b", "%2Fetc", ""] {
        assert_eq!(fleet.call("files.remove:data/logs", &format!("escaped_name = '{name}'"))["outcome"], "denied");
    }
}

#[test]
fn a_disk_at_a_path_with_a_space_is_listed_and_a_mounted_file_is_written() {
    let Some(namespace) = Namespace::new("--mount") else { return };
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", "");
    let [inside, outside] = ["a/data/hosts", "hosts"].map(|name| fleet.write(name, "old"));
    let point = fleet.path("My Disk");
    namespace.shell(&format!(
        r#"cd {}; mkdir "My Disk" "$(printf 'caf\351')"; mount -t tmpfs /dev/sdz1 "My Disk"
        mount -t tmpfs /dev/sdz2 "$(printf 'caf\351')"; mount --bind {outside:?} {inside:?}"#,
        fleet.fleet.dir.display()
    ));
    fleet.start_under("a", &namespace.wrapper());
    assert!(fleet.answer("host.metrics", "")["disks"][point.to_str().unwrap()]["total_bytes"].as_u64() > Some(0));
    assert_eq!(fleet.answer("files.write:data/hosts", "text = 'new'")["atomic"], false);
    assert_eq!(fleet.read("hosts"), "new");
}

/// A control group beneath this process's own, which is removed with this.
struct MemoryGroup(std::path::PathBuf);

impl MemoryGroup {
    fn new(limit: u64) -> Option<Self> {
        as_root("make a control group")?;
        let name = format!("wvm-{}", rand::random::<u32>());
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (folder, file) = match own.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, group)) => (format!("/sys/fs/cgroup/memory{group}/{name}"), "memory.limit_in_bytes"),
            None => (format!("/sys/fs/cgroup/{name}"), "memory.max"),
        };
        let group = Self(folder.into());
        if fs::create_dir(&group.0).and_then(|()| fs::write(group.0.join(file), limit.to_string())).is_err() {
            skip("the memory controller of control groups");
            return None;
        }
        Some(group)
    }
}

impl Drop for MemoryGroup {
    fn drop(&mut self) {
        wait_for("the group to empty", || fs::remove_dir(&self.0).is_ok() || !self.0.exists());
    }
}

#[test]
fn a_daemon_under_a_memory_limit_reports_that_limit() {
    const LIMIT: u64 = 1 << 30;
    let Some(group) = MemoryGroup::new(LIMIT) else { return };
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", "");
    fleet.start_under("a", &format!("sh -c 'echo 0 > {}/cgroup.procs; exec \"$@\"' sh", group.0.display()));
    let metrics = fleet.answer("host.metrics", "");
    assert_eq!(metrics["memory_limit_bytes"], LIMIT);
    assert!((0.1..100.0).contains(&metrics["memory_limit_used_percent"].as_f64().unwrap()), "{metrics}");
}
