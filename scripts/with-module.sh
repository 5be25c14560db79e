#!/usr/bin/env bash
# Run a command as root under a kernel that has a module: the running one if it does, and otherwise
# Debian's, in a throw-away virtual machine.
#
#   with-module.sh 8021q .venv/bin/pytest tests/lab -m wire --switch linuxbridge
#
# KERNEL=guest uses the virtual machine whatever the running kernel has.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

(($# >= 2)) || die "usage: $0 MODULE COMMAND [ARGUMENT...]"
[[ ${KERNEL:-guest} == guest ]] || die "KERNEL must be 'guest' or unset, not '$KERNEL'"
module=$1
shift

if [[ -z ${KERNEL:-} ]] && kernel_has "$module"; then
    say "using the running kernel, which has $module"
    exec "$CHECKOUT/scripts/as-root.sh" "$@"
elif [[ $module == 8021q ]]; then
    say "using Debian's kernel for $module, as user-mode Linux"
    exec "$CHECKOUT/scripts/guest-kernel.sh" --uml "$@"
else
    say "using Debian's kernel for $module, in QEMU"
    exec "$CHECKOUT/scripts/guest-kernel.sh" "$@"
fi
