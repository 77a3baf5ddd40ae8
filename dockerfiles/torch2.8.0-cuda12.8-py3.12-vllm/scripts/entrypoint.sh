#!/bin/sh
# Warns when the container was started without what this image needs, then runs the command.

warn() {
    echo "warning: $*" >&2
}

if [ -z "${IMAGEBUILD_LAUNCHED:-}" ]; then
    shm_kib=$(df -Pk /dev/shm 2> /dev/null | awk 'NR == 2 { print $2 }')
    if [ "${shm_kib:-0}" -lt 8388608 ]; then
        warn "/dev/shm holds only $((shm_kib / 1024)) MiB. Add --shm-size=8g"
    fi
    memlock=$(awk '/^Max locked memory/ { print $4 }' /proc/self/limits)
    if [ "$memlock" != unlimited ]; then
        warn "only $((memlock / 1024)) KiB can be locked. Add --ulimit memlock=-1"
    fi
    if [ ! -e /dev/nvidiactl ] && [ ! -e /dev/dxg ]; then
        warn "no GPU is visible. Add --gpus all"
    fi
fi

# A user with no account in the image has no home either.
[ -w "${HOME:-}" ] || export HOME=/tmp

exec "$@"
