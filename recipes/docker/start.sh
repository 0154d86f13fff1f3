#!/bin/sh
# The `docker` service.
set -eu
if ! unshare --mount true 2>/dev/null; then
    echo 'Docker needs a VM, and this sandbox is a container; start the server with another driver' >&2
    exit 1
fi
exec dockerd
