#!/usr/bin/env bash
# Install what one job needs and this machine lacks: system packages, then a virtual environment.
#
#   setup.sh demo|lint|test|compat|bench
#
# Settings (environment variables):
#   PYTHON   the interpreter       (default: the first Python 3.11 to 3.13 found)
#   VENV     the environment       (default: .venv)
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"
cd "$CHECKOUT"
trap give_back EXIT

VENV=${VENV:-.venv}
VERSIONS=(3.13 3.12 3.11)

LAB=(ip:iproute2 ping:iputils-ping nft:nftables mount:mount unshare:util-linux
    dnsmasq:dnsmasq-base keepalived:keepalived conntrack:conntrack busybox:busybox dhclient:isc-dhcp-client
    dropbear:dropbear-bin ssh:openssh-client)
OVS=(ovs-vswitchd:openvswitch-switch)
POSTGRESQL=('/usr/lib/postgresql/*/bin/initdb:postgresql')
CNI=(/usr/lib/cni/bridge:containernetworking-plugins)
LINT=(shellcheck:shellcheck)
LIBVIRT=(libvirtd:libvirt-daemon virsh:libvirt-clients qemu-system-x86_64:qemu-system-x86
    '/usr/lib/*/libvirt/connection-driver/libvirt_driver_qemu.so:libvirt-daemon-driver-qemu')
TESTS=(ethtool:ethtool git:git iptables-legacy:iptables tcpdump:tcpdump
    chromium:chromium chromedriver:chromium-driver)

version_of() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null; }
supported() { [[ " ${VERSIONS[*]} " == *" $(version_of "$1") "* ]]; }

# Sets `python`, and fails if the machine has none that will do.
find_python() {
    for python in python3 "${VERSIONS[@]/#/python}" /usr/bin/python3; do
        supported "$python" && return
    done
    return 1
}

install_python() {
    local version
    have apt-get && refresh_package_lists
    for version in "${VERSIONS[@]}"; do
        if [[ $(apt-cache pkgnames "python$version-venv" 2>/dev/null) ]]; then
            install_packages "python$version-venv"
            python=/usr/bin/python$version
            return
        fi
    done
    die "Quantum needs Python 3.11, 3.12 or 3.13, and this system has no package of one." \
        "Install one (with 'uv python install 3.13' or pyenv), then: make $job PYTHON=/path/to/python"
}

choose_python() {
    if [[ ${PYTHON:-} ]]; then
        python=$PYTHON
        supported "$python" || die "PYTHON=$python is not a working Python 3.11, 3.12 or 3.13"
    else
        find_python || install_python
    fi
    # Debian and Ubuntu ship the part of Python that puts pip in an environment as a separate package.
    "$python" -c 'import ensurepip' 2>/dev/null || install_packages "python$(version_of "$python")-venv"
}

# An environment breaks when its interpreter goes, or when the checkout moves: its scripts name
# their interpreter by absolute path.
venv_works() {
    supported "$VENV/bin/python" && grep -qsF "$(realpath "$VENV")/bin/python" "$VENV/bin/pip"
}

make_venv() {
    if [[ -e $VENV && ! -f $VENV/pyvenv.cfg && $(ls -A "$VENV") ]]; then
        die "$VENV holds something other than a virtual environment. Move it away."
    fi
    choose_python
    say "making $VENV with Python $(version_of "$python")"
    "$python" -m venv --clear "$(realpath -m "$VENV")"
}

# libvirt-python is published only as source.
install_build_tools() {
    local headers
    headers=$("$VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    need gcc:gcc pkg-config:pkg-config /usr/include/stdio.h:libc6-dev \
        /usr/include/libvirt/libvirt.h:libvirt-dev \
        "$headers/Python.h:libpython$(version_of "$VENV/bin/python")-dev"
}

# Tests run their own libvirtd. Since Debian 13 its package also starts one, unless it is masked.
install_libvirt() {
    if have libvirtd || have virtlogd; then
        need "${LIBVIRT[@]}"
        return
    fi
    local unit status=0
    local units=({libvirtd,libvirt-guests,virtlogd}.service {libvirtd,virtlogd}{,-admin}.socket libvirtd-ro.socket)
    [[ ! -d /run/systemd/system ]] || as_root systemctl --quiet mask --runtime "${units[@]}"
    (need "${LIBVIRT[@]}") || status=$?
    [[ ! -d /run/systemd/system ]] || as_root systemctl --quiet unmask --runtime "${units[@]}"
    for unit in "${units[@]}"; do
        if have systemctl && [[ -e /usr/lib/systemd/system/$unit ]]; then
            as_root systemctl --quiet disable "$unit"
        fi
    done
    return "$status"
}

# install_project run|dev. A stamp for each holds the packaging that it was installed from.
install_project() {
    local project=. packaging
    packaging=$(cat pyproject.toml setup.py | sha256sum)
    grep -qsxF "$packaging" "$VENV/installed-$1" "$VENV/installed-dev" && return
    [[ $1 == run ]] || project='.[dev]'
    [[ $1 == run ]] || install_build_tools
    say "installing $project into $VENV"
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --editable "$project"
    # On every core, where pip would use one. Some packages ship files that are not meant to compile.
    "$VENV/bin/python" -W ignore -m compileall -qq -j 0 "$VENV/lib" || true
    echo "$packaging" >"$VENV/installed-$1"
}

job=${1:-}
case $job in
    demo)
        kind=run tools=("${LAB[@]}")
        kernel_has 8021q || tools+=("${OVS[@]}")
        ;;
    lint) kind=dev tools=("${LINT[@]}") ;;
    test) kind=dev tools=("${LAB[@]}" "${OVS[@]}" "${POSTGRESQL[@]}" "${LINT[@]}" "${TESTS[@]}") ;;
    compat) kind=dev tools=("${LAB[@]}" "${OVS[@]}") ;;
    bench) kind=run tools=("${LAB[@]}" "${OVS[@]}" "${POSTGRESQL[@]}" "${CNI[@]}") ;;
    *) die "usage: $0 demo|lint|test|compat|bench" ;;
esac

need "${tools[@]}"
venv_works || make_venv
install_project "$kind"
if [[ $job == test ]]; then
    [[ -d /proc/sys/net/bridge ]] || die "the tests need the kernel module br_netfilter." \
        "It shows this machine's own bridges to its firewall, so loading it is left to you: sudo modprobe br_netfilter"
    install_libvirt
    scripts/tiny-guest.sh "$VENV/tiny-guest"
    # The tests run as root, whose cache is not this user's.
    vcsim=$(scripts/get-vcsim.sh)
    ln -sf "$vcsim" "$VENV/bin/vcsim"
    guest_tools=$(scripts/get-guest-tools.sh)
    ln -sfn "$guest_tools" "$VENV/guest-tools"
fi
# Compiling is slow under an emulated kernel, so leave none to do there.
"$VENV/bin/python" -m compileall -q quantum plugins vif_drivers agents
