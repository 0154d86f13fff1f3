#!/bin/sh
# Follows the base template's set-up.
set -eu
chmod 755 /usr/local/sbin/runc /usr/local/sbin/start-docker
usermod --append --groups docker user
