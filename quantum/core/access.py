"""Who is calling, and what their role allows."""

from enum import Enum, auto

from msgspec import Struct

from quantum.errors import PolicyNotAuthorized
from quantum.hints import shown

AGENT = "agent"
PROJECT_ROLES = ("reader", "member", "admin")  # Each may do all that those before it may.


class Who(Enum):
    """Who may read, set or change a field."""

    NOBODY = auto()
    ADMIN = auto()
    ANYONE = auto()


class Caller(Struct, frozen=True):
    role: str
    project_id: str = ""
    hosts: tuple[str, ...] = ()

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    def is_among(self, who: Who) -> bool:
        return who is Who.ANYONE or (who is Who.ADMIN and self.is_admin)

    def owns(self, project_id: str) -> bool:
        return self.is_admin or project_id == self.project_id

    def require(self, role: str, action: str) -> None:
        if self.role not in PROJECT_ROLES[PROJECT_ROLES.index(role) :]:
            raise PolicyNotAuthorized(
                f"A token with the {self.role} role cannot {action}. Use one with the {role} role."
            )

    def require_owner(self, project_id: str, action: str) -> None:
        if not self.owns(project_id):
            raise PolicyNotAuthorized(
                f"Only the project that owns it, or an admin, can {action}. Ask one of them."
            )

    def require_host(self, host: str) -> None:
        if not self.is_admin and not (self.role == AGENT and host in self.hosts):
            held = f" It is for {', '.join(self.hosts[:5])}." if self.hosts else ""
            raise PolicyNotAuthorized(
                f"This token is not an agent's token for host {shown(host)}.{held} "
                "Make one with `quantum token create --host NAME`."
            )


SERVER = Caller("admin", "admin")
"""The server itself, in work that no request asked for."""
