#!/bin/sh
# Cargo runs this in place of rustc for the workspace's own crates, so that one pass both lints and compiles them.
exec clippy-driver "$@" -D warnings
