#!/bin/sh
# Commits what is uncommitted in /memory, hands it to the server, which merges it, and takes what the server has.
# Its arguments are the memory's id, the author, a message, and `stopping` if the sandbox is about to stop.
# Its last line is the commit that the server has.
set -eu
command -v git >/dev/null || { echo "the sandbox's template has no git" >&2; exit 1; }
if ! [ -w /memory ]; then
    echo "$(id -u):$(id -g)"
    exit 3
fi
cd /memory
exec 9<.
! command -v flock >/dev/null || flock 9
boot_file=/proc/sys/kernel/random/boot_id
read -r boot <$boot_file
git() { command git -c core.hooksPath=/dev/null -c commit.gpgSign=false -c gc.auto=0 -c core.quotePath=false "$@"; }

if ! [ -f ".git/dormouse-$1" ]; then
    # A clone of another memory is never pushed to this one.
    for other in .git/dormouse-*; do
        [ ! -e "$other" ] || find . -mindepth 1 -delete
    done
    # Someone may have written here after a first clone that failed.
    [ ! -e .git/filling ] && [ -n "$(find . -mindepth 1 -maxdepth 1 ! -name .git)" ] || is_new=yes
    rm -rf .git
    git init -q -b main --template=
    mkdir .git/hooks .git/info
    echo '* -text -filter -ident -working-tree-encoding' >.git/info/attributes
    cat >>.git/config <<'END'
[core]
    splitIndex = true
    untrackedCache = true
