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
    line="^Requires-Dist: *($(printf %s "$1" | sed 's/-/[-_.]/g'))([ ([<>=!~][^;]*)?(;|\r?\$)"
    for metadata in "$site_packages"/*.dist-info/METADATA; do
        ! grep -Eiq "$(printf %s "$line" | sed 's/\\r/[[:space:]]/')" "$metadata" || sed -Ei "/$line/I $2" "$metadata"
    done
}
for name in $overridden; do rewrite "$name" 's//Requires-Dist: \1 \3/'; done
for name in $left_out; do rewrite "$name" d; done

cat > /etc/profile.d/imagebuild.sh << 'END'
# A login shell has reset the image's PATH.
export PATH="${CUDA_HOME:+$CUDA_HOME/bin:}/opt/python/bin:/usr/local/nvidia/bin:$PATH:/opt/user/bin"
END

cat > /etc/jupyter/jupyter_server_config.py << 'END'
import os

# No published port reaches the container's loopback. Each entry is [[ADDRESS:]HOST:]CONTAINER.
ports = [each.split(":") for each in os.environ.get("IMAGEBUILD_PORTS", "").split()]
ports = [each for each in ports if each[-1].isdecimal()]
if ports:
    port = next((each for each in ports if each[-1] == "8888"), ports[0])
    c.ServerApp.ip = "0.0.0.0"
    c.ServerApp.port = int(port[-1])
    c.ServerApp.custom_display_url = "http://127.0.0.1:" + port[-2:][0]
if os.environ.get("IMAGEBUILD_LAUNCHED"):
    c.ServerApp.allow_root = True
    c.ServerApp.open_browser = False
END
