#!/bin/sh
# Installs system packages. The site's mirror, CA bundle and credentials serve this run alone.
set -eu

settings=$(mktemp -d)
chmod 755 "$settings"
trap 'rm -rf "$settings"' EXIT
export APT_CONFIG="$settings/apt.conf" DEBIAN_FRONTEND=noninteractive

{
    echo 'Acquire::Retries "3"; Acquire::Languages "none"; APT::Update::Error-Mode "any";'
    [ ! -s /run/secrets/ca ] || echo 'Acquire::https::CaInfo "/run/secrets/ca";'
} > "$APT_CONFIG"

# A build argument would put the mirror's address in the image's history.
[ -n "${APT_MIRROR:-}" ] || [ ! -s /run/secrets/mirrors ] ||
    APT_MIRROR=$(sed -n 's/^APT_MIRROR=//p' /run/secrets/mirrors)
if [ -n "${APT_MIRROR:-}" ]; then
    mirror=$(printf '%s' "${APT_MIRROR%/}" | sed 's/[&#\\]/\\&/g')
    mkdir "$settings/sources"
    for list in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
        [ -f "$list" ] || continue
        sed -E "s#https?://[^/ ]+/(debian|ubuntu|ubuntu-ports)(-security)?/?( |\$)#$mirror\\2\\3#" \
            "$list" > "$settings/sources/${list##*/}"
    done
    echo "Dir::Etc::SourceList \"/dev/null\"; Dir::Etc::SourceParts \"$settings/sources\";" \
        >> "$APT_CONFIG"
    if [ -s /run/secrets/netrc ]; then
        # apt gives a login to a plain-HTTP mirror only if the entry names that scheme.
        sed "s#^machine #&${APT_MIRROR%%:*}://#" /run/secrets/netrc > "$settings/netrc"
        echo "Dir::Etc::netrc \"$settings/netrc\";" >> "$APT_CONFIG"
    fi
fi

mkdir -p /usr/share/man/man1 # slim images lack it, and Java's packages fail without it
apt-get update -q
apt-get install -qy --no-install-recommends "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*
