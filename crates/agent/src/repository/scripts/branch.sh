# shellcheck shell=bash
# Moves to the chat's own branch: where the forge has it, or else from today's base.
# The set-up script's edits to tracked files come along.
# shellcheck disable=SC2154 # leftovers.sh comes first.
set -eu
cd "$DORMOUSE_FOLDER"
git fetch --prune origin
base=refs/remotes/origin/$DORMOUSE_BASE
start=refs/remotes/origin/$DORMOUSE_BRANCH
git show-ref --quiet --verify "$start" || start=$base
git checkout --force --no-track -B "$DORMOUSE_BRANCH" "$start"
mkdir -p "$state"
git update-ref -d "$carried_ref"
git show-ref --quiet --verify "$edits_ref" || exit 0

if ! git stash apply --quiet "$edits_ref" >/dev/null; then
    if [ "$start" = "$base" ] && [ "$(git rev-parse "$edits_ref^")" != "$(git rev-parse HEAD)" ]; then
        echo "New commits conflict with the set-up script's edits, so the script runs again."
        exit "$DORMOUSE_OUTDATED"
    fi
    conflicts=$(git diff --name-only --diff-filter=U)
    [ -n "$conflicts" ] || exit 1
    printf '%s\n' "The branch has its own version of these files, which replaces the set-up script's:" "$conflicts"
    git --literal-pathspecs restore --source=HEAD --staged --worktree --pathspec-from-file=- <<<"$conflicts"
fi
git reset --quiet
carried=$(git stash create)
[ -z "$carried" ] || git update-ref "$carried_ref" "$carried"
# Otherwise these edits would stop `git pull --rebase`.
git config rebase.autoStash true
