#!/bin/sh
# Runs as root, in two steps around a copy of /memory to the host. `mark` notes the time, and `empty` then removes the
# clone, but for the files that have been written since and so may be missing from the copy.
set -eu
stamp=/tmp/.dormouse-memory-copied
if [ "$1" = mark ]; then
    rm -f "$stamp"
    touch "$stamp"
elif [ -d /memory ]; then
    [ -e "$stamp" ]
    rm -rf /memory/.git
    find /memory ! -type d ! -newer "$stamp" -delete
    find /memory -mindepth 1 -type d -empty -delete
    rm "$stamp"
fi
