#!/bin/sh
# Builds the guest's init for arm64 on an x86-64 machine, as FOLDER/init, for DORMOUSE_FOREIGN_INIT.
set -eu
folder=$(realpath -m "$1")
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu
# A standard library fits only its own compiler, and conda-forge's may be older than the workspace asks for.
conda_version=1.94.0

if [ ! -d "$(rustc --print sysroot)/lib/rustlib/$target" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "SKIPPED: the init for arm64, which needs \`rustup target add $target\` or micromamba" >&2
        exit
    fi
    [ -d "$folder/rust" ] ||
        micromamba create -y -q -p "$folder/rust" -c conda-forge --no-deps rust=$conda_version \
            rust-std-$target=$conda_version rust-std-x86_64-unknown-linux-gnu=$conda_version
    export RUSTC="$folder/rust/bin/rustc"
fi
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=gcc
RUSTFLAGS='-Ctarget-feature=+crt-static -Crelocation-model=static' cargo build --quiet --locked --ignore-rust-version \
    --package dormouse-guest-init --example init --profile guest --target $target --target-dir "$folder/build"
cp "$folder/build/$target/guest/examples/init" "$folder/init"
