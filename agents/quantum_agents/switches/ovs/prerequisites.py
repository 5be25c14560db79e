"""What Open vSwitch needs of its host."""

import socket
from pathlib import Path


def datapath_lack(*, userspace: bool) -> str:
    """Empty if this kernel can have that datapath."""
    if userspace and not Path("/dev/net/tun").exists():
        return "The netdev datapath needs /dev/net/tun. Run `modprobe tun`."
    # One that is built into the kernel may show only by its device.
    present = Path("/sys/module/openvswitch").exists() or Path("/sys/class/net/ovs-system").exists()
    if userspace or present:
        return ""
    return (
        "This kernel lacks the openvswitch module: run `modprobe openvswitch`, "
        "or set `datapath_type = netdev` under [ovs]."
    )


def control_socket(run_dir: Path) -> Path | None:
    """Where ovs-vswitchd listens, if it runs. One that was killed leaves its socket behind."""
    for path in run_dir.glob("ovs-vswitchd*.ctl"):
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(1)
            if line.connect_ex(str(path)) == 0:
                return path
    return None
