#!/bin/sh
# Installs the system packages that are missing, and checks Rust. Only apt-get runs as root.
# It never removes a package: where apt could install something only by removing another, it stops.
# With the argument `test` it also installs what the linters and tests need, and with `full` what the slow tests do.
# With `compiler` it installs only what it takes to compile and lint the Rust code.
set -eu
cd "$(dirname "$0")/.."

is_installed() {
    dpkg-query --show --showformat '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
}

is_backport() {
    is_installed "$1" && dpkg-query --show --showformat '${Version}\n' "$1" | grep -q '~bpo'
}

purpose=${1:-run}

packages='ca-certificates gcc git libc6-dev'
# Any npm will do for building the app and installing harnesses, and Debian's conflicts with others.
command -v npm >/dev/null || packages="$packages npm"
if [ "$purpose" != compiler ]; then
    qemu='qemu-system-x86'
    [ "$(uname -m)" != aarch64 ] || qemu='qemu-system-arm'
    packages="$packages debian-archive-keyring e2fsprogs fakechroot fakeroot mmdebstrap squashfs-tools uidmap $qemu"
fi
if [ "$purpose" = test ] || [ "$purpose" = full ]; then
    packages="$packages libnss3-tools pebble python3 python3-venv shellcheck"
    # Docker's containerd.io has a runc too, and conflicts with Debian's. An ordinary user's PATH may lack sbin.
    (PATH=$PATH:/usr/sbin && command -v runc >/dev/null) || is_installed containerd.io || packages="$packages runc"
    command -v chromium >/dev/null || command -v google-chrome >/dev/null || packages="$packages chromium"
fi
if [ "$purpose" = full ]; then
    packages="$packages bc bison dropbear-bin flex libelf-dev openssl python3-pip ripgrep xz-utils"
    [ "$(uname -m)" = aarch64 ] || packages="$packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-system-arm"
    command -v go >/dev/null || packages="$packages golang-go"
    command -v jlink >/dev/null || packages="$packages default-jdk-headless"
    ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || packages="$packages postgresql"
fi

fail() {
    printf 'error: %s\n' "$1" >&2
    [ $# -lt 2 ] || printf 'run:   %s\n' "$2" >&2
    exit 1
}

case $(uname -sm) in
'Linux x86_64' | 'Linux aarch64') ;;
*) fail "dormouse runs on x86-64 and arm64 Linux, and this is $(uname -sm)" ;;
esac

needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
found=$(rustc --version 2>/dev/null | cut -d' ' -f2)
if [ -z "$found" ] || [ "$(printf '%s\n' "$needed" "$found" | sort -V | head -n 1)" != "$needed" ]; then
    if command -v rustup >/dev/null; then
        fix='rustup update stable && rustup default stable'
    else
        fix="curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y"
        command -v curl >/dev/null || fix="sudo apt-get install --no-remove curl && $fix"
    fi
    fail "dormouse needs Rust $needed or newer, and this machine has ${found:-none}" "$fix"
fi
if [ "$purpose" != run ] && ! { cargo clippy --version && cargo fmt --version; } >/dev/null 2>&1; then
    rustup component add clippy rustfmt || fail 'clippy or rustfmt is missing' 'rustup component add clippy rustfmt'
fi

if ! command -v dpkg-query >/dev/null; then
    fail "this script knows Debian and Ubuntu; elsewhere, install the likes of: $packages"
fi
missing=
for package in $packages; do
    is_installed "$package" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "installing system packages:$missing" >&2
as_root=
if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || fail 'that needs root, and there is no sudo' "su -c 'apt-get update && apt-get install --no-remove$missing'"
    as_root=sudo
fi

# Takes apt-get's options and packages.
install() {
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-remove --no-install-recommends "$@" >/dev/null
}

install_from_backports() {
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)-backports
    sources=$(mktemp)
    trap 'rm "$sources"' EXIT
    [ ! -e /etc/apt/sources.list ] || cat /etc/apt/sources.list >"$sources"
    # Container images often keep a backport and drop its source. The source is then added for this one install.
    if ! apt-cache policy | grep -q "n=$suite,"; then
        printf '\ndeb http://deb.debian.org/debian %s main\n' "$suite" >>"$sources"
        $as_root apt-get update -qq -o Dir::Etc::SourceList="$sources" || true
    fi
    install -o Dir::Etc::SourceList="$sources" --target-release "$suite" "$@"
}

# One broken third-party source fails the update, and need not stop the install.
$as_root apt-get update -qq || true
# Debian 12's QEMU conflicts with the qemu-utils of its backports, so it is then taken from the backports as well.
emulators=$(echo "$missing" | grep -o 'qemu-system-[a-z0-9]*' | xargs)
if [ -n "$emulators" ] && is_backport qemu-utils; then
    # shellcheck disable=SC2086 # It is a list of words.
    install_from_backports $emulators || echo "apt could not install $emulators from the backports" >&2
fi
# shellcheck disable=SC2086 # It is a list of words.
if install $missing; then
    exit 0
fi
# shellcheck disable=SC2086 # It is a list of words.
in_the_way=$(apt-get install --simulate --no-install-recommends $missing 2>/dev/null | sed -n 's/^Remv \([^ ]*\).*/\1/p' | xargs)
[ -n "$in_the_way" ] || fail "apt could not install$missing; its own message is above"
fail "apt could go on only by removing: $in_the_way. Nothing was removed. See the conflict, and settle it yourself" \
    "apt-get install --simulate --no-install-recommends$missing"
