#!/bin/sh
# Usage: machine.sh KERNEL FOLDER. Runs FOLDER/command as root in an emulated machine whose own KVM works, and ends with
# its status. KERNEL is what kernel.sh has made. A copy of FOLDER is the machine's /mnt, on ext4. It has no network.
set -eu
PATH=$PATH:/usr/sbin:/sbin
kernel=$1
folder=$2
disk=$folder.ext4
status=$folder.status
trap 'rm -f "$disk" "$status"' EXIT

mke2fs -q -F -t ext4 -E lazy_itable_init=1,lazy_journal_init=1 -d "$folder" "$disk" 40G >/dev/null
# QEMU emulates AMD's virtualisation and not Intel's, whichever the host has.
qemu-system-x86_64 -accel tcg -machine q35 -cpu EPYC-Rome,+svm,+npt -m 6G -nic none -display none -nodefaults -no-reboot \
    -kernel "$kernel/vmlinuz" -initrd "$kernel/initramfs" \
    -append 'console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off' \
    -drive "file=$disk,format=raw,if=virtio,cache=unsafe" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -device i6300esb -action watchdog=poweroff \
    -serial stdio -serial "file:$status" </dev/null 2>&1 | grep --line-buffered -v "TCG doesn't support"

if [ ! -s "$status" ]; then
    echo 'error: the emulated machine ended before its command did' >&2
    exit 1
fi
exit "$(tr -d '\r' <"$status")"
