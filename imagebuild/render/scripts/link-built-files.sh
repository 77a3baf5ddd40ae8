#!/bin/sh
# Gives a project's folder the files that building it made, such as its extensions.
# Python started in that folder finds its packages there, and not the installed ones.
set -eu
site_packages=$1
project=$2

find "/layer$site_packages" -mindepth 2 -type f ! -path '*/__pycache__/*' -printf '%P\n' |
    while read -r file; do
        if [ -d "$project/${file%/*}" ] && [ ! -e "$project/$file" ]; then
            ln -sf "$site_packages/$file" "$project/$file"
        fi
    done
