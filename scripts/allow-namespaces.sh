#!/bin/sh
# Usage: allow-namespaces.sh PROGRAM. Where AppArmor keeps the program from building templates, gives it a profile.
set -eu
program=$1
restricted=$(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2>/dev/null || true)
[ "$restricted" = 1 ] || exit 0
"$program" doctor | grep -q 'apparmor-profile install' || exit 0

echo "AppArmor restricts user namespaces here; installing a profile that allows them to $program" >&2
sudo "$(dirname "$0")/../packaging/apparmor-profile" install "$program"
# A server that is running would keep its restriction.
said=$("$program" down 2>&1) || { echo "$said" >&2; exit 1; }
