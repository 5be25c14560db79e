#!/usr/bin/env bash
# Install os-vif, the library with which Nova plugs NICs, once, and print the Python that has it.
#
# It is kept in ~/.cache/quantum/os-vif (or under XDG_CACHE_HOME).
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

VENV=$(realpath -m "${VENV:-$CHECKOUT/.venv}")
PINS=$CHECKOUT/tests/compat/os-vif.constraints.txt

install() {
    say "installing os-vif into $folder"
    "$VENV/bin/python" -m venv --clear --without-pip "$folder"
    "$VENV/bin/python" -m pip --python "$folder/bin/python" install --quiet --no-compile \
        --disable-pip-version-check --constraint "$PINS" os-vif
    touch "$folder/installed"
}

(($# == 0)) || die "usage: $0"
cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/quantum/os-vif")
folder=$cache/$(sha256sum <"$PINS" | cut -c1-12)
mkdir -p "$cache"
exec {lock}>"$cache/lock"
flock "$lock"
[[ -e $folder/installed ]] || install >&2
echo "$folder/bin/python"
