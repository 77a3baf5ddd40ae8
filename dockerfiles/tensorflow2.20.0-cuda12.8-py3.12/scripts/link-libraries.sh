#!/bin/sh
# Makes NVIDIA's libraries in /opt/nvidia reachable in each way that frameworks look for them.
# On a base that has these links already, it adds those of the new wheels.
set -eu
site_packages=$1
native_folder=$2

# Where pip would have put them, which is where frameworks look first.
mkdir -p /opt/nvidia/nvidia
for entry in /opt/nvidia/*; do
    installed=$site_packages/${entry##*/}
    case $entry in
    *.dist-info) [ -e "$installed" ] || cp -a "$entry" "$installed" ;; # uv does not follow links to these
    *)
        [ ! -L "$installed" ] || continue
        if [ -e "$installed" ]; then # another wheel shares the namespace
            cp -aT "$installed" "$entry"
            rm -r "$installed"
        fi
        ln -s "$entry" "$installed"
        ;;
    esac
done

# By a name with no version, as Paddle and the linker do.
find /opt/nvidia -name 'lib*.so.*' | sort | while read -r library; do
    [ -e "${library%%.so.*}.so" ] || ln -s "${library##*/}" "${library%%.so.*}.so"
done

# Through the loader's cache, ahead of any copy that the base has.
find /opt/nvidia -name 'lib*.so' -printf '%h\n' | sort -u > /etc/ld.so.conf.d/00-nvidia-wheels.conf
ldconfig -X
rm -f /var/cache/ldconfig/aux-cache # it holds inode numbers

# Triton links with -lcuda, and some runtimes bring the driver with no libcuda.so.
mkdir -p /usr/local/lib
[ -e /usr/local/lib/libcuda.so ] || echo '/* GNU ld script */ INPUT(libcuda.so.1)' > /usr/local/lib/libcuda.so

# Some frameworks export a zlib of their own, which breaks Python's if that is loaded after it.
echo 'import zlib' > "$site_packages/imagebuild-zlib.pth"

ln -sfn "$site_packages/$native_folder" /opt/native
