#!/bin/sh
# Boots throwaway copies of this machine under systemd, each in a network namespace, on a bridge that leads nowhere else.
# Usage, as process 1 of new mount, network and process namespaces: boot.sh FOLDER PACKAGES NAME...
# Each has nginx running, and a user `sam` with sudo and the files of the folder PACKAGES. They end when standard input does.
set -eu
dir=$1 packages=$2
shift 2

# systemd takes the control groups that it is started in for its own.
groups=$(findmnt -rn -t cgroup2 -o TARGET; findmnt -rn -t cgroup -O name=systemd -o TARGET || true)
ours=$(basename "$(dirname "$dir")")
finish() {
    kill -KILL -1 || true
    wait
    for group in $groups; do
        for _ in $(seq 100); do
            find "$group/$ours" -depth -type d -exec rmdir {} + && break
            sleep 0.05
        done
    done
}
trap finish EXIT

# Boots a machine, and again each time that it reboots, which systemd-nspawn tells by the status 133.
boot() {
    status=133 boots=0
    while [ "$status" = 133 ]; do
        status=0 boots=$((boots + 1))
        (
            for group in $groups; do
                mkdir -p "$group/$ours/$1-$boots"
                echo 0 >"$group/$ours/$1-$boots/cgroup.procs"
            done
            exec systemd-nspawn --quiet --register=no --keep-unit --console=passive --link-journal=no --resolv-conf=off \
                --network-namespace-path "/run/netns/$1" --directory "$dir/$1/root" --machine "$1" --boot
        ) || status=$?
    done
}

mount -t tmpfs tmpfs "$dir"
mount -t tmpfs tmpfs /run
ip link add fleet up type bridge
number=0 hosts="127.0.0.1 localhost"
for name in "$@"; do
    number=$((number + 1))
    hosts="$hosts
192.0.2.$number $name.example $name"
done

number=0
for name in "$@"; do
    number=$((number + 1)) root=$dir/$name/root
    mkdir -p "$root" "$dir/$name/upper" "$dir/$name/work"
    mount -t overlay overlay -o "lowerdir=/,upperdir=$dir/$name/upper,workdir=$dir/$name/work" "$root"
    rm -rf "$root"/etc/systemd/system/*.wants "$root/etc/fstab" "$root/etc/machine-id" "$root/etc/hosts" "$root/etc/hostname"
    echo "$hosts" >"$root/etc/hosts"
    systemd-machine-id-setup --root "$root"
    systemctl --root "$root" enable nginx
    chroot "$root" useradd --create-home --shell /bin/bash sam
    echo 'sam ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/sam"
    cp "$packages"/*.deb "$root/home/sam"

    ip netns add "$name"
    ip link add "$name" up master fleet type veth peer eth0 netns "$name"
    ip -n "$name" address add "192.0.2.$number/24" dev eth0
    ip -n "$name" link set eth0 up
    ip -n "$name" link set lo up
    boot "$name" &
done
cat >/dev/null
