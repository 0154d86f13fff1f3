# shellcheck shell=bash
# Leaves the clone at the base branch, whatever an earlier try got done.
# shellcheck disable=SC2154 # leftovers.sh comes first.
set -eu
if [ -d "$DORMOUSE_FOLDER/.git" ]; then
    git -C "$DORMOUSE_FOLDER" fetch --prune origin
else
    rm -rf "$DORMOUSE_FOLDER.part"
    git clone --no-checkout "$DORMOUSE_URL" "$DORMOUSE_FOLDER.part"
    mv -T "$DORMOUSE_FOLDER.part" "$DORMOUSE_FOLDER"
fi
git -C "$DORMOUSE_FOLDER" checkout --quiet --force --detach "refs/remotes/origin/$DORMOUSE_BASE"
cd "$DORMOUSE_FOLDER"
# A set-up script that has run to its end here is about to run again, and expects a clean clone.
if [ -f "$made_index" ]; then
    kept=$(other_excludes)
    printf '%s\n' "$kept" >.git/info/exclude
    git clean --quiet -ffdx
    rm "$made_index"
fi
git update-ref -d "$edits_ref"
