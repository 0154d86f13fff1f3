#!/bin/sh
# Usage: start.sh LIMIT CHROMIUM...
# Runs the Chromium command that it is given, with DevTools on stdin and stdout, so that no port leads to it.
# The profile stays in RAM. Its storage is unpacked first if the host has put it there, and packed into LIMIT bytes afterwards.
set -eu
limit=$1
shift
mkdir -p /dev/shm/profile/Default
cd /dev/shm/profile/Default
[ ! -e /dev/shm/loaded.tgz ] || tar -xzf /dev/shm/loaded.tgz

# Chromium's own sandbox needs user namespaces, which a container does not get.
unshare --user true 2>/dev/null || set -- "$@" --no-sandbox
# Its databases are made to survive a crash, so they are packed however it ends.
status=0
"$@" --user-data-dir=/dev/shm/profile --remote-debugging-pipe about:blank 3<&0 4>&1 </dev/null >&2 || status=$?

# A part is one origin's IndexedDB, which may be several folders, or the bucket of an embedded site.
parts() {
    for path in IndexedDB/* WebStorage/*/IndexedDB; do
        [ ! -d "$path" ] || echo "${path%.indexeddb.*}"
    done | sort -u
}

kib() {
    du -skc "$1" "$1".indexeddb.* 2>/dev/null | tail -n 1 | cut -f 1
}

# Fails if the archive is over the limit, and stops compressing there.
pack() {
    rm -f /dev/shm/whole
    { tar -czf - --exclude=CacheStorage 'Local Storage' IndexedDB WebStorage && : >/dev/shm/whole; } |
        head -c $((limit + 1)) >/dev/shm/packing.tgz || exit
    [ "$(wc -c </dev/shm/packing.tgz)" -le "$limit" ] || return 1
    [ -e /dev/shm/whole ] || exit 1
    mv /dev/shm/packing.tgz /dev/shm/saved.tgz
}

# Puts a part back as it was loaded.
revert() {
    rm -rf "$1" "$1".indexeddb.*
    for path in "/dev/shm/loaded/$1" "/dev/shm/loaded/$1".indexeddb.*; do
        [ ! -e "$path" ] || mv "$path" "${1%/*}/"
    done
    echo "$1" >>/dev/shm/reverted
}

mkdir -p 'Local Storage' IndexedDB WebStorage
: >/dev/shm/reverted
if pack; then exit "$status"; fi

# The parts that have grown most are put back first, until the rest fits.
rm /dev/shm/packing.tgz
mkdir /dev/shm/loaded
[ ! -e /dev/shm/loaded.tgz ] || tar -xzf /dev/shm/loaded.tgz -C /dev/shm/loaded
parts | while read -r part; do
    growth=$(($(kib "$part") - $(kib "/dev/shm/loaded/$part")))
    [ "$growth" -le 0 ] || echo "$growth $part"
done | sort -rn >/dev/shm/grown
while read -r _ part; do
    revert "$part"
    if pack; then break; fi
done </dev/shm/grown
exit "$status"
