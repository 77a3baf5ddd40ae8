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

# Data loaders and NCCL run out of the 1,024 open files that newer engines give.
# shellcheck disable=SC3045
[ "$(ulimit -Sn)" -ge 524288 ] || ulimit -Sn 524288 2> /dev/null || ulimit -Sn "$(ulimit -Hn)"

# A user with no account in the image has no home either.
[ -w "${HOME:-}" ] || export HOME=/tmp

# A launcher mounts the caches that last on ~/.cache, or as a volume that this links to.
if grep -q ' /var/cache/user ' /proc/mounts && [ ! -e "$HOME/.cache" ]; then
    ln -s /var/cache/user "$HOME/.cache" 2> /dev/null
fi
if [ -L "$HOME/.cache" ] || grep -q " $HOME/.cache " /proc/mounts; then
    export CUDA_CACHE_PATH="${CUDA_CACHE_PATH:-$HOME/.cache/cuda}"
    export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$HOME/.cache/triton}"
    export TORCHINDUCTOR_CACHE_DIR="${TORCHINDUCTOR_CACHE_DIR:-$HOME/.cache/torchinductor}"
    export JAX_COMPILATION_CACHE_DIR="${JAX_COMPILATION_CACHE_DIR:-$HOME/.cache/jax}"
    export CUPY_CACHE_DIR="${CUPY_CACHE_DIR:-$HOME/.cache/cupy}"
    export KERAS_HOME="${KERAS_HOME:-$HOME/.cache/keras}"
    export PADDLE_PDX_CACHE_HOME="${PADDLE_PDX_CACHE_HOME:-$HOME/.cache/paddlex}"
    # PyTorch would load an extension that was compiled for another of its releases.
    export TORCH_EXTENSIONS_DIR="${TORCH_EXTENSIONS_DIR:-$HOME/.cache/torch_extensions/onnxruntime1.23.2-cuda12.8-py3.11}"
fi

# The image has no host keys for its SSH server, since anyone who pulls it would have them.
if [ -x /usr/sbin/sshd ] && [ -w /etc/ssh ]; then
    ssh-keygen -A > /dev/null
fi

# No published port reaches the container's loopback.
if [ -n "${IMAGEBUILD_PORTS:-}" ]; then
    export GRADIO_SERVER_NAME="${GRADIO_SERVER_NAME:-0.0.0.0}"
    export UVICORN_HOST="${UVICORN_HOST:-0.0.0.0}"
    export FLASK_RUN_HOST="${FLASK_RUN_HOST:-0.0.0.0}"
fi

exec "$@"
