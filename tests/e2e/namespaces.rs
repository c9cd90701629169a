//! Network and mount namespaces that last no longer than the test.

use std::{
    fs::File,
    io::{BufRead as _, BufReader},
    os::fd::AsFd as _,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::harness::*;

pub struct Namespace {
    /// It ends when its standard input does.
    holder: Guard,
    kind: &'static str,
}

impl Namespace {
    /// `kind` is `--net` or `--mount`.
    pub fn new(kind: &'static str) -> Option<Self> {
        let mut unshare = Command::new(program(&["unshare"])?);
        unshare.args([kind, "sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut holder = Guard(unshare.spawn().unwrap());
        match BufReader::new(holder.0.stdout.take().unwrap()).lines().next() {
            Some(_) => Some(Self { holder, kind }),
            None => (None, skip("root, to make namespaces")).0,
        }
    }

    pub fn pid(&self) -> u32 {
        self.holder.0.id()
    }

    /// What to put before a command for it to run in here.
    pub fn wrapper(&self) -> String {
        format!("nsenter --target {} {}", self.pid(), self.kind)
    }

    #[track_caller]
    pub fn shell(&self, script: &str) {
        let script = format!("PATH=$PATH:/usr/sbin; {script}");
        wvm(Command::new("nsenter").args(self.wrapper().split(' ').skip(1)).args(["sh", "-ec", &script])).code(0);
    }

    /// Moves this thread, and whatever it starts from now on, into a network namespace.
    pub fn enter(&self) {
        let file = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    /// A path as it is in a mount namespace.
    pub fn path(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.pid(), path.display()).into()
    }
}

/// The address of a host of [`network`].
pub fn address(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

/// A namespace for each host, on a bridge in one that this thread is then in. Rules in the chain `chaos input` cut it off.
pub fn network(hosts: usize) -> Option<(Namespace, Vec<Namespace>)> {
    let (hub, _, _) = (Namespace::new("--net")?, program(&["nft"])?, program(&["ip"])?);
    // A link would get its IPv6 address a second or two later, and Chromium drops its requests when any address changes.
    hub.shell("[ ! -d /proc/sys/net/ipv6 ] || echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6");
    hub.shell("ip link set lo up; ip link add fleet up type bridge; ip address add 192.0.2.100/24 dev fleet");
    let plug = |host: usize| {
        let net = Namespace::new("--net")?;
        hub.shell(&format!("ip link add to{host} up master fleet type veth peer name wire netns {}", net.pid()));
        net.shell(&format!("ip link set lo up; ip link set wire up; ip address add {}/24 dev wire", address(host)));
        net.shell("nft 'add table chaos; add chain chaos input { type filter hook input priority 0; }'");
        Some(net)
    };
    let nets = (0..hosts).map(plug).collect::<Option<_>>()?;
    hub.enter();
    Some((hub, nets))
}
