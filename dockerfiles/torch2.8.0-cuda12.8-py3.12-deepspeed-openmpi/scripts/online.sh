#!/bin/sh
# Runs a command with the site's CA bundle and credentials, where the build was given them.
# They are build secrets, so no layer keeps them.
set -eu

if [ -s /run/secrets/ca ]; then
    for name in SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO; do
        export "$name=/run/secrets/ca"
    done
fi
if [ -s /run/secrets/netrc ]; then
    export NETRC=/run/secrets/netrc
fi
# A build argument would put the mirror's address in the image's history.
[ -n "${PYTHON_INDEX:-}" ] || [ ! -s /run/secrets/mirrors ] ||
    PYTHON_INDEX=$(sed -n 's/^PYTHON_INDEX=//p' /run/secrets/mirrors)
if [ -n "${PYTHON_INDEX:-}" ]; then
    export PYTHON_INDEX PIP_INDEX_URL="$PYTHON_INDEX" UV_DEFAULT_INDEX="$PYTHON_INDEX"
fi
if [ -n "${FIND_LINKS:-}" ]; then
    export PIP_FIND_LINKS="$FIND_LINKS" UV_FIND_LINKS="$FIND_LINKS"
fi
# pip passes over a plain-HTTP index unless its host is trusted. uv, which made the lock, takes it.
for address in "${PYTHON_INDEX:-}" "${FIND_LINKS:-}"; do
    case $address in http://*)
        host=${address#http://}
        export PIP_TRUSTED_HOST="${PIP_TRUSTED_HOST:+$PIP_TRUSTED_HOST }${host%%/*}"
        ;;
    esac
done
exec "$@"
