#!/usr/bin/env bash
# Install python-quantumclient 0.1.1, the client of the v1 API, once, and print its environment's path.
#
#   $(get-quantumclient.sh)/bin/quantum --help
#
# It needs Python 2.7, on the path or from pyenv. It is kept in ~/.cache/quantum (or under XDG_CACHE_HOME).
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

VENV=$(realpath -m "${VENV:-$CHECKOUT/.venv}")

python27() {
    local python
    for python in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/2.7*/bin/python "$(command -v python2.7)"; do
        "$python" -c '' 2>/dev/null && echo "$python" && return
    done
    die "the v1 client needs Python 2.7. Put python2.7 on the path, or run: pyenv install 2.7.18"
}

install() {
    local python
    python=$(python27)
    say "installing python-quantumclient into $target"
    work=$(mktemp -d "$target.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    rm -rf "$target"
    # The last virtualenv that can make an environment for Python 2.
    "$VENV/bin/python" -m pip install -q --disable-pip-version-check --no-compile --target "$work" virtualenv==20.21.1
    PYTHONPATH=$work "$VENV/bin/python" -m virtualenv -q --app-data "$work/data" -p "$python" "$target"
    "$target/bin/pip" install -q --no-python-version-warning --no-deps python-quantumclient==0.1.1
    touch "$target/installed"
}

(($# == 0)) || die "usage: $0"
target=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/quantum/quantumclient-0.1.1")
mkdir -p "$(dirname "$target")"
exec {lock}>"$target.lock"
flock "$lock"
[[ -e $target/installed ]] || install >&2
echo "$target"
