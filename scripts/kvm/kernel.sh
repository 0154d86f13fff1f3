#!/bin/sh
# Usage: kernel.sh FOLDER. Puts the emulated machine's kernel and initramfs in the folder, from Debian's packages.
set -eu
out=$(realpath -m "$1")
here=$(dirname "$(realpath "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# The cloud kernel, which guests have, lacks 9p. mmdebstrap only lends its package lists here, and installs nothing.
# shellcheck disable=SC2016 # The hook's shell expands these.
SCRATCH=$scratch mmdebstrap --quiet --mode=chrootless --variant=extract --architectures=amd64 \
    --skip=check/chrootless --skip=check/qemu --skip=check/signed-by \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg --extract-hook='
        export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
        kernel=$(apt-cache depends linux-image-amd64 | sed -n "s/.*Depends: //p")
        cd "$SCRATCH" && apt-get -qq download "$kernel" busybox-static 2>/dev/null' \
    bookworm /dev/null
for package in *.deb; do
    dpkg-deb --extract "$package" packages
done

mkdir -p initramfs/bin
cp packages/bin/busybox initramfs/bin
cp "$here/init.sh" initramfs/init
(
    cd packages
    cp --parents --recursive --target-directory ../initramfs \
        lib/modules/*/kernel/arch/x86/kvm lib/modules/*/kernel/virt lib/modules/*/kernel/drivers/crypto/ccp \
        lib/modules/*/kernel/drivers/virtio lib/modules/*/kernel/drivers/block/virtio_blk.ko \
        lib/modules/*/kernel/drivers/block/loop.ko \
        lib/modules/*/kernel/drivers/watchdog/i6300esb.ko lib/modules/*/kernel/drivers/watchdog/watchdog.ko \
        lib/modules/*/kernel/net/9p lib/modules/*/kernel/fs/9p \
        lib/modules/*/kernel/fs/netfs lib/modules/*/kernel/fs/fscache \
        lib/modules/*/kernel/fs/ext4 lib/modules/*/kernel/fs/jbd2 lib/modules/*/kernel/fs/mbcache.ko \
        lib/modules/*/kernel/lib/crc16.ko lib/modules/*/kernel/crypto/crc32c_generic.ko
)

mkdir -p "$out"
(cd initramfs && find . | bin/busybox cpio -o -H newc 2>/dev/null) >"$out/initramfs"
cp packages/boot/vmlinuz-* "$out/vmlinuz"
