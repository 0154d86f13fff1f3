#!/bin/sh
# Usage: run.sh test|bench [ARGUMENT…], through `make test-kvm` and `make bench-kvm`. Runs tests or the benchmark on KVM:
# this host's if a guest works on it, and otherwise that of an emulated machine. The arguments go to the test program.
set -eu
cd "$(dirname "$0")/../.."
job=$1
shift
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
work=$target/kvm
mkdir -p "$work"

loudly() {
    printf '\n*** %s\n\n' "$1" >&2
}

# Prints the path of the test or benchmark that Cargo builds with these arguments.
build() {
    cargo test --workspace "$@" --locked --no-run --message-format json-render-diagnostics >"$work/built.json"
    sed -n 's/.*"executable":"\([^"]*\/deps\/[^"]*\)".*/\1/p' "$work/built.json" | tail -n 1
}

# A debug build takes many times as long in the emulated machine, so only the tests that inject faults have one.
program=$target/release/dormouse
export DORMOUSE_TEST_PROGRAM="$program"
if [ "$job" = test ]; then
    runner=$(build --test vm)
    setups=${KVM_SETUPS:-firecracker jailer qemu}
else
    runner=$(build --bench kvm)
    setups=${KVM_SETUPS:-firecracker}
fi

# A server of our own finds out whether KVM works, and fills a cache, since the emulated machine has no network.
export DORMOUSE_HOME="$work/home" DORMOUSE_CACHE="$work/cache"
rm -rf "$DORMOUSE_HOME"
mkdir -p "$DORMOUSE_HOME"
printf '[gateway]\nmapped_only = true\n[vmm]\ndriver = "qemu"\n[sandbox]\nspares = 0\n' >"$DORMOUSE_HOME/config.toml"
trap '"$program" down' EXIT
"$program" up --listen 127.0.0.1:0 >"$work/up.log" 2>&1 || { cat "$work/up.log" >&2; exit 1; }
machine=host
if ! "$program" status --json | grep -q '"accelerated": *true'; then
    machine=emulated
    loudly "No guest works on this host's KVM, so an emulated machine is used. That takes hours, and is not hardware."
    "$program" run -- true
    for harness in claude-code codex opencode; do
        "$program" harness install "$harness"
    done
fi
trap - EXIT
"$program" down
unset DORMOUSE_HOME DORMOUSE_CACHE

# Puts into the folder all that the machine needs. It would be slow to read that from the host's file system.
stage() {
    folder=$1
    shift
    rm -rf "$folder"
    mkdir -p "$folder/bin" "$folder/tests"
    cp -al "$work/cache" "$folder/tests/cache"
    cp "$program" "$folder/bin/dormouse"
    cp "$runner" "$folder/bin/runner"
    cp scripts/kvm/setup.sh "$folder/bin"
    for tool in firecracker jailer; do
        ! command -v "$tool" >/dev/null || cp "$(command -v "$tool")" "$folder/bin"
    done
    case $job in
    test) cp "$target/debug/dormouse" "$folder/bin/dormouse-debug" ;;
    bench) cp -a "$DORMOUSE_BENCH_PEER" "$folder/peer" ;;
    esac
    printf '%s\n' "$@" >"$folder/arguments"
    cat >"$folder/command" <<'END'
export DORMOUSE_TEST_FOLDER=/mnt/tests DORMOUSE_TEST_PROGRAM=/mnt/bin/dormouse DORMOUSE_BENCH_PEER=/mnt/peer
export DORMOUSE_TEST_DEBUG_PROGRAM=/mnt/bin/dormouse-debug DORMOUSE_TEST_SLOW_HOST=1
xargs --arg-file /mnt/arguments --delimiter '\n' setup.sh
END
}

# Prints why a set-up cannot be run here, if it cannot.
obstacle() {
    if [ "$1" != qemu ] && ! command -v firecracker >/dev/null; then
        echo 'Firecracker is not on PATH; docs/operating/drivers.md says where to get it'
    elif [ "$1" = jailer ] && ! command -v jailer >/dev/null; then
        echo "Firecracker's jailer is not on PATH"
    elif [ "$1" = jailer ] && [ "$machine" = host ] && [ "$(id -u)" != 0 ] && ! sudo -n true 2>/dev/null; then
        echo 'the jailer needs root, or sudo with no password'
    fi
}

has_current_kernel() {
    [ -e "$work/kernel/vmlinuz" ] &&
        [ -z "$(find scripts/kvm/init.sh scripts/kvm/kernel.sh -newer "$work/kernel/vmlinuz")" ]
}

if [ "$machine" = emulated ] && ! has_current_kernel; then
    scripts/kvm/kernel.sh "$work/kernel"
fi
failed=
skipped=
for setup in $setups; do
    why=$(obstacle "$setup")
    if [ -n "$why" ]; then
        loudly "SKIPPED: the set-up '$setup', since $why"
        skipped="$skipped $setup"
        continue
    fi
    echo "=== $setup, on the $machine machine's KVM" >&2
    if [ "$machine" = emulated ]; then
        stage "$work/$job-$setup" "$setup" runner "$@"
        scripts/kvm/machine.sh "$work/kernel" "$work/$job-$setup" || failed="$failed $setup"
        rm -rf "${work:?}/$job-$setup"
    elif [ "$setup" = jailer ] && [ "$(id -u)" != 0 ]; then
        sudo --preserve-env env PATH="$PATH" scripts/kvm/setup.sh "$setup" "$runner" "$@" || failed="$failed $setup"
    else
        scripts/kvm/setup.sh "$setup" "$runner" "$@" || failed="$failed $setup"
    fi
done

# A run that has left a set-up out does not pass. KVM_SETUPS chooses fewer on purpose.
[ -z "$skipped" ] || loudly "SKIPPED:$skipped"
[ -z "$failed" ] || loudly "FAILED:$failed"
[ -z "$skipped$failed" ]
