#!/bin/sh
# Lets any user install packages in the image.
set -eu
site_packages=$1
overridden=$2
left_out=$3

mkdir -p /opt/user /var/cache/user
chmod 1777 /opt/user /var/cache/user

# pip would try to restore what the lock has replaced, so no package may still ask for that.
rewrite() {
    line="^Requires-Dist: *($(printf %s "$1" | sed 's/-/[-_.]/g'))([ ([<>=!~][^;]*)?(;|[[:space:]]?\$)"
    for metadata in "$site_packages"/*.dist-info/METADATA; do
        ! grep -Eiq "$line" "$metadata" || sed -Ei "/$line/I $2" "$metadata"
    done
}
for name in $overridden; do rewrite "$name" 's//Requires-Dist: \1 \3/'; done
for name in $left_out; do rewrite "$name" d; done
