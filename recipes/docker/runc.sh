#!/bin/sh
# Stands before runc, so that containers and build steps trust the gateway's CA as the sandbox does. The roots go under
# /dev and into variables that the container does not set itself, so nothing of them gets into an image.
set -eu
roots=/etc/ssl/certs/ca-certificates.crt
inside=/dev/dormouse-roots.crt
names='SSL_CERT_FILE REQUESTS_CA_BUNDLE PIP_CERT CURL_CA_BUNDLE GIT_SSL_CAINFO CARGO_HTTP_CAINFO AWS_CA_BUNDLE
    GRPC_DEFAULT_SSL_ROOTS_FILE_PATH NODE_EXTRA_CA_CERTS DENO_CERT'

# shellcheck disable=SC2016 # The variables are jq's.
amend() {
    variables='def trusting: .env += ([$names | splits("\\s+")] - [.env[]? | split("=")[0]] | map("\(.)=\($inside)"));'
    jq --arg roots $roots --arg inside $inside --arg names "$names" "$variables $2" "$1" >"$1.new" && mv "$1.new" "$1"
}

before=
for word; do
    # shellcheck disable=SC2016 # Likewise.
    case $before in
    --bundle) amend "$word/config.json" '.process |= trusting |
        .mounts += [{destination: $inside, source: $roots, type: "bind", options: ["bind", "ro"]}]' ;;
    --process) amend "$word" trusting ;;
    esac
    before=$word
done
exec /usr/sbin/runc "$@"
