#!/bin/sh
# Downloads one file of pins into /layer, and checks every hash. Further arguments are a commit, and
# the files that are to name it.
set -eu
pins=$1
mode=$2
shift 2
umask 022

setting() {
    [ ! -s /run/secrets/mirrors ] || sed -n "s/^$1=//p" /run/secrets/mirrors
}

# The settings list pairs of prefixes, the longest first.
mirrored() {
    original=$1
    set -f
    # shellcheck disable=SC2046
    set -- $(setting DOWNLOAD_MIRRORS)
    while [ $# -gt 1 ]; do
        case $original in "$1"*)
            printf %s "$2${original#"$1"}"
            return
            ;;
        esac
        shift 2
    done
    printf %s "$original"
}

# A token on the command line would show in the list of processes.
headers() {
    case $1 in hf://*)
        [ ! -s /run/secrets/HF_TOKEN ] || printf 'Authorization: Bearer %s\n' "$(cat /run/secrets/HF_TOKEN)"
        ;;
    esac
}

hub=${HF_ENDPOINT:-$(setting HF_ENDPOINT)}
while IFS=$(printf '\t') read -r hash address path; do
    case $address in
    hf://*) url=${hub:-https://huggingface.co}/${address#hf://} ;;
    *) url=$(mirrored "$address") ;;
    esac
    file=/layer/$path
    mkdir -p "${file%/*}"
    : > "$file"
    failures=0
    # curl's own retries start again from the first byte.
    while :; do
        before=$(stat -c %s "$file")
        status=0
        headers "$address" | curl --fail --silent --show-error --location --globoff --header @- \
            --netrc-optional ${NETRC:+--netrc-file "$NETRC"} --speed-limit 1 --speed-time 60 \
            --continue-at - --output "$file" "$url" || status=$?
        [ "$status" != 0 ] || break
        [ "$status" != 33 ] || : > "$file" # the server sends no ranges
        [ "$(stat -c %s "$file")" -gt "$before" ] || failures=$((failures + 1))
        [ "$failures" -lt 3 ] || exit "$status"
    done
    if [ "$(sha256sum < "$file")" != "$hash  -" ]; then
        echo "$address does not have the locked hash $hash." >&2
        exit 1
    fi
    chmod "$mode" "$file"
done < "$pins"

[ $# -gt 0 ] || exit 0
commit=$1
shift
for ref; do
    mkdir -p "/layer/${ref%/*}"
    printf %s "$commit" > "/layer/$ref"
done
