#!/bin/sh
# Points the link `current` in the working directory at a checkout of the latest commit of $BRANCH in $REPO.
# With $INTERVAL, in seconds, it does so for ever.
set -eu

fetch() {
    if [ -n "${TOKEN_FILE:-}" ]; then
        # shellcheck disable=SC2016 # The helper reads the token itself, so that no argument has it.
        set -- -c 'credential.helper=!f() { echo username=x-access-token; echo "password=$(cat "$TOKEN_FILE")"; }; f'
    fi
    GIT_TERMINAL_PROMPT=0 timeout 300 git "$@" -C repository fetch --quiet --no-tags -- "$REPO" "+refs/heads/$BRANCH:refs/latest"
}

sync_once() {
    [ -d repository ] || git init --quiet --bare repository
    fetch || return
    commit=$(git -C repository rev-parse refs/latest) || return
    [ "$(git -C current rev-parse HEAD 2>/dev/null)" != "$commit" ] || return 0
    checkout=$(mktemp -d checkout-XXXXXX) || return
    git -C repository worktree add --quiet --detach "$PWD/$checkout" "$commit" || return
    # A hook may still be running in the last checkout, so that stays for a day.
    [ ! -e current ] || touch current/.
    # The rename is atomic, so the daemon never reads a mix of two commits.
    ln -sfn "$checkout" next && mv -T next current || return
    echo "The fleet file is at commit $commit."
    find . -maxdepth 1 -name 'checkout-*' ! -name "$checkout" -mmin +1440 -exec rm -rf {} +
    git -C repository worktree prune
}

[ -n "${INTERVAL:-}" ] || { sync_once; exit; }
trap exit TERM
while :; do
    sync_once || echo "The repository cannot be read, so the fleet file stays as it is." >&2
    sleep "$INTERVAL" &
    wait $!
done