[remote "origin"]
    url = http://memory.dormouse.internal/memory.git
    fetch = +refs/heads/main:refs/remotes/origin/main
    fetch = +refs/for/*:refs/pushed/*
    push = HEAD:refs/for/main
[branch "main"]
    remote = origin
    merge = refs/heads/main
[pull]
    rebase = false
[include]
    path = author
[alias]
    # `git commit` looks at every file first, and this only at those that it is given.
    save = "!f() { m=$1; shift; cd \"./$GIT_PREFIX\" && git update-index --add --remove -- \"$@\" && c=$(git commit-tree -p HEAD -m \"$m\" $(git write-tree)) && git update-ref HEAD $c && git push -q; }; f"
END
    printf '[default]\ncredential_process = curl -fsS http://memory.dormouse.internal/credentials\ns3 =\n  addressing_style = path\n' >.git/aws
    printf '#!/bin/sh\n! git symbolic-ref -q HEAD >/dev/null || git push -q\n' >.git/hooks/post-commit
    chmod +x .git/hooks/post-commit
    git fetch -q
    if [ -n "${is_new:-}" ]; then
        : >.git/filling
        git checkout -q -f -B main origin/main
    else
        git reset -q origin/main
        git checkout-index -q -a || true
    fi
    mkdir -p entities/people entities/projects knowledge/facts knowledge/procedures knowledge/decisions \
        knowledge/preferences/assistant workstreams/active workstreams/completed workstreams/someday comms/email comms/meetings
    # The mark must not outlast a power cut that the clone does not.
    sync -f . 2>/dev/null || sync
    : >".git/boot-$boot"
    : >".git/dormouse-$1"
    rm -f .git/filling
fi
# Left to itself git syncs no commit, and a power cut then leaves empty objects that it can never get past.
printf '[user]\nname = %s\nemail = %s@sandbox.invalid\n[core]\nfsync = added,reference\n' "$2" "$2" >.git/author

push() {
    [ -z "$(git rev-list -1 "$1" --not origin/main)" ] || git push -q origin "$1:refs/for/main"
}

# Git would take only a pointer to a repository inside this one, or fail on it.
add() {
    [ -n "$(git add -A 2>&1)" ] || return 0
    find . -mindepth 2 -name .git -prune | while read -r inner; do
        git rm -q -f --cached "${inner%/.git}" 2>/dev/null || true
        find "${inner%/.git}" -name .git -prune -o ! -type d -print0 | git update-index -z --add --stdin
    done
    git add -A
}

# Whether a file is what a checkout of the commit `$1` would leave: whole, or cut at a block by a power cut.
is_checked_out_from() {
    whole=$(git cat-file -s "$1:$2" 2>/dev/null) || return 1
    size=$(wc -c <"$2")
    [ "$size" -eq "$whole" ] || [ $((size % 4096)) -eq 0 ] || return 1
    git cat-file blob "$1:$2" | head -c "$size" | cmp -s - "$2"
}

# Undoes what is left of a merge that the last boot did not finish, so that it does not pass for edits.
undo_broken_merge() {
    git reset -q
    git ls-files --modified --others --exclude-standard | while IFS= read -r path; do
        [ -f "$path" ] || continue
        [ -z "$(find "./$path" -newer "$boot_file")" ] || continue
        if is_checked_out_from HEAD "$path" || is_checked_out_from origin/main "$path"; then
            git --literal-pathspecs checkout -q HEAD -- "$path" 2>/dev/null || rm -- "$path"
        fi
    done
}

unmerged() { git diff --name-only --diff-filter=U; }

# Copies the files that other branches and stashes have changed into `.git/unsaved/$2`, where the server finds them
# when the sandbox ends. `$1` is the commit whose work is saved in the usual way.
set_aside() (
    export GIT_INDEX_FILE=.git/aside-index
    for ref in $(git for-each-ref --format='%(refname:short)' refs/heads) $(git stash list --format=%gd); do
        [ -n "$(git rev-list -1 "$ref" --not "$1" origin/main --)" ] || continue
        folder=".git/unsaved/$2/$ref/"
        git -c core.splitIndex=false read-tree "$ref"
        # A branch with no history in common is taken whole.
        { git diff -z --name-only --diff-filter=d "$1...$ref" -- 2>/dev/null || git ls-files -z; } |
            git checkout-index -f -z --stdin --prefix="$folder"
        # A stash holds untracked files in a third parent.
        if git rev-parse -q --verify "$ref^3" >/dev/null; then
            git -c core.splitIndex=false read-tree "$ref^3"
            git checkout-index -f -a --prefix="$folder"
        fi
    done
    rm -f "$GIT_INDEX_FILE"
)

# The server's history has been replaced, to forget something. Only the commits that the server never had are carried
# over, and they give way only in files that were changed by that. `refs/carry` keeps them until that is done.
start_over() {
    git checkout -q -f -B main origin/main
    # shellcheck disable=SC2046 # They are lists of commits.
    for own in $(git rev-list --reverse --no-merges refs/carry --not --glob=refs/pushed $(git rev-list -g -n 200 origin/main)); do
        git cherry-pick -n "$own" >/dev/null 2>&1 || true
        if unmerged | while read -r path; do git show "HEAD:$path" 2>/dev/null; done | grep -q '\[forgotten\]'; then
            git reset -q --hard
            git cherry-pick -n -X ours "$own" >/dev/null 2>&1 || true
        fi
        unmerged | while read -r path; do git cat-file -e "HEAD:$path" 2>/dev/null || git rm -q -f -- "$path"; done
        git add -A
        git diff --cached --quiet || git commit -q -C "$own"
    done
    git for-each-ref --format='delete %(refname)' --no-merged=HEAD | git update-ref --stdin
    # Git's notes to itself hold old messages and names.
    rm -rf .git/logs .git/*_HEAD .git/*MSG .git/AUTO_MERGE .git/MERGE_RR .git/rr-cache .git/rebase-merge \
        .git/rebase-apply .git/sequencer .git/index .git/sharedindex.* .git/unsaved/current
    git read-tree HEAD
    git update-index -q --refresh
    git update-ref refs/pushed/start origin/main
    git gc -q --prune=now
    push HEAD
    git fetch -q
}

if [ -z "${is_new:-}" ]; then
    # A crash leaves locks behind.
    grep -qx git /proc/[0-9]*/comm 2>/dev/null || rm -f .git/*.lock .git/refs/*/*.lock .git/refs/remotes/origin/*.lock
    if ! [ -e ".git/boot-$boot" ]; then
        [ -e .git/MERGE_HEAD ] || undo_broken_merge
        rm -f .git/boot-*
        : >".git/boot-$boot"
    fi
    [ ! -e .git/refs/carry ] || start_over
    add
    if ! git diff --cached --quiet || [ -e .git/MERGE_HEAD ]; then git commit -q -m "$3"; fi
    if [ -n "${4:-}" ]; then
        rm -rf .git/unsaved/current
        set_aside HEAD current
    fi
    branch=$(git symbolic-ref -q HEAD || true)
    said=$({ push HEAD && { [ "$branch" = refs/heads/main ] || push main; }; } 2>&1) || is_refused=yes
    git fetch -q
    if ! git merge-base HEAD origin/main >/dev/null; then
        set_aside HEAD earlier
        git update-ref refs/carry HEAD
        start_over
    else
        echo "$said"
        [ -z "${is_refused:-}" ] || exit 1
    fi
    [ "$branch" != refs/heads/main ] || git merge -q --no-edit origin/main
fi
[ -z "$(find .git/unsaved ! -type d 2>/dev/null | head -n 1)" ] || echo 'work is set aside'
git rev-parse origin/main
