#!/usr/bin/env bash
# Unpack the programs that read a guest's network config once, and print the folder that holds them.
#
# They are the system's ifupdown, netplan and cloud-init, with the libraries that this machine
# lacks. Installed, they would take over its own network at the next boot. They are kept in
# ~/.cache/quantum/guest-tools (or under XDG_CACHE_HOME).
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

TOOLS=(cloud-init ifupdown netplan.io)

download_packages() {
    local packages
    mapfile -t packages < <(apt-get install --simulate --reinstall --no-install-recommends "${TOOLS[@]}" 2>/dev/null |
        awk '$1 == "Inst" && $2 ~ /^(cloud-init|ifupdown|netplan|python3-|lib)/ { print $2 }')
    # One that is installed may have its programs in a package of their own.
    local part
    for part in cloud-init-base netplan-generator; do
        if installed "$part"; then packages+=("$part"); fi
    done
    # apt's own download user cannot write to a private cache.
    [[ ${packages[*]} == *ifupdown* ]] &&
        apt-get download -qq -o "APT::Sandbox::User=$(id -un)" "${packages[@]}"
}

unpack() {
    local deb
    have apt-get || die "${TOOLS[*]} come from Debian's or Ubuntu's packages, and this has no apt"
    say "unpacking ${TOOLS[*]} into $cache"
    work=$(mktemp -d "$cache/unpack.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    # The package lists may be missing or out of date.
    download_packages || { refresh_package_lists && download_packages; } ||
        die "could not download ${TOOLS[*]}"
    for deb in ./*.deb; do dpkg-deb --extract "$deb" root; done
    /usr/bin/python3 -W ignore -m compileall -qq root/usr/lib/python3 || true
    mv root "$tools"
}

(($# == 0)) || die "usage: $0"
need /usr/bin/python3:python3 /etc/ssl/certs/ca-certificates.crt:ca-certificates
cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/quantum/guest-tools")
tools=$cache/$(cat /etc/os-release "$CHECKOUT/scripts/get-guest-tools.sh" | sha256sum | cut -c1-12)
mkdir -p "$cache"
exec {lock}>"$cache/lock"
flock "$lock"
[[ -d $tools ]] || unpack >&2
echo "$tools"
