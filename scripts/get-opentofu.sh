#!/usr/bin/env bash
# Install OpenTofu and its OpenStack provider from conda-forge once, and print their folder.
#
# It is in ~/.cache/quantum/opentofu (or under XDG_CACHE_HOME), and holds bin/tofu, and plugins/
# for use as a filesystem mirror.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

TOFU=1.11.5
PROVIDER=1.31.0

install() {
    have micromamba ||
        die "OpenTofu and its OpenStack provider come from conda-forge, and micromamba is not installed." \
            "Put it on the PATH (https://mamba.readthedocs.io), and run this again."
    say "installing OpenTofu $TOFU and its OpenStack provider $PROVIDER into $folder"
    work=$(mktemp -d "$cache/install.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    # Both are static programs, so they run from wherever the folder is moved.
    micromamba create --yes --quiet --root-prefix "$work/root" --prefix "$work/env" --always-copy \
        --override-channels --channel conda-forge "opentofu=$TOFU" "terraform-provider-openstack=$PROVIDER" ||
        die "micromamba could not install opentofu $TOFU and terraform-provider-openstack $PROVIDER"
    mv "$work/env" "$folder"
}

(($# == 0)) || die "usage: $0"
cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/quantum/opentofu")
folder=$cache/$TOFU-$PROVIDER
mkdir -p "$cache"
exec {lock}>"$cache/lock"
flock "$lock"
[[ -d $folder ]] || install >&2
echo "$folder"
