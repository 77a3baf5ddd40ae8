#!/bin/sh
# Installs system packages. The site's mirrors and CA bundle serve this run alone.
set -eu

settings=$(mktemp -d)
trap 'rm -rf "$settings"' EXIT
export SOURCE_DATE_EPOCH=1700000000 # or a new user's entry would hold today's date
manager=$(command -v dnf || command -v microdnf || command -v yum)
if [ -s /run/secrets/ca ]; then
    set -- --setopt=sslcacert=/run/secrets/ca "$@"
fi

# SYSTEM_MIRRORS holds pairs of words: the start of an address, and what to put in its place.
[ ! -s /run/secrets/mirrors ] || sed -n 's/^SYSTEM_MIRRORS=//p' /run/secrets/mirrors | tr ' ' '\n' |
    while read -r original && read -r mirror; do
        original=$(printf %s "${original#*://}" | sed 's|/$||; s/[].[+]/\\&/g')
        printf 's!^[# ]*(baseurl|gpgkey) *= *https?://%s(/|$)!\\1=%s\\2!\n' "$original" "${mirror%/}"
    done > "$settings/rules"

if [ -s "$settings/rules" ]; then
    for list in /etc/yum.repos.d/*.repo; do
        copy=$settings/${list##*/}
        sed -E -f "$settings/rules" "$list" > "$copy"
        if [ "$(cat "$list")" = "$(cat "$copy")" ]; then # a closed network cannot reach it
            sed -i '/^skip_if_unavailable/d; /^\[/a skip_if_unavailable=1' "$copy"
        else
            sed -i -E '/^(mirrorlist|metalink) *=/d' "$copy"
        fi
    done
    set -- "--setopt=reposdir=$settings" "$@"
fi
"$manager" install -y --setopt=install_weak_deps=0 "$@"
"$manager" clean all

# These name the mirrors, or differ between two runs with the same packages. dnf's history stays,
# since it is also the record of which packages were asked for.
rm -rf /var/cache/dnf/* /var/cache/yum/* /var/cache/libdnf5/* /var/lib/dnf/repos \
    /var/log/dnf*.log /var/log/hawkey.log /var/log/yum.log \
    /var/cache/ldconfig/aux-cache /usr/lib/fontconfig/cache/*.cache-* /var/lib/rpm/__db.*
