#!/bin/sh
# Gives a project's folder the files that building it made, such as its extensions.
# Python started in that folder finds its packages there, and not the installed ones.
set -eu
site_packages=$1
project=$2

python -c 'import sys, zipfile; print(*zipfile.ZipFile(sys.argv[1]).namelist(), sep="\n")' /compiled/*.whl |
    while read -r file; do
        if [ -d "$project/${file%/*}" ] && [ ! -e "$project/$file" ]; then
            ln -sf "$site_packages/$file" "$project/$file"
        fi
    done
