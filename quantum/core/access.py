"""Who is calling, and what their role allows."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from quantum.errors import PolicyNotAuthorized
from quantum.hints import shown

AGENT, COMPUTE = HOST_ROLES = ("agent", "compute")
PROJECT_ROLES = ("reader", "member", "admin")
READERS, WRITERS, ADMINS = PROJECT_ROLES, PROJECT_ROLES[1:], PROJECT_ROLES[2:]
PLUGGERS = (COMPUTE, "admin")
MONITOR = "monitor"
"""It has no project and no host. `Service` lets it into no work but the metrics'."""
MONITORS = (MONITOR, "admin")


class Who(Enum):
    """Who may read, set or change a field."""

    NOBODY = auto()
    ADMIN = auto()
    COMPUTE = auto()
    """A compute service, or an admin."""
    MODE_CHOOSER = auto()
    """An admin, and anyone else if `[server] members_choose_router_mode` is true."""
    ANYONE = auto()


class Caller(Struct, frozen=True):
    role: str
    project_id: str = ""
    hosts: tuple[str, ...] = ()
    chooses_modes: bool = False
    from_keystone: bool = False
    is_service: bool = False
    """An admin only by Keystone's `service` role, which is for guests' ports."""

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    def is_among(self, who: Who) -> bool:
        if who is Who.COMPUTE:
            return self.role in PLUGGERS
        if who is Who.MODE_CHOOSER:
            return self.is_admin or self.chooses_modes
        return who is Who.ANYONE or (who is Who.ADMIN and self.is_admin)

    @property
    def scope(self) -> dict[str, object]:
        """The parameters of the clauses that say what a caller sees."""
        return {"project": self.project_id, "hosts": self.hosts}

    def owns(self, project_id: str) -> bool:
        return self.is_admin or project_id == self.project_id

    def require(self, roles: Sequence[str], action: str) -> None:
        if self.role not in roles:
            raise PolicyNotAuthorized(
                f"A token with the {self.role} role cannot {action}. "
                f"Use one with the {' or '.join(roles)} role."
            )

    def require_owner(self, project_id: str, action: str) -> None:
        if not self.owns(project_id):
            raise PolicyNotAuthorized(
                f"Only the project that owns it, or an admin, can {action}. Ask one of them."
            )

    def has_host(self, host: str) -> bool:
        return self.is_admin or host in self.hosts

    def require_host(self, host: str, role: str) -> None:
        """Refuse all but an admin, and a token of this role that names the host."""
        self.require((role, "admin"), f"act for host {shown(host)}")
        if not host and not self.is_admin:
            raise PolicyNotAuthorized(
                f"The {role} role acts only on its own hosts' ports. Set binding:host_id to one."
            )
        if not self.has_host(host):
            raise PolicyNotAuthorized(
                f"This token is not for host {shown(host)}, but for {', '.join(self.hosts[:5])}. "
                f"Make one with `quantum token create --role {role} --host NAME`."
            )


SERVER = Caller("admin", "admin")
"""The server itself, in work that no request asked for."""
EACH_ROLE = [Caller(role) for role in (*PROJECT_ROLES, *HOST_ROLES)]
