#!/usr/bin/env bash
# Install schemathesis and openapi-spec-validator once, and print the folder that has their programs.
#
#   get-schemathesis.sh [PYTHON]
#
# They get an environment of their own, in ~/.cache/quantum/schemathesis (or under XDG_CACHE_HOME).
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

PINS=(schemathesis==4.32.5 openapi-spec-validator==0.9.0)

(($# <= 1)) || die "usage: $0 [PYTHON]"
python=${1:-python3}
cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/quantum/schemathesis")
venv=$cache/$(echo "${PINS[*]} $("$python" -V)" | sha256sum | cut -c1-12)
mkdir -p "$cache"
exec {lock}>"$cache/lock"
flock "$lock"
if [[ ! -e $venv/installed ]]; then
    say "installing ${PINS[*]} into $venv"
    "$python" -m venv --clear "$venv" >&2
    "$venv/bin/python" -m pip install --quiet "${PINS[@]}" >&2 || die "could not install ${PINS[*]}"
    touch "$venv/installed"
fi
echo "$venv/bin"
