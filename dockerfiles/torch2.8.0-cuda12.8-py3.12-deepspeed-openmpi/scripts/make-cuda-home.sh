#!/bin/sh
# Joins conda's nvcc and the wheels' headers and libraries into one folder that serves as CUDA_HOME.
set -eu

mkdir -p /opt/cuda/include /opt/cuda/lib64
ln -s /opt/nvcc/bin /opt/nvcc/nvvm /opt/cuda

link_into() {
    folder=$1
    shift
    for path; do
        [ ! -e "$path" ] || [ -e "$folder/${path##*/}" ] || ln -s "$path" "$folder"
    done
}

link_into /opt/cuda/include /opt/nvcc/targets/*/include/* /opt/nvidia/nvidia/*/include/* \
    /opt/nvidia/*/include/*
# The wheels' libraries come first: they are the ones that will be loaded.
link_into /opt/cuda/lib64 /opt/nvidia/nvidia/*/lib/lib* /opt/nvidia/*/lib/lib* \
    /opt/nvcc/targets/*/lib/*.a /opt/nvcc/targets/*/lib/stubs
