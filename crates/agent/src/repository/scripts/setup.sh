# shellcheck shell=bash
# Runs the owner's script in the clone, and records what it leaves there.
# The script is run by bash, which stops at the first failure, unless its first line names another program.
# shellcheck disable=SC2154 # leftovers.sh comes first.
set -eu

# Git compares every untracked name with every pattern, so their number is bounded and large folders are hidden whole.
max_patterns=2000
max_in_folder=500

# Prints a pattern for exactly this path, followed by $2. A pattern cannot hold a line break, so `?` stands for one.
pattern() {
    local path=$1 special
    for special in "\\" '[' '*' '?' ' '; do
        path=${path//"$special"/"\\$special"}
    done
    printf '/%s%s\n' "${path//[$'\n\r']/?}" "${2:-}"
}

patterns_for_leftovers() {
    local entries entry files file room=$max_patterns
    local -A parents=()
    mapfile -d '' entries < <(git ls-files -z --others --exclude-standard --directory --no-empty-directory)
    if ((${#entries[@]} > max_patterns)); then
        for entry in "${entries[@]}"; do
            entry=/${entry%/}
            parents[${entry%/*}/]=1
        done
        for entry in "${!parents[@]}"; do pattern "${entry#/}" '*'; done
        return
    fi
    for entry in "${entries[@]}"; do
        files=("$entry")
        if [[ $entry = */ ]] && ((room > 0)); then
            mapfile -d '' -n $((max_in_folder + 1)) files \
                < <(git --literal-pathspecs ls-files -z --others --exclude-standard -- "$entry")
            ((${#files[@]} <= max_in_folder)) || files=("$entry")
        fi
        room=$((room - ${#files[@]}))
        for file in "${files[@]}"; do pattern "$file"; done
    done
}

install_hook() {
    local hook=.git/hooks/pre-commit
    [ ! -e "$hook" ] || return 0
    mkdir -p .git/hooks
    {
        echo '#!/bin/bash'
        declare -p state made_index block_start block_end
        declare -f other_excludes without all_untracked untouched_files hidden_work commit_hidden_work
        echo "[ ! -f $made_index ] || commit_hidden_work"
    } >"$hook"
    chmod +x "$hook"
}

# Only the files' hashes are stored. Git compares a link with its stored object, so links are stored whole.
record_made_files() {
    local links
    all_untracked | GIT_INDEX_FILE=$made_index git -c core.safecrlf=false update-index --add --info-only --stdin
    links=$(GIT_INDEX_FILE=$made_index git ls-files --stage | sed -n 's/^120000 [^\t]*\t//p')
    [ -n "$links" ] || return 0
    GIT_INDEX_FILE=$made_index git update-index --force-remove --stdin <<<"$links"
    GIT_INDEX_FILE=$made_index git update-index --add --stdin <<<"$links"
}

record_leftovers() {
    local edits patterns
    # Whatever the script has staged or committed becomes a plain edit.
    git update-ref --no-deref HEAD "$1"
    git read-tree HEAD
    git update-index -q --refresh >/dev/null || true
    edits=$(git stash create)
    [ -z "$edits" ] || git update-ref "$edits_ref" "$edits"

    patterns=$(patterns_for_leftovers)
    [ -n "$patterns" ] || return 0
    mkdir -p "$state" .git/info
    record_made_files
    printf '\n%s\n%s\n%s\n' "$block_start" "$patterns" "$block_end" >>.git/info/exclude
    install_hook
}

cd "$DORMOUSE_FOLDER"
start=$(git rev-parse HEAD)
script=$(mktemp)
trap 'rm -f "$script"' EXIT
printf '%s\n' "$DORMOUSE_SCRIPT" >"$script"
chmod +x "$script"
case $DORMOUSE_SCRIPT in
    '#!'*) "$script" ;;
    *) bash -e "$script" ;;
esac
record_leftovers "$start"
