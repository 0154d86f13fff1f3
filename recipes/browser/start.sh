#!/bin/sh
# Runs the Chromium command that it is given, with DevTools on stdin and stdout, so that no port leads to it.
# The profile stays in RAM. Its storage is unpacked first if the host has put it there, and packed after a clean exit.
set -eu
mkdir -p /dev/shm/profile/Default
cd /dev/shm/profile/Default
[ ! -e /dev/shm/loaded.tgz ] || tar -xzf /dev/shm/loaded.tgz
rm -f /dev/shm/loaded.tgz

# Chromium's own sandbox needs user namespaces, which a container does not get.
unshare --user true 2>/dev/null || set -- "$@" --no-sandbox
"$@" --user-data-dir=/dev/shm/profile --remote-debugging-pipe about:blank 3<&0 4>&1 </dev/null >&2

mkdir -p 'Local Storage' IndexedDB WebStorage
tar -czf /dev/shm/saved.tgz --exclude=CacheStorage 'Local Storage' IndexedDB WebStorage
