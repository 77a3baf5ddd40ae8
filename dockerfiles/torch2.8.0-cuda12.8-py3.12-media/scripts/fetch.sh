#!/bin/sh
# Installs one file of pins under /layer, as it will stand in the image. Every hash is checked.
set -eu
kind=$1
pins=$2

install_wheels() {
    /imagebuild/online.sh /opt/clients/bin/uv pip install --quiet --no-config --no-cache --no-deps \
        --only-binary :all: --require-hashes --requirement "$pins" "$@"
}

case $kind in
nvidia)
    install_wheels --python python3 --target /layer/opt/nvidia
    rm -rf /layer/opt/nvidia/bin /layer/opt/nvidia/.lock
    ;;
packages)
    install_wheels --python /opt/python/bin/python --prefix /layer/opt/python
    rm -f /layer/opt/python/.lock
    ;;
conda)
    prefix=$3
    PYTHONPATH=/opt/clients /imagebuild/online.sh python3 /imagebuild/conda_install.py \
        "$pins" "/layer$prefix" "$prefix"
    ;;
esac
