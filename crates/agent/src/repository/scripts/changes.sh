# shellcheck shell=bash
# Prints the branch, whether the forge has all of this, and the diff. It changes neither the clone's files nor its index.
# shellcheck disable=SC2154 # leftovers.sh and enter.sh come first.
echo "$branch"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
gather_work "$scratch" --intent-to-add
if git diff --quiet "refs/remotes/origin/$branch" -- 2>/dev/null; then echo pushed; else echo unpushed; fi
base=$(git merge-base "refs/remotes/origin/$DORMOUSE_BASE" HEAD) ||
    { echo "the clone shares no history with origin/$DORMOUSE_BASE" >&2 && exit 1; }
git -c core.quotePath=false diff --no-color --no-ext-diff --no-textconv --find-renames --src-prefix=a/ --dst-prefix=b/ \
    "$base" -- | head -c "$DORMOUSE_LIMIT"
[[ ${PIPESTATUS[0]} = @(0|141) ]]
