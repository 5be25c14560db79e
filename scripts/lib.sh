# shellcheck shell=bash
# What the project's scripts share. Source it.

PATH=$PATH:/usr/sbin:/sbin
CHECKOUT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

say() { echo "$(basename "$0" .sh): $*" >&2; }
die() { say "$*"; exit "${FAILURE_STATUS:-1}"; }
have() { command -v "$1" >/dev/null; }

# Run a command as root, through sudo unless this is root already. HOME is not passed on, so that
# root's caches stay out of the user's home.
as_root() {
    if ((EUID == 0)); then
        "$@"
        return
    fi
    have sudo || die "this needs root, and sudo is not installed. Run it as root: $*"
    local kept
    kept=$(compgen -e | grep -iE '^(CI|(QUANTUM|PYTEST|PIP|UV|SSL_CERT)_.*|.*_proxy)$' | paste -sd,) || true
    sudo ${kept:+"--preserve-env=$kept"} -- "$@"
}

# As root: hand what root wrote in the checkout (byte code, caches) to the checkout's owner.
give_back() {
    ((EUID == 0)) && [[ ! -O $CHECKOUT ]] || return 0
    chown --recursive --no-dereference --from=0 --reference="$CHECKOUT" "$CHECKOUT"
}

# kernel_has MODULE: whether the running kernel has it built in, loaded or ready to load.
kernel_has() {
    [[ -d /sys/module/$1 ]] || grep -qs "/$1\.ko" "/lib/modules/$(uname -r)"/modules.{dep,builtin}
}

refresh_package_lists() {
    [[ ${lists_are_fresh:-} ]] && return
    lists_are_fresh=yes
    # One broken third-party source fails the update, and must not stop the rest.
    as_root apt-get update -qq >&2 || say "some package lists could not be updated"
}

installed() { [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

install_packages() {
    have apt-get || die "only Debian and Ubuntu are set up for you. Install your system's equivalent of: $*"
    local package output services=()
    # These start a daemon of the same name, now and at every boot. Labs and tests run their own.
    for package in keepalived openvswitch-switch postgresql; do
        if [[ " $* " == *" $package "* ]] && ! installed "$package"; then services+=("$package"); fi
    done
    say "installing $*"
    refresh_package_lists
    output=$(as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        --no-remove -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 "$@" 2>&1) ||
        die "could not install $*:"$'\n'"$output"
    for package in "${services[@]}"; do
        as_root invoke-rc.d --quiet "$package" stop >&2
        as_root update-rc.d "$package" disable >&2
        say "turned off the $package system service, which this checkout does not use." \
            "To have it: sudo systemctl enable --now $package"
    done
}

# need PROGRAM:PACKAGE...: install the package of each missing program. PROGRAM may be a path pattern.
need() {
    local pair missing=()
    for pair in "$@"; do
        if [[ $pair == /* ]]; then compgen -G "${pair%:*}" >/dev/null; else have "${pair%:*}"; fi ||
            missing+=("${pair#*:}")
    done
    ((${#missing[@]} == 0)) || install_packages "${missing[@]}"
}
