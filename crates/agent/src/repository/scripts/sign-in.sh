# shellcheck shell=bash
# Gives git the owner's name, and a helper that offers the placeholder to this repository alone.
set -eu
git config --global user.name "$DORMOUSE_NAME"
git config --global user.email "$DORMOUSE_EMAIL"
git config --global push.default current
git config --global push.autoSetupRemote true
# Over HTTP/2, git can hang at the end of a large push, waiting on itself for more to send.
git config --global "http.$DORMOUSE_URL.version" HTTP/1.1
git config --global "credential.$DORMOUSE_URL.helper" \
    "!f() { echo username=x-access-token; echo password=$DORMOUSE_PLACEHOLDER; }; f"
