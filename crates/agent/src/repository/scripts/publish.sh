# shellcheck shell=bash
# Commits and pushes, and prints the branch.
# shellcheck disable=SC2154 # leftovers.sh and enter.sh come first.
fail() {
    echo "$1" >&2
    exit 1
}
[ -z "$(git ls-files --unmerged)" ] || fail 'the clone has conflicts; ask the agent to resolve them'
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
gather_work "$scratch"
tree=$(git write-tree)
unset GIT_INDEX_FILE
git read-tree --reset "$tree"
git diff --cached --quiet || git commit --quiet --message "$DORMOUSE_TITLE" >&2 ||
    fail 'the commit failed; ask the agent to mend that'
[ -n "$(git rev-list -1 "refs/remotes/origin/$DORMOUSE_BASE..HEAD")" ] || fail 'nothing has been changed yet'
if ! said=$(git -c advice.pushUpdateRejected=false push --quiet origin "HEAD:refs/heads/$branch" 2>&1); then
    # A refusal by the gateway says itself what to do.
    refusal=$(sed -n 's/.*(dormouse: \(.*\))$/\1/p' <<<"$said")
    [ -z "$refusal" ] || fail "$refusal"
    echo "$said" >&2
    fail 'the push failed; the token must be allowed to write, and if the branch has moved, ask the agent to pull it'
fi
echo "$branch"
