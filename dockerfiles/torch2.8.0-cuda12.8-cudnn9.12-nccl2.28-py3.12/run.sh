#!/bin/sh
# Starts torch2.8.0-cuda12.8-cudnn9.12-nccl2.28-py3.12 in Docker with what it needs. Written by imagebuild.
# The arguments are the command. It runs as you, with this folder as /workspace.
#
#   IMAGEBUILD_IMAGE       another name for the image
#   IMAGEBUILD_GPUS        auto (go on if there is none), all, none, or indexes such as 0,2
#   IMAGEBUILD_SHM_SIZE    the size of /dev/shm
#   IMAGEBUILD_IPC         private, or host, which makes that size void
#   IMAGEBUILD_INFINIBAND  auto, required or none
#   IMAGEBUILD_CACHE       no, to start without the caches of earlier runs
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
kept=${XDG_CACHE_HOME:-${HOME:-/dev/null}/.cache}/imagebuild
case $kept in /*) ;; *) kept=$PWD/$kept ;; esac

# Warns of a fact about this host, unless this script or `imagebuild run` has done so before.
tell_once() {
    told=$kept/told/$(uname -n)-docker-$1
    [ -e "$told" ] || warn "$2"
    { mkdir -p "$kept/told" && touch "$told"; } 2>/dev/null || true
}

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

info=$(docker info --format '{{.SecurityOptions}} {{.OperatingSystem}} {{.DockerRootDir}}' 2>/dev/null) ||
    stop 3 "No container engine answers. Start Docker, or ask to join its group."
case $info in
    *" Ubuntu Core"* | *" /var/snap/"*)
        case $(pwd -P)/ in
            /home/* | /root/* | /media/* | /mnt/* | /run/media/*) ;;
            *) warn "Docker's snap cannot see $PWD. Work in your home folder, or install Docker with apt." ;;
        esac
        ;;
esac
docker image inspect "$image" >/dev/null 2>&1 || docker pull "$image" >&2 ||
    stop 3 "$image is not here and cannot be pulled. Build it, or set IMAGEBUILD_IMAGE."
inspect() { docker image inspect --format "{{$1}}" "$image" 2>/dev/null || true; }
case $(inspect 'index .Config.Labels "imagebuild.recipe.inputs"') in
    'base=035fbf86 system=dda30098 nvidia=22f2e438 python=93ba1101 packages=7da79233 content=3275bb86 runtime=6e603aec targets=cf1cbb66'*) ;;
    *) warn "$image is stale: it was not built from the Dockerfile here. Run: imagebuild build" ;;
esac

flags="--rm --init --interactive --ulimit stack=67108864"
if [ -t 0 ] && [ -t 1 ]; then flags="$flags --tty"; fi

uid=$(id -u) owner=own account=
case $uid$info in
    *name=rootless*) flags="$flags --user 0:0" ;; # there, root in the container is you
    0*) owner=$(inspect .Config.User) ;; # the image's own user
    *)
        flags="$flags --user $uid:$(id -g)" account=${USER:-user}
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
            refuses 'network|bridge|veth|iptables' ||
            # Docker 28 looks for the program before it joins the network.
            docker run --rm --entrypoint cat "$image" /dev/null 2>&1 </dev/null |
            grep -Eiq 'network|bridge|veth|iptables'; then
            tell_once bridge "This engine has no usable bridge network, so containers share the host's."
            flags="$flags --network host"
        fi
        ;;
esac

case $gpus in auto) devices=all ;; *) devices=$gpus ;; esac
cdi=$(printf '%s\n' "$devices" | tr , '\n' | sed 's|^|--device nvidia.com/gpu=|')
cdi="$cdi --env NVIDIA_VISIBLE_DEVICES=void" # or the older hook would act as well
case $devices in all) hook="--gpus all" ;; *) hook="--gpus \"device=$devices\"" ;; esac
runtime="--runtime nvidia --env NVIDIA_VISIBLE_DEVICES=$devices"
if [ "$gpus" = none ]; then
    flags="$flags --env NVIDIA_VISIBLE_DEVICES=void"
elif accepts --network none $cdi; then
    flags="$flags $cdi"
elif accepts --network none $hook; then # second, since its containers can lose their GPUs
    flags="$flags $hook"
elif reason=$refusal && accepts --network none $runtime; then # as Docker's snap has it
    flags="$flags $runtime"
else
    reason=$(printf '%s\n' "$reason" | head -n 1)
    [ "$gpus" = auto ] || stop 1 "GPUs were asked for, and the engine has none to give: $reason"
    warn "No GPU is available, so this runs on the CPU. The engine said: $reason"
    flags="$flags --env NVIDIA_VISIBLE_DEVICES=void"
fi

if [ "$infiniband" != none ] && [ -d /dev/infiniband ]; then
    flags="$flags --device /dev/infiniband --cap-add IPC_LOCK"
elif [ "$infiniband" = required ]; then
    stop 1 "InfiniBand is required, and this host has no /dev/infiniband."
fi

# The limits that a container gets with these flags. Some engines refuse a request that is too
# high, and rootless Podman lowers it without a word.
granted() {
    docker run --rm --network none --entrypoint cat "$@" "$image" /proc/self/limits \
        2>/dev/null </dev/null || true
}
limits=$(granted --ulimit "memlock=$memlock")
[ -n "$limits" ] || limits=$(granted)
flags=$flags$(printf '%s\n' "$limits" | awk '/^Max open files/ {
    most = $5 < 524288 ? $5 : 524288
    if ($4 < most) print " --ulimit nofile=" most
}')
ceiling=$(printf '%s\n' "$limits" | awk '/^Max locked memory/ { print ($5 == "unlimited" ? -1 : $5) }')
if [ -n "$ceiling" ] && [ "$ceiling" != "$memlock" ]; then
    held="This engine allows a memlock limit of only $((ceiling / 1024)) KiB."
    if [ -d /dev/infiniband ]; then
        warn "$held InfiniBand needs more."
    else
        tell_once "memlock$ceiling" "$held Only InfiniBand needs more."
    fi
    memlock=$ceiling
fi

# From here on, each flag goes in front of the image and the command.
set -- ${IMAGEBUILD_FLAGS:-} "$image" "$@"

# --mount reads a CSV record. The dot keeps the shell from trimming the path.
record() {
    source=$(printf '%s.' "$1" | sed 's/"/""/g')
    case $1 in *[\",]* | *[![:print:]]*) quote='"' ;; *) quote= ;; esac
    printf 'type=bind,%ssource=%s%s,%s' "$quote" "${source%.}" "$quote" "$2"
}

ports=""
case "$flags ${IMAGEBUILD_FLAGS:-}" in
    *--net*host*) [ -z "$ports" ] || warn "Ports are not mapped: the program listens on the host itself." ;;
    *)
        for port in $ports; do flags="$flags --publish $port"; done
        ports="$ports $(printf ' %s\n' "${IMAGEBUILD_FLAGS:-}" | grep -Eo ' (-p|--publish)[ =]?[0-9[][^ ]*' |
            sed -E 's/ (-p|--publish)[ =]?//' | tr '\n' ' ')"
        [ "$ports" = " " ] || set -- --env "IMAGEBUILD_PORTS=$ports" "$@"
        ;;
esac

# The caches that last between runs, an account for you, and this host's certificates.
files=$kept/containers
cache=
if mkdir -p "$files" 2>/dev/null && chmod 700 "$files" 2>/dev/null; then
    case "${IMAGEBUILD_CACHE:-} ${IMAGEBUILD_FLAGS:-} " in
        "no "* | *[:=]/tmp[:,\ ]* | *[:=]/tmp/.cache[:,\ ]*) ;;
        *)
            cache=$files/cache-$(printf %s "${owner:-own}" | tr -c A-Za-z0-9 -)
            # Your cache may hold your tokens, so a third party's repository gets one of its own.
            repository=${image%%@*}
            case ${repository##*/} in *:*) repository=${repository%:*} ;; esac
            for yours in imagebuild "${IMAGEBUILD_REPOSITORY:-}" ""; do
                [ "$repository" != "$yours" ] || break
            done
            [ -n "$yours" ] || cache=$cache@$(printf %s "$repository" | tr /: +~)
            (
                umask 0 # the container's user may not be you, and the folder above keeps others out
                mkdir -p "$cache"
                for flag in ${IMAGEBUILD_FLAGS:-}; do
                    case $flag in *:/tmp/.cache/*) ;; *) continue ;; esac
                    inside=${flag#*:/tmp/.cache/}
                    [ -f "${flag%%:*}" ] || mkdir -p "$cache/${inside%%:*}"
                done
            )
            set -- --mount "$(record "$cache" destination=/tmp/.cache)" "$@"
            ;;
    esac
    known=$files/image-$(inspect .Id | sed s/sha256://)
    if ! grep -qsx end-of-record "$known"; then
        docker run --rm --network none --entrypoint sh "$image" -c \
            'cat /etc/passwd $SSL_CERT_FILE $REQUESTS_CA_BUNDLE /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt 2>/dev/null; true' \
            >"$known.$$" 2>/dev/null </dev/null || : >"$known.$$"
        printf '\nend-of-record\n' >>"$known.$$"
        mv "$known.$$" "$known"
    fi
    keep() { cat >"$1.$$" && chmod 644 "$1.$$" && mv "$1.$$" "$1"; }
    case ${IMAGEBUILD_FLAGS:-} in */etc/passwd*) account= ;; esac
    if [ -n "$account" ] && grep -q ^root: "$known" && ! grep -q "^[^:]*:[^:]*:$uid:" "$known"; then
        case $account in *[!A-Za-z0-9_.-]*) account=user ;; esac
        ! grep -q "^$account:" "$known" || account=$account$uid
        { grep ':.*:.*:.*:.*:.*:' "$known"; echo "$account:x:$uid:$(id -g)::/tmp:/bin/sh"; } | keep "$known.passwd-$uid"
        set -- --mount "$(record "$known.passwd-$uid" destination=/etc/passwd,ro)" "$@"
    fi
    for bundle in "${SSL_CERT_FILE:-}" "${REQUESTS_CA_BUNDLE:-}" /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem "$known"; do
        [ ! -r "$bundle" ] || sed -n '/^-----BEGIN CERTIFICATE/,/^-----END CERTIFICATE/p' "$bundle"
    done | keep "$known.pem"
    if [ -s "$known.pem" ]; then
        set -- --mount "$(record "$known.pem" destination=/etc/imagebuild/ca.pem,ro)" "$@"
        for name in SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS; do
            flags="$flags --env $name=/etc/imagebuild/ca.pem"
        done
    fi
fi

[ "${owner:-own}" != own ] || set -- --env "USER=${USER:-user}" "$@"
exec docker run $flags --ulimit "memlock=$memlock" \
    --mount "$(record "$PWD" destination=/workspace)" \
    --workdir /workspace --env HOME=/tmp --env IMAGEBUILD_LAUNCHED=1 "$@"
