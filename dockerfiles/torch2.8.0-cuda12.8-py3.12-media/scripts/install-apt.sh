#!/bin/sh
# Installs system packages. The site's mirrors, CA bundle and credentials serve this run alone.
set -eu

settings=$(mktemp -d)
chmod 755 "$settings"
trap 'rm -rf "$settings"' EXIT
export APT_CONFIG="$settings/apt.conf" DEBIAN_FRONTEND=noninteractive
export SOURCE_DATE_EPOCH=1700000000 # or a new user's entry, and bytecode, would hold today's date

{
    echo 'Acquire::Retries "3"; Acquire::Languages "none"; APT::Update::Error-Mode "any";'
    [ ! -s /run/secrets/ca ] || echo 'Acquire::https::CaInfo "/run/secrets/ca";'
    # A user namespace with no range of uids has no other user to give apt.
    setpriv --reuid=_apt true 2> /dev/null || echo 'APT::Sandbox::User "root";'
} > "$APT_CONFIG"

# A build argument would put a mirror's address in the image's history.
secret() { [ ! -s /run/secrets/mirrors ] || sed -n "s/^$1=//p" /run/secrets/mirrors; }
APT_MIRROR=${APT_MIRROR:-$(secret APT_MIRROR)}
case ${APT_MIRROR#*://*/} in # its path tells which distribution it mirrors, if it names one
    *ubuntu-ports*) archives=ubuntu-ports ;;
    *ubuntu*) archives=ubuntu ;;
    *debian*) archives=debian ;;
    *) archives='debian|ubuntu|ubuntu-ports' ;;
esac

# SYSTEM_MIRRORS holds pairs of words: the start of an address, and what to put in its place.
secret SYSTEM_MIRRORS | tr ' ' '\n' | while read -r original && read -r mirror; do
    original=$(printf %s "${original#*://}" | sed 's|/$||; s/[].[+]/\\&/g')
    printf 's!https?://%s(/| |$)!%s\\1!; t\n' "$original" "${mirror%/}"
done > "$settings/rules"
if [ -n "$APT_MIRROR" ]; then
    mirror=$(printf %s "${APT_MIRROR%/}" | sed 's/[&!\\]/\\&/g')
    printf 's!https?://[^/ ]+/(%s)(-security)?/?( |$)!%s\\2\\3!\n' "$archives" "$mirror" >> "$settings/rules"
fi

unmirrored=
if [ -s "$settings/rules" ]; then
    mkdir "$settings/sources"
    for list in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
        [ -f "$list" ] || continue
        copy=$settings/sources/${list##*/}
        sed -E -f "$settings/rules" "$list" > "$copy"
        [ "$(cat "$list")" != "$(cat "$copy")" ] || unmirrored="$unmirrored $copy"
    done
    echo "Dir::Etc::SourceList \"/dev/null\"; Dir::Etc::SourceParts \"$settings/sources\";" \
        >> "$APT_CONFIG"
    if [ -s /run/secrets/netrc ]; then
        # apt gives a login to a plain-HTTP mirror only if the entry names that scheme.
        sed 'p; s|^machine |&http://|' /run/secrets/netrc > "$settings/netrc"
        echo "Dir::Etc::netrc \"$settings/netrc\";" >> "$APT_CONFIG"
    fi
fi

mkdir -p /usr/share/man/man1 # slim images lack it, and Java's packages fail without it
if ! apt-get update -q; then
    # A closed network cannot reach a base's further sources, such as NVIDIA's.
    # shellcheck disable=SC2086
    [ -n "$unmirrored" ] && rm $unmirrored && [ -n "$(ls "$settings/sources")" ] || exit 100
    echo "Trying again without the sources that have no mirror."
    apt-get update -q
fi
apt-get install -qy --no-install-recommends "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*

# Anyone who pulls the image would have these private keys. The entry point makes new ones.
[ ! -d /etc/ssh ] || find /etc/ssh -name 'ssh_host_*_key*' -newer "$APT_CONFIG" -delete

# Nothing stays that would differ between two runs with the same packages.
rm -f /var/log/apt/* /var/log/dpkg.log /var/log/alternatives.log /var/log/fontconfig.log \
    /var/cache/ldconfig/aux-cache /var/cache/fontconfig/*.cache-* \
    /var/cache/debconf/*-old /var/lib/dpkg/*-old
for file in /etc/machine-id /var/lib/dbus/machine-id; do # D-Bus fails without one
    [ ! -s "$file" ] || md5sum < /var/lib/dpkg/status | cut -c 1-32 > "$file"
done
