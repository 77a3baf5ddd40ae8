#!/bin/sh
# Lets any user work in the image: with pip, in a login shell, and in Jupyter.
set -eu
site_packages=$1
overridden=$2
left_out=$3

mkdir -p /opt/user /var/cache/user /etc/profile.d /etc/jupyter
chmod 1777 /opt/user /var/cache/user

install -m 644 /imagebuild/constraints.txt /opt/python/constraints.txt
printf '[install]\nconstraint = /opt/python/constraints.txt\n' >> /opt/python/pip.conf

# pip would try to restore what the lock has replaced, so no package may still ask for that.
rewrite() {
    line="^Requires-Dist: *($(printf %s "$1" | sed 's/-/[-_.]/g'))([ ([<>=!~][^;]*)?(;|[[:space:]]?\$)"
    for metadata in "$site_packages"/*.dist-info/METADATA; do
        ! grep -Eiq "$line" "$metadata" || sed -Ei "/$line/I $2" "$metadata"
    done
}
for name in $overridden; do rewrite "$name" 's//Requires-Dist: \1 \3/'; done
for name in $left_out; do rewrite "$name" d; done

# A login shell resets the image's PATH.
# shellcheck disable=SC2016
echo 'PATH=${CUDA_HOME:+$CUDA_HOME/bin:}/opt/python/bin:/usr/local/nvidia/bin:$PATH:/opt/user/bin' \
    > /etc/profile.d/imagebuild.sh

install -m 644 /imagebuild/jupyter_server_config /etc/jupyter/jupyter_server_config.py
