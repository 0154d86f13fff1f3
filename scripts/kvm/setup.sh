#!/bin/sh
# Usage: setup.sh firecracker|jailer|qemu COMMAND…. Runs a test program with that way of running guests on KVM.
set -eu
export DORMOUSE_TEST_DRIVER=firecracker DORMOUSE_TEST_ACCELERATION=kvm
case $1 in
firecracker) ;;
jailer) export DORMOUSE_TEST_AS_ROOT=1 ;;
qemu) DORMOUSE_TEST_DRIVER=qemu ;;
*)
    echo "error: there is no set-up '$1'; there are firecracker, jailer and qemu" >&2
    exit 2
    ;;
esac
shift
exec "$@"
