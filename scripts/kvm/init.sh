#!/bin/busybox sh
# shellcheck shell=dash
# The emulated machine's first process. It runs /mnt/command in the host's own root, which it may only read.
set -eu
/bin/busybox --install -s /bin
mkdir -p /proc /host
mount -t proc proc /proc
depmod
modprobe -a virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 loop kvm_amd i6300esb

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/pts /host/dev/shm
mount -t devpts -o ptmxmode=666 devpts /host/dev/pts
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host/run
mount -t ext4 -o noinit_itable /host/dev/vda /host/mnt
ln -s /proc/self/fd /host/dev/fd
mkdir -m 1777 /host/mnt/tmp
chgrp 65534 /host/dev/kvm
chmod 660 /host/dev/kvm
ip link set lo up
# QEMU 7.2 can stop running the machine and spin. It then turns the machine off, since nothing feeds the watchdog.
watchdog -T 600 -t 30 /host/dev/watchdog
# As on Ubuntu, a process may read the memory of its descendants only.
echo 1 >/proc/sys/kernel/yama/ptrace_scope

# A process under `chroot` may make no user namespace, so the root itself is switched.
# The shell then waits for the power to go, with a builtin, since its files may have gone already.
# shellcheck disable=SC2016 # The next shell expands it.
exec switch_root /host /bin/sh -c '
    stty -onlcr
    env -i PATH=/mnt/bin:/usr/bin:/bin:/usr/sbin:/sbin HOME=/mnt/tmp TMPDIR=/mnt/tmp LANG=C.UTF-8 /bin/sh /mnt/command
    echo $? >/dev/ttyS1
    echo o >/proc/sysrq-trigger
    read -r _'
