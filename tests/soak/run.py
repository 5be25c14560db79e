"""One soak: rounds of shuffled steps under watch, with everything checked after each round."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from random import Random

from quantum.client import Client
from quantum.errors import Unreachable
from tests.lab.gateways import MODES
from tests.soak import checks, owners
from tests.soak.actions import Actions
from tests.soak.faults import Faults
from tests.soak.watcher import Watcher
from tests.soak.world import PROJECTS, Insistent, World

_PACKET_SECONDS, _OWNER_SECONDS = 0.1, 0.5
_PAUSES = (0, 0, 0.02, 0.1, 0.4)  # So that a fault may find an agent at any point of its work.


class Soak:
    """The seed fixes the steps. How far the hosts have got at each is left to chance."""

    def __init__(self, lab, seed):
        self.steps = 0
        self.paths = {True: 0, False: 0}
        """How many were found allowed, and forbidden."""
        self.watcher = Watcher()
        self._lab, self._random = lab, Random(seed)
        self._world = World(lab.public())
        self._faults = Faults(lab, self._world, self._random, self.watcher, self._tell)
        self._cards = self._deal()
        self._watches = []
        self._over = threading.Event()

    def __enter__(self):
        lab = self._lab
        self._first = {host: checks.first_belongings(host, lab.switch) for host in lab.hosts}
        with ExitStack() as stack:

            def client(token):
                return stack.enter_context(Insistent(lab.url, token, self._faults.revive_server))

            stack.callback(setattr, lab, "api", lab.api)
            lab.api = client(lab.token)
            members = {
                project: client(
                    lab.api.create("token", role="member", project_id=project)["secret"]
                )
                for project in PROJECTS
            }
            self._actions = Actions(
                lab, self._world, self._random, self.watcher, self._faults, members, self._tell
            )
            stack.callback(self.watcher.close)
            auditor = stack.enter_context(Client(lab.url, lab.token))
            pool = stack.enter_context(ThreadPoolExecutor())
            stack.callback(self._over.set)
            self._watches = [
                pool.submit(self._watch, self.watcher.turn, _PACKET_SECONDS),
                pool.submit(self._watch, partial(owners.look, auditor, lab.hosts), _OWNER_SECONDS),
            ]
            self._actions.begin()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()
        self._heed_watches()
        assert not self.watcher.crossings, self.watcher.crossings

    def round(self):
        """The first has every kind of step. The rest are short, so that less is built over."""
        size = self._random.randint(3, 15) if self.steps else len(self._deck())
        for step in islice(self._cards, size):
            self.steps += 1
            self._faults.next_step()
            step()
            self._actions.replenish()
            time.sleep(self._random.choice(_PAUSES))
            self._heed_watches()
        self._faults.mend()
        self._tell("check that all works")
        for allowed, number in checks.all_works(self._lab, self._world).items():
            self.paths[allowed] += number
        self._actions.bury()
        assert not (crashes := checks.crashes(self._lab)), "\n".join(crashes)

    def end(self):
        self._actions.end()
        self._tell("check that nothing is left")
        checks.eventually(partial(checks.out_of_step, self._lab))
        checks.eventually(partial(checks.left_over, self._lab, self._world))
        for host, first in self._first.items():
            checks.eventually(partial(checks.changed, host, self._lab.switch, first))
        assert not (crashes := checks.crashes(self._lab)), "\n".join(crashes)

    def _deal(self):
        while True:
            deck = self._deck()
            self._random.shuffle(deck)
            yield from deck

    def _deck(self):
        lab, do, harm = self._lab, self._actions, self._faults

        def in_turn(*steps):
            return lambda: [step() for step in steps]

        deck = [
            *[do.boot, do.add_rule, do.float] * 3,
            *[do.move, do.regroup, do.attach] * 2,
            *(do.add_network, do.change_mode, do.hand_over),
            *(do.delete_network, do.delete_router, do.delete_port, do.delete_rule),
            *(partial(do.route, mode) for mode in MODES if mode != "ha"),
            in_turn(partial(do.route, "ha"), partial(harm.kill_daemon, "keepalived")),
            in_turn(do.boot, partial(harm.kill_daemon, "dnsmasq")),
            in_turn(do.boot, harm.flush_namespace),
            in_turn(harm.kill_server, do.float),
            in_turn(harm.kill_server, harm.reboot),
            *(harm.kill_agent, harm.freeze_agent, harm.flush_rules),
            *(partial(harm.cut, each) for each in (lab.management, lab.trunk, lab.public_switch)),
        ]
        if lab.switch == "ovs":
            deck += [partial(harm.kill_part, name) for name in ("ovs-vswitchd", "ovsdb-server")]
            deck.append(harm.flush_flows)
        return deck

    def _watch(self, look, seconds):
        while not self._over.wait(seconds):
            with suppress(Unreachable):  # The soak has killed the server.
                assert not (complaints := look()), "\n".join(complaints)

    def _heed_watches(self):
        for watch in self._watches:
            if watch.done():
                watch.result()

    def _tell(self, words):
        """pytest shows what a failed test has printed."""
        print(f"{time.strftime('%T')} step {self.steps}: {words}")
