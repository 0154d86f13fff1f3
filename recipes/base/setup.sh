#!/bin/sh
# Runs as root inside the new root, once the packages are installed.
set -eu
umask 022

groupadd --gid 1000 user
useradd --create-home --uid 1000 --gid 1000 --shell /bin/bash user
# These variables name the gateway's CA to programs that have roots of their own.
cat >/etc/sudoers.d/user <<'END'
Defaults env_keep += "SSL_CERT_FILE REQUESTS_CA_BUNDLE PIP_CERT CURL_CA_BUNDLE GIT_SSL_CAINFO CARGO_HTTP_CAINFO"
Defaults env_keep += "AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH NODE_EXTRA_CA_CERTS DENO_CERT JAVA_TOOL_OPTIONS"
user ALL=(ALL:ALL) NOPASSWD: ALL
END
chmod 440 /etc/sudoers.d/user

mkdir -p /code
find /usr/local /code -type d -exec chmod 777 {} +

# These were copied from the host that builds the template. Init fills them in at each boot.
for file in /etc/hostname /etc/resolv.conf /etc/hosts /etc/machine-id; do
    rm -f "$file"
    : >"$file"
done
