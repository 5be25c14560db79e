"""The status page on a cloud of 10,000 ports: `python -m benchmarks.status`.

It needs what the tests need, for Chromium.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from quantum.testing import Sandbox
from tests.support.browser import Page, chromium
from tests.support.quotas import roomy

HOSTS, PROJECTS, RUNS = 50, 20, 5
SIZES = [5000, *[50] * 100]
"""The ports of each network."""


def populate(cloud: Sandbox) -> None:
    hosts = [cloud.host(f"host{n}") for n in range(HOSTS)]
    api, made = cloud.api, 0
    for n, size in enumerate(SIZES):
        owner = {"project_id": f"project{n % PROJECTS}"}
        network = api.create("network", owner, name=f"net{n}")["id"]
        cidr = f"10.{n}.0.0/{32 - size.bit_length()}"
        api.create("subnet", owner, network_id=network, cidr=cidr, ip_version=4)
        common = {**owner, "network_id": network}
        for _ in range(size // 50):
            ports = [
                {**common, "name": f"guest{k}", "binding:host_id": f"host{k % HOSTS}"}
                for k in range(made, made + 50)
            ]
            api.request("POST", "/ports", {"ports": ports}, reply=dict)
            made += 50
    for host in hosts[1:]:  # One host's ports stay down.
        host.sync()


def measure(page: Any, cloud: Sandbox) -> None:
    def load() -> None:
        page.driver.refresh()
        page.see(".guest")
        page.see("#ports th", "10,000 ports")

    def search() -> None:
        page.find("#search").send_keys("guest9876")
        page.see_just("#ports td strong", ["guest9876"])

    def turn() -> None:
        page.click("#ports-pages button:last-child")
        page.see("#ports-pages", "26")

    def ask(path: str) -> None:
        cloud.api.request("GET", path, reply=dict)

    page.sign_in((cloud.folder / "admin.token").read_text().strip()).see(".guest")
    steps: dict[str, Callable[[], None]] = {"load": load, "next page": turn, "search": search}
    steps |= {f"GET {p}": partial(ask, p) for p in ("/status", "/status/picture", "/status/ports")}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(RUNS):
        for name, step in steps.items():
            began = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - began)
    for name, seconds in times.items():
        print(f"{name:<22}{1000 * statistics.median(seconds):6.0f} ms")


def main() -> None:
    config = roomy("[server]\nagent_down_seconds = 3600\n")
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder), config) as cloud:
        populate(cloud)
        with chromium() as driver:
            measure(Page(driver, cloud.api.url), cloud)


if __name__ == "__main__":
    main()
