"""Asking why in a lab, as an admin and as a member at once, and running the mends."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from quantum.client import Client
from quantum.model.diagnosis import Diagnosis
from tests.support.waiting import wait_for

PROJECT = "asker"
OWNED = {"project_id": PROJECT}

# The real command, loaded once: its start would take longer than all else.
_OPENSTACK = """
import json, os, sys
import openstack.connection, openstackclient.network.client
from openstackclient.shell import main
for line in sys.stdin:
    if not os.fork():
        os.dup2(2, 1)
        os._exit(main(json.loads(line)))
    print(os.wait()[1], flush=True)
"""
_OF_HOSTS = re.compile(r"host\d|\btap[0-9a-f]|VLAN|VXLAN|\beth\d|\bq[bl][0-9a-f]{12}|ssh |dnsmasq")
_SLOW = ("did not answer in time", "no time left", "too slow", "not looked at", "being set up")


@contextmanager
def openstack():
    """Gives a function that runs the command with these words."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("OS_")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _OPENSTACK], env=env, **pipes) as child:

        def run(*words):
            print(json.dumps(words), file=child.stdin, flush=True)
            assert child.stdout.readline() == "0\n", words

        yield run


class Asker:
    def __init__(self, lab, run_openstack):
        self.lab = lab
        self._openstack = run_openstack
        self.token = lab.api.create("token", role="member", **OWNED)["secret"]
        self.member = Client(lab.url, self.token)

    def network(self, *cidrs, trunk=False, subnet=None, **fields):
        make = self.lab.trunk_network if trunk else self.lab.network
        return make(*cidrs, subnet=OWNED | (subnet or {}), **OWNED, **fields)

    def guest(self, name, network, host, **options):
        port = self.lab.port(network, name=name, **OWNED)
        return self.lab.guest(port, host, **options)

    def ask(self, client, target, source=None, tcp=None, udp=None):
        asked = {"target": target, **({"source": source} if source else {})}
        if tcp or udp:
            asked |= {"protocol": "tcp" if tcp else "udp", "port": tcp or udp}
        body = {"diagnosis": asked}
        return client.request("POST", "/diagnoses", body, reply=dict[str, Diagnosis])["diagnosis"]

    def both(self, *question, **service):
        """The admin's answer and the member's, which must give nothing of any host away."""
        with ThreadPoolExecutor(1) as pool:
            members = pool.submit(self.ask, self.member, *question, **service)
            answers = self.ask(self.lab.api, *question, **service), members.result()
        assert not _OF_HOSTS.search(str(answers[1])), answers[1]
        return answers

    def finds(self, check, words, *question, **service):
        """Both are given this cause, once it has taken hold, and never another."""
        self._last = ()

        def named():
            self._last = answers = self.both(*question, **service)
            if any(slow in str(answers[0]) for slow in _SLOW) and words not in str(
                answers[0].cause
            ):
                return False
            firsts = [_first(each) for each in answers]
            assert firsts[0] is None or words in firsts[0].text, _shown(answers[0])
            return [first and first.check for first in firsts] == [check, check]

        self._wait(named, words)
        return self._last[0]

    def clear(self, *question, unchecked=(), **service):
        """Wait until all steps pass but for these, which are not checked."""

        def passes():
            self._last = [found := self.ask(self.lab.api, *question, **service)]
            rest = {(step.check, step.result) for step in found.steps if step.result != "passed"}
            return rest == {(check, "not_checked") for check in unchecked}

        self._wait(passes, "a clear path")
        assert all((a.reachable, a.cause, a.fix) == (True, None, None) for a in self._last)
        return self._last[0]

    def mend(self):
        """Run what was last printed. The two differ, so one switch runs the member's, if any."""
        admins, members = self._last
        as_member = members.fix and self.lab.switch == "ovs"
        token, fix = (self.token, members.fix) if as_member else (self.lab.token, admins.fix)
        for command in fix.split(" && "):
            program, *words = shlex.split(command)
            if program == "openstack":
                auth = ["--os-auth-type=v3token", f"--os-auth-url={self.lab.url}/identity/v3"]
                self._openstack(*auth, "--os-domain-id=default", f"--os-token={token}", *words)
                continue
            assert program == "ssh"
            host = self.lab.host(words[0].removeprefix("root@"))
            if words[1:3] == ["systemctl", "restart"]:  # A lab has no systemd.
                assert (Path(__file__).parents[2] / f"etc/{words[3]}.service").exists()
                host.agent.restart()
            else:
                host.run("sh", "-c", " ".join(words[1:]))

    def _wait(self, condition, what):
        try:
            wait_for(condition, what)
        except AssertionError as error:
            raise AssertionError("\n".join([str(error), *map(_shown, self._last)])) from None


def _first(diagnosis):
    first = next((step for step in diagnosis.steps if step.result == "failed"), None)
    assert (diagnosis.cause, diagnosis.reachable) == (first and first.text, first is None)
    return first


def _shown(diagnosis):
    return "\n".join(f"{step.result} {step.check}: {step.text}" for step in diagnosis.steps)
