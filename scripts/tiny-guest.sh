#!/usr/bin/env bash
# Build a tiny virtual machine for network tests: the system's kernel package and busybox.
#
#   tiny-guest.sh DIR        writes DIR/kernel and DIR/initrd, unless this script already has
#
# It needs no disk. It prints GUEST READY on its serial console and then offers a root shell there.
# Its virtio NICs are left down; hot plug needs ACPI. tests/support/libvirt.py boots it.
#
# Needs x86-64, and root only to install tools that are missing. The kernel is not installed.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

download_packages() {
    local image modules
    image=$({ apt-cache depends linux-image-cloud-amd64 linux-image-virtual 2>/dev/null || true; } |
        awk '/Depends: linux-image-/ { print $2 }')
    [[ $image ]] || return 1
    # Some releases keep the modules in a package of their own.
    modules=$(apt-cache depends "$image" | awk '/Depends: linux-modules-/ { print $2 }')
    (cd "$work" && apt-get download -qq -o "APT::Sandbox::User=$(id -un)" \
        "$image" ${modules:+"$modules"} busybox-static)
}

build_initramfs() {
    local tree=$work/initramfs version module
    version=$(ls "$root/lib/modules")
    mkdir -p "$tree"/{bin,dev,modules,proc,sys,tmp}
    cp "$root/bin/busybox" "$tree/bin/"
    touch "$tree/modules/order"
    depmod -b "$root" "$version"
    modprobe -C /dev/null -d "$root" -S "$version" --show-depends -a virtio_pci virtio_net |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            cp "$module" "$tree/modules/"
            basename "$module" >>"$tree/modules/order"
        done
    cat >"$tree/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
for module in $(cat /modules/order); do insmod "/modules/$module"; done
ip link set lo up
stty -echo
echo GUEST READY
while :; do setsid cttyhack sh; done
INIT
    chmod +x "$tree/init"
    (cd "$tree" && find . | cpio -o -H newc -R 0:0 --quiet) >"$out/initrd"
}

(($# == 1)) || die "usage: ${0##*/} DIR"
[[ $(uname -m) == x86_64 ]] || die "the tiny guest is built on x86-64 only, and this is $(uname -m)"
out=$1
mkdir -p "$out"
exec {lock}<"$out"
flock "$lock"
recipe=$(sha256sum <"$0")
grep -qsxF "$recipe" "$out/recipe" && exit

say "building a guest in $out"
need cpio:cpio depmod:kmod
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
# The package lists may be missing or out of date.
download_packages || { refresh_package_lists && download_packages; } ||
    die "cannot download a kernel and busybox-static with apt-get"
for deb in "$work"/*.deb; do dpkg-deb -x "$deb" "$root"; done
[[ -e $root/lib ]] || ln -s usr/lib "$root/lib"
[[ -e $root/bin ]] || ln -s usr/bin "$root/bin"
cp "$root"/boot/vmlinuz-* "$out/kernel"
build_initramfs
echo "$recipe" >"$out/recipe"
