#!/bin/sh
# What udhcpc and `dhclient -6` run in a lab's guest. It writes only in that guest's folder.
# The client sets the variables, and its lists are split on purpose.
# shellcheck disable=SC2154,SC2086,SC2015,SC1007
cd /run/guest || exit 1
METRIC=$((100 + ${interface#eth}))
[ -n "$1" ] && version=4 || version=6
RECORD=$interface.lease$version

resolver() { # SEARCH SERVER...
    {
        [ -z "$1" ] || echo "search $1"
        shift
        for server; do echo "nameserver $server"; done
    } >"$interface-$version.resolv"
    cat ./*.resolv >resolv.conf # In place, as it is mounted on /etc/resolv.conf.
}

route() { # DESTINATION NEXT-HOP
    [ "$2" = 0.0.0.0 ] && hop="scope link" || hop="via $2 onlink"
    echo "route replace $1 $hop dev $interface metric $METRIC proto dhcp"
}

settings() {
    [ -z "$mtu" ] || echo "link set $interface mtu $mtu"
    echo "address replace $ip/$mask dev $interface label $interface:d"
    # Classless routes override the router option (RFC 3442).
    set -- ${staticroutes:-${router:+0.0.0.0/0 ${router%% *}}}
    while [ $# -ge 2 ]; do
        route "$1" "$2"
        shift 2
    done
}

forget() {
    [ -s "$interface.applied" ] || return 0
    ip -4 route flush dev "$interface" proto dhcp
    [ -n "$ip" ] && grep -q " $ip/$mask " "$interface.applied" ||
        ip -4 address flush dev "$interface" label "$interface:d"
    : >"$interface.applied"
}

case ${1:-$reason} in
bound | renew)
    # A renewal that changes nothing must drop no packet.
    wanted=$(settings)
    if [ "$1" = bound ] || [ "$wanted" != "$(cat "$interface.applied")" ]; then
        forget
        echo "$wanted" >"$interface.applied"
        ip -force -batch "$interface.applied"
    fi
    resolver "${search:-$domain}" $dns
    ;;
BOUND6 | RENEW6 | REBIND6)
    [ -z "$new_ip6_address" ] || ip address replace "$new_ip6_address/128" dev "$interface" nodad
    resolver "$new_dhcp6_domain_search" $new_dhcp6_name_servers
    ;;
deconfig)
    ip= forget
    exec rm -f "$RECORD"
    ;;
EXPIRE6 | RELEASE6 | STOP6)
    [ -z "$old_ip6_address" ] || ip address del "$old_ip6_address/128" dev "$interface"
    exec rm -f "$RECORD"
    ;;
*) exit 0 ;;
esac
env | grep '^[a-z]' >"$RECORD.new" && mv "$RECORD.new" "$RECORD"
