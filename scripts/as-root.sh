#!/usr/bin/env bash
# Run a command as root, then hand whatever it wrote in the checkout back to the checkout's owner.
#
#   as-root.sh .venv/bin/pytest tests/lab
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

(($#)) || die "usage: $0 COMMAND [ARGUMENT...]"
if ((EUID != 0)); then
    say "network namespaces need root, so this runs under sudo: $*"
    as_root "$CHECKOUT/scripts/as-root.sh" "$@"
    exit
fi

trap give_back EXIT
# Ctrl-C reaches the command too. Outlive it, so that what it writes while cleaning up is covered.
trap : INT
"$@"
