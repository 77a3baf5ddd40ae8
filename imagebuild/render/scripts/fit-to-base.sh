#!/bin/sh
# Makes the wheels under /layer ready to be copied onto a base that has its stack already.
set -eu

# Some wheels hold files that are not valid Python, so compileall's status says nothing.
/opt/python/bin/python -I -B -W ignore -m compileall -qq -x '/tests?/' \
    --invalidation-mode checked-hash -d /opt/python/lib /layer/opt/python/lib || true

# A folder cannot be copied onto a link, and the namespace of NVIDIA's wheels is one.
for folder in /layer/opt/python/lib/python3.*/site-packages/*; do
    target=$(readlink "${folder#/layer}") || continue
    mkdir -p "/layer${target%/*}"
    mv "$folder" "/layer$target"
done
