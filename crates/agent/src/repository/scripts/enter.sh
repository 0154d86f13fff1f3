# shellcheck shell=bash
# Finds the branch that is pushed to: the agent's own choice if that is one of ours, and else the chat's.
set -eu
cd "$DORMOUSE_FOLDER"
branch=$(git symbolic-ref --quiet HEAD || true)
case $branch in
    refs/heads/dormouse/*) branch=${branch#refs/heads/} ;;
    *) branch=$DORMOUSE_BRANCH ;;
esac
