#!/bin/sh
# Compiles what its arguments name against the image's packages, and installs it under /layer.
set -eu

# One nvcc job can take 4 GiB, and a build that runs out of memory dies with no useful message.
memory=$(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo)
for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(grep -sx '[0-9]*' "$file") || continue
    [ $((limit / 1024)) -ge "$memory" ] || memory=$((limit / 1024))
done
jobs=$((memory / (4 * 1024 * 1024)))
[ "$jobs" -le "$(nproc)" ] || jobs=$(nproc)
[ "$jobs" -ge 1 ] || jobs=1
export MAX_JOBS="${MAX_JOBS:-$jobs}"
export CMAKE_BUILD_PARALLEL_LEVEL="$MAX_JOBS"

# A copied folder has no Git history to take a version from.
if [ -d /source ] && [ ! -e /source/.git ]; then
    export SETUPTOOLS_SCM_PRETEND_VERSION="${SETUPTOOLS_SCM_PRETEND_VERSION:-0}"
fi

python -m pip wheel --verbose --no-deps --no-build-isolation --no-cache-dir --wheel-dir /compiled "$@" || {
    echo "If its build lacks a Python package, name that under packages.extra_build_dependencies."
    echo "If it lacks a header or a program, name the system package under packages.apt."
    case $* in *--ignore-requires-python*)
        echo "If your project need not be installed, write project: {install: false}." ;;
    esac
    exit 1
}
python -m pip install --quiet --no-index --no-deps --no-cache-dir --ignore-installed --ignore-requires-python \
    --no-warn-script-location --root-user-action ignore --root /layer /compiled/*.whl
