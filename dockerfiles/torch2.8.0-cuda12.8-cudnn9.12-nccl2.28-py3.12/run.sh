#!/bin/sh
# Starts torch2.8.0-cuda12.8-cudnn9.12-nccl2.28-py3.12 in Docker with what it needs. Written by imagebuild.
# The arguments are the command. It runs as you, with this folder as /workspace.
#
#   IMAGEBUILD_IMAGE       another name for the image
#   IMAGEBUILD_GPUS        auto (go on if there is none), all, none, or indexes such as 0,2
#   IMAGEBUILD_SHM_SIZE    the size of /dev/shm
#   IMAGEBUILD_IPC         private, or host, which makes that size void
#   IMAGEBUILD_INFINIBAND  auto, required or none
#   IMAGEBUILD_FLAGS       more flags for `docker run`, split at spaces
#
# Quoted text is meant as text. Flags in a variable are meant to be split, and to keep their quotes.
# shellcheck disable=SC1003,SC2016,SC2086,SC2089,SC2090
set -euf

image=imagebuild:torch2.8.0-cuda12.8-cudnn9.12-nccl2.28-py3.12
image=${IMAGEBUILD_IMAGE:-$image}
gpus=${IMAGEBUILD_GPUS:-auto}
shm_size=${IMAGEBUILD_SHM_SIZE:-8g}
ipc=${IMAGEBUILD_IPC:-private}
infiniband=${IMAGEBUILD_INFINIBAND:-auto}
memlock=-1

warn() { printf 'warning: %s\n' "$1" >&2; }
stop() { printf 'error: %s\n' "$2" >&2; exit "$1"; }

# Whether the engine would start a container with these flags. It looks for the program last of
# all, so missing that is a yes. Nothing runs, and your command is never tried twice.
accepts() {
    refusal=$(docker run --rm --entrypoint /proc/absent "$@" "$image" 2>&1 </dev/null) && return
    case $refusal in */proc/absent*) return 0 ;; *) return 1 ;; esac
}

# Whether it would not, for a reason that matches the first argument.
refuses() {
    about=$1 && shift
    ! accepts "$@" && printf '%s\n' "$refusal" | grep -Eiq "$about"
}

security=$(docker info --format '{{.SecurityOptions}}' 2>/dev/null) ||
    stop 3 "No container engine answers. Start Docker, or ask to join its group."
docker image inspect "$image" >/dev/null 2>&1 || docker pull "$image" >&2 ||
    stop 3 "$image is not here and cannot be pulled. Build it, or set IMAGEBUILD_IMAGE."

flags="--rm --init --interactive --ulimit stack=67108864"
if [ -t 0 ] && [ -t 1 ]; then flags="$flags --tty"; fi

case $security in
    *rootless*) flags="$flags --user 0:0" ;; # there, root in the container is you
    *)
        flags="$flags --user $(id -u):$(id -g)"
        for group in $(id -G); do flags="$flags --group-add $group"; done
        ;;
esac

case $ipc in
    host) flags="$flags --ipc host" ;;
    private) flags="$flags --shm-size $shm_size" ;;
    *) stop 2 "IMAGEBUILD_IPC is private or host, not '$ipc'." ;;
esac

case " ${IMAGEBUILD_FLAGS:-}" in
    *" --net"*) ;;
    *)
        if ! docker network inspect bridge >/dev/null 2>&1 ||
            refuses 'network|bridge|veth|iptables'; then
            warn "This engine has no usable bridge network, so the container shares the host's."
            flags="$flags --network host"
        fi
        ;;
esac

case $gpus in auto) devices=all ;; *) devices=$gpus ;; esac
cdi=$(printf '%s\n' "$devices" | tr , '\n' | sed 's|^|--device nvidia.com/gpu=|')
case $devices in all) hook="--gpus all" ;; *) hook="--gpus \"device=$devices\"" ;; esac
if [ "$gpus" = none ]; then
    flags="$flags --env NVIDIA_VISIBLE_DEVICES=void"
elif accepts --network none $cdi; then
    flags="$flags $cdi --env NVIDIA_VISIBLE_DEVICES=void" # or the older hook would act as well
elif accepts --network none $hook; then # second, since its containers can lose their GPUs
    flags="$flags $hook"
else
    reason=$(printf '%s\n' "$refusal" | head -n 1)
    [ "$gpus" = auto ] || stop 1 "GPUs were asked for, and the engine has none to give: $reason"
    warn "No GPU is available, so this runs on the CPU. The engine said: $reason"
    flags="$flags --env NVIDIA_VISIBLE_DEVICES=void"
fi

if [ "$infiniband" != none ] && [ -d /dev/infiniband ]; then
    flags="$flags --device /dev/infiniband --cap-add IPC_LOCK"
elif [ "$infiniband" = required ]; then
    stop 1 "InfiniBand is required, and this host has no /dev/infiniband."
fi

# The hard limit that a container gets with these flags. Some engines refuse a request that is too
# high, and rootless Podman lowers it without a word.
granted() {
    docker run --rm --network none --entrypoint cat "$@" "$image" /proc/self/limits \
        2>/dev/null </dev/null | awk '/^Max locked memory/ { print ($5 == "unlimited" ? -1 : $5) }'
}
ceiling=$(granted --ulimit "memlock=$memlock")
[ -n "$ceiling" ] || ceiling=$(granted)
if [ -n "$ceiling" ] && [ "$ceiling" != "$memlock" ]; then
    warn "This engine allows a memlock limit of only $((ceiling / 1024)) KiB. InfiniBand needs more."
    memlock=$ceiling
fi

# --mount reads a CSV record. The dot keeps the shell from trimming the folder's name.
folder=$(printf '%s.' "$PWD" | sed 's/"/""/g')
exec docker run $flags --ulimit "memlock=$memlock" \
    --mount "type=bind,\"source=${folder%.}\",destination=/workspace" --workdir /workspace \
    --env HOME=/tmp --env "USER=${USER:-user}" --env IMAGEBUILD_LAUNCHED=1 \
    ${IMAGEBUILD_FLAGS:-} "$image" "$@"
