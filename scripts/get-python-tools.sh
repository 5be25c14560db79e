#!/usr/bin/env bash
# Install Python packages in an environment of their own once, and print the folder of its programs.
#
#   get-python-tools.sh CONSTRAINTS-FILE PACKAGE...
#
# It is kept in ~/.cache/quantum/python (or under XDG_CACHE_HOME).
#
# Settings (environment variables):
#   VENV   the environment whose Python and uv are used   (default: .venv)
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

VENV=$(realpath -m "${VENV:-$CHECKOUT/.venv}")

# uv takes a tenth of pip's CPU. Nothing is compiled, as the tools import little of what they ship.
install() {
    [[ -x $VENV/bin/uv ]] || die "there is no uv in $VENV. Run: make setup"
    say "installing ${*:2} into $folder"
    # uv reads none of pip's settings.
    local index=${PIP_INDEX_URL:-$("$VENV/bin/python" -m pip config get global.index-url 2>/dev/null || true)}
    [[ ! $index ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
    "$VENV/bin/python" -m venv --clear --without-pip "$folder"
    "$VENV/bin/uv" pip install --quiet --no-cache --system-certs --python "$folder/bin/python" \
        --constraint - "${@:2}" <"$1" || die "could not install ${*:2}"
    touch "$folder/installed"
}

(($# >= 2)) || die "usage: $0 CONSTRAINTS-FILE PACKAGE..."
cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/quantum/python")
folder=$cache/$2-$({ "$VENV/bin/python" -c 'import sys; print(sys.base_prefix, sys.version)' &&
    echo "${@:2}" && cat "$1"; } | sha256sum | cut -c1-12)
mkdir -p "$cache"
exec {lock}>"$folder.lock"
flock "$lock"
[[ -e $folder/installed ]] || install "$@" >&2
echo "$folder/bin"
