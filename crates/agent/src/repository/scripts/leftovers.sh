# shellcheck shell=bash
# Tells what the set-up script left in the clone from the agent's work. A leftover is no change until the agent edits it.
#
# The files that the script made are hidden from git by a block in .git/info/exclude, and their contents are recorded
# in an index of their own. Its edits to tracked files are recorded as a stash commit.
# Lists of files have one name a line, quoted as git quotes them, which `git update-index --stdin` reads back.
set -eu
state=.git/dormouse
made_index=$state/made
block_start='# Left by the set-up script'
block_end='# End of what the set-up script left'
# The script's edits as it made them, and as they were carried over to the chat's branch.
# shellcheck disable=SC2034 # Other scripts follow this one.
edits_ref=refs/dormouse/edits
carried_ref=refs/dormouse/carried

# Prints .git/info/exclude without our block.
other_excludes() {
    [ ! -f .git/info/exclude ] || sed "/^$block_start\$/,/^$block_end\$/d" .git/info/exclude
}

# Prints the lines of the first list that the second lacks.
without() {
    LC_ALL=C comm -23 <(LC_ALL=C sort "$1") <(LC_ALL=C sort "$2")
}

# Lists the untracked files as git would if our block were not there. Nested repositories are left out.
# $1 may name another function that prints the rules to use in the place of .git/info/exclude.
all_untracked() {
    local rules global
    rules=$(mktemp)
    global=$(git config --path core.excludesFile || echo "${XDG_CONFIG_HOME:-$HOME/.config}/git/ignore")
    [ ! -f "$global" ] || cat "$global" - <<<'' >"$rules"
    "${1:-other_excludes}" >>"$rules"
    git ls-files --others --exclude-per-directory=.gitignore --exclude-from="$rules" | sed '/\/"\{0,1\}$/d'
    rm "$rules"
}

untouched_files() {
    without <(GIT_INDEX_FILE=$made_index git ls-files) <(GIT_INDEX_FILE=$made_index git ls-files --modified)
}

# Lists the files that the agent has made or edited, and that our block hides.
hidden_work() {
    if [ -f "$made_index" ]; then
        without <(all_untracked) <(untouched_files && git ls-files --others --exclude-standard)
    elif [ ! -d "$state" ]; then
        hidden_work_without_record
    fi
}

unanchored_excludes() {
    other_excludes | sed '/^\//d'
}

# A clone that has no record has only anchored lines in .git/info/exclude, which were written when the script ended.
hidden_work_without_record() {
    local line name
    without <(all_untracked unanchored_excludes) <(git ls-files --others --exclude-standard) |
        while IFS= read -r line; do
            name=$line
            # shellcheck disable=SC2059 # Git's escapes are those of printf.
            [[ $line != \"* ]] || { name=${line:1:-1} && printf -v name -- "${name//%/%%}"; }
            [ ! "$name" -nt .git/info/exclude ] || printf '%s\n' "$line"
        done
}

# Lists the tracked files that are just as the script left them, and whose edits have not been staged.
untouched_edits() {
    git rev-parse --quiet --verify "$carried_ref" >/dev/null || return 0
    without <(git diff --name-only --no-renames "$carried_ref^" "$carried_ref" --) \
        <(git diff --name-only --no-renames "$carried_ref" --) |
        LC_ALL=C comm -12 - <(git ls-files --modified | LC_ALL=C sort -u)
}

# Moves on to a copy of the index, in the folder $1, and adds all of the agent's work. Further arguments go to `git add`.
gather_work() {
    cp -p "$(git rev-parse --git-path index)" "$1/index"
    export GIT_INDEX_FILE=$1/index
    untouched_edits >"$1/edits"
    hidden_work >"$1/hidden"
    git update-index --assume-unchanged --stdin <"$1/edits"
    git add --all "${@:2}"
    git update-index --add --replace --stdin <"$1/hidden"
}

# The pre-commit hook. `git add` passes over hidden files, so the agent's own commits would lack them.
commit_hidden_work() {
    local hidden
    hidden=$(hidden_work)
    [ -n "$hidden" ] || return 0
    git update-index --add --replace --stdin <<<"$hidden"
    echo "dormouse: also committing these files, which you changed among the set-up script's:" >&2
    sed -n '1,20s/^/  /p' <<<"$hidden" >&2
    # Git has decided by now whether the commit is empty.
    echo "If git finds nothing to commit, add them with 'git add --force' and commit again." >&2
}
