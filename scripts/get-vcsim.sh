#!/usr/bin/env bash
# Build VMware's vSphere simulator (govmomi's, Apache-2.0) once, and print the program's path.
#
#   $(get-vcsim.sh) esx|vc 127.0.0.1:0 CERTIFICATE-AND-KEY.pem
#
# Go and govmomi come from the system's packages, which are unpacked and not installed. The program
# is kept in ~/.cache/quantum/vcsim (or under XDG_CACHE_HOME). docs/hypervisors.md says what is corrected.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

SOURCES=$CHECKOUT/tests/support/vcsim

download_packages() {
    local packages
    mapfile -t packages < <(apt-cache depends --recurse --no-recommends --no-suggests --no-conflicts \
        --no-breaks --no-replaces --no-enhances golang-go golang-github-vmware-govmomi-dev 2>/dev/null |
        grep '^golang' | sort -u)
    # apt's own download user cannot write to a private cache.
    [[ ${packages[*]} == *govmomi* ]] &&
        apt-get download -qq -o "APT::Sandbox::User=$(id -un)" "${packages[@]}"
}

# Put each method of corrections.go in the place of the simulator's own.
correct() {
    local receiver method
    sed -nE 's/^func \(\w+ \*(\w+)\) (\w+)\(.*/\1 \2/p' "$SOURCES/corrections.go" |
        while read -r receiver method; do
            sed -i -E "s/^(func \(\w+ \*$receiver\) )$method\(/\1stock$method(/" "$1"/*.go
        done
    cp "$SOURCES/corrections.go" "$1"
}

build() {
    local deb goroot
    have apt-get || die "the vSphere simulator is built from Debian's or Ubuntu's packages, and this has no apt"
    say "building the vSphere simulator into $cache. It takes a minute or two, once."
    work=$(mktemp -d "$cache/build.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    # The package lists may be missing or out of date.
    download_packages || { refresh_package_lists && download_packages; } ||
        die "could not download golang-go and golang-github-vmware-govmomi-dev"
    for deb in ./*.deb; do dpkg-deb --extract "$deb" root; done
    correct root/usr/share/gocode/src/github.com/vmware/govmomi/simulator
    cp "$SOURCES/main.go" .
    goroot=$(realpath root/usr/lib/go-1.*)
    # The tests need no optimised code, and this compiles sooner.
    GOROOT=$goroot GOPATH=$work/root/usr/share/gocode GOCACHE=$work/cache GOTMPDIR=$work \
        GO111MODULE=off GOENV=off GOFLAGS='' GOTOOLCHAIN=local CGO_ENABLED=0 \
        nice "$goroot/bin/go" build -gcflags='github.com/...=-N -l -dwarf=false' -ldflags='-s -w' -o vcsim main.go
    mv vcsim "$program"
}

(($# == 0)) || die "usage: $0"
cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/quantum/vcsim")
program=$cache/vcsim-$(cat "$SOURCES"/*.go | sha256sum | cut -c1-12)
mkdir -p "$cache"
exec {lock}>"$cache/lock"
flock "$lock"
[[ -x $program ]] || build >&2
echo "$program"
