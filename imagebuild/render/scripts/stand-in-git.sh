#!/bin/sh
# Runs a build in a Git repository of one commit, so that any back end finds a version its own way.
# The first argument names the variable that lists that commit's tags, the oldest first.
set -euf
tags=$(printenv "$1" || true)
shift

if [ -z "$tags" ] && [ ! -e /source/.git ]; then
    tags=v0.0.0
    export SETUPTOOLS_SCM_PRETEND_VERSION="${SETUPTOOLS_SCM_PRETEND_VERSION:-0}"
fi

stand_in() (
    cd "$1"
    seconds=946684800
    export GIT_AUTHOR_NAME=imagebuild GIT_AUTHOR_EMAIL=imagebuild@localhost
    export GIT_COMMITTER_NAME=imagebuild GIT_COMMITTER_EMAIL=imagebuild@localhost
    export GIT_AUTHOR_DATE="$seconds +0000" GIT_COMMITTER_DATE="$seconds +0000"
    if [ ! -e .git ]; then
        git -c init.defaultBranch=main init --quiet
        echo '*' > .git/info/exclude # what the build writes must not make it dirty
        [ "$1" = / ] || git -c core.compression=0 -c core.safecrlf=false add --force .
        git -c gc.auto=0 commit --quiet --allow-empty --message "The copied files"
    fi
    for tag in $tags; do
        seconds=$((seconds + 1)) # of one commit's tags, the newest counts
        GIT_COMMITTER_DATE="$seconds +0000" git tag --force --message "$tag" -- "$tag" > /dev/null
    done
)

stand_in /source
# A member of a workspace may look for the repository in any folder above its own.
stand_in /
exec "$@"
