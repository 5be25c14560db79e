"""What a check finds, and how much of that each caller is told."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from quantum.core import status
from quantum.core.access import Caller
from quantum.model.diagnosis import Result

Command = Iterable[object]


@dataclass(frozen=True, kw_only=True)
class Finding:
    check: str
    result: Result
    text: str
    """For anyone who may ask. It holds no word of a host's, and says nothing of placement."""
    inside: str = ""
    """What an admin reads instead."""
    advice: str = ""
    fix: str = ""
    owner: str | None = None
    """The project that can mend it. Unless that is the caller's, only an admin is told how."""

    def told(self, caller: Caller) -> tuple[str, str | None, str | None]:
        """The text, the advice and the command."""
        text = status.plain(self.inside if caller.is_admin and self.inside else self.text)
        text = text[:1].upper() + text[1:]
        if self.result != "failed":
            return text, None, None
        if caller.is_admin or self.owner == caller.project_id:
            return text, status.plain(self.advice) or None, self.fix or None
        return text, "You cannot mend this. Ask an admin to run the same command.", None


def passed(check: str, text: str, inside: str = "") -> Finding:
    return Finding(check=check, result="passed", text=text, inside=inside)


def unchecked(check: str, text: str, inside: str = "") -> Finding:
    return Finding(check=check, result="not_checked", text=text, inside=inside)


def failed(
    check: str,
    text: str,
    inside: str = "",
    *,
    advice: str = "",
    fix: str = "",
    owner: str | None = None,
) -> Finding:
    return Finding(
        check=check, result="failed", text=text, inside=inside, advice=advice, fix=fix, owner=owner
    )


def openstack(*words: object) -> str:
    return shlex.join(["openstack", *map(str, words)])


def on_host(host: str, command: Command) -> str:
    """The remote shell reads the words again, so they are quoted twice where they need it."""
    line = shlex.join(status.plain(str(word)) for word in command)
    # A host chose the words, and ssh reads options after the host's name too. Some run programs.
    if not line[:1].isalpha():
        return ""
    if "'" in line:
        line = shlex.quote(line) if {*'"$`\\!'} & {*line} else f'"{line}"'
    return f"ssh root@{host} {line}"


def split(words: str) -> tuple[str, str]:
    """A host's or the server's own words: the first sentence, and the mend that follows it."""
    cause, stop, mend = words.partition(". ")
    return (f"{cause}." if stop else cause), mend
