import re
import socket
import ssl
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from quantum import certificates
from quantum.errors import OverQuota
from tests.support.receivers import Receiver, no_content
from tests.support.servers import Cloud, ServerProcess, call
from tests.support.statements import statements
from tests.support.waiting import wait_for

ALLOW = "[webhooks]\nallowed_addresses = 127.0.0.1\n"


@pytest.fixture
def config():
    return ALLOW


@pytest.fixture(scope="module")
def common(tmp_path_factory, new_store):
    with Cloud(tmp_path_factory.mktemp("common"), new_store() + ALLOW) as cloud:
        yield cloud


@pytest.fixture
def member(common):
    return common.client(uuid.uuid4().hex)


@pytest.fixture
def receiver():
    with ExitStack() as stack:
        yield lambda *how, **more: stack.enter_context(closing(Receiver(*how, **more)))


def failure(client, hook):
    return wait_for(lambda: client.get("webhook", hook["id"])["status_reason"], "a failure")


def saying(text):
    return lambda handler: handler.wfile.write(text.encode())


def test_a_project_hears_its_own_events_as_it_may_read_them(common, member, receiver):
    common.host("secret-host")
    member.create("network", name="before")
    everything, addresses = receiver().listen(), receiver().listen()
    project = member.create("webhook", url=f"{everything.url}in?a=%20")["project_id"]
    events = ["port.address_allocated", "network.*"]
    common.api.create("webhook", url=addresses.url, events=events, project_id=project)

    theirs = common.network("10.1.0.0/24", name="theirs", shared=True)
    common.port(theirs, name="theirs", **{"binding:profile": {"project_id": project}})
    network = common.network("10.0.0.0/24", client=member, name="n", subnet={"name": "s"})
    port = member.create("port", network_id=network["id"], name="p", ip_allocation="deferred")
    wanted = [{"subnet_id": network["subnets"][0], "ip_address": "10.0.0.2"}]
    common.api.update("port", port["id"], {"binding:host_id": "secret-host"})
    port = member.get("port", port["id"])
    member.delete("port", port["id"])
    member.update("network", network["id"], name="last")

    assert everything.until("network.updated", "last") == [
        ("network.created", "n"),
        ("subnet.created", "s"),
        ("network.updated", "n"),
        ("security_group.created", "default"),
        *[("security_group_rule.created", "")] * 4,
        ("port.created", "p"),
        ("port.updated", "p"),
        ("port.address_allocated", "p"),
        ("port.deleted", "p"),
        ("network.updated", "last"),
    ]
    assert [kind for kind, _ in addresses.until("network.updated", "last")] == [
        "network.created",
        "network.updated",
        "port.address_allocated",
        "network.updated",
    ]
    del port["dns_assignment"]
    assert addresses.heard[2].event["data"] == {"port": port, "addresses": wanted}
    assert addresses.heard[1].event["data"] == {"network": network}
    heard = everything.heard + addresses.heard
    assert not [each for each in heard if re.search(rb"secret-host|provider:", each.body)]
    assert len({each.headers["webhook-id"] for each in heard}) == len(heard)
    assert everything.heard[0].path == "/in?a=%20"


def test_a_webhook_is_its_projects_and_its_secret_is_shown_once(common, member, receiver):
    hook = member.create("webhook", url=receiver().url)
    assert hook["secret"].startswith("whsec_")
    assert member.list("webhook") == [{**hook, "secret": None}]
    assert common.api.get("webhook", hook["id"])["secret"] is None
    assert member.update("webhook", hook["id"], name="x")["secret"] is None
    path = f"/v2.0/webhooks/{hook['id']}"
    stranger, reader = common.token("stranger"), common.token(hook["project_id"], "reader")
    compute = common.token(role="compute", hosts=["host1"])
    for method, end in [("GET", ""), ("DELETE", ""), ("PUT", "/resume")]:
        assert common.http(method, path + end, token=stranger).error == (404, "WebhookNotFound")
        assert common.http(method, path + end, token=compute).status == 403
    assert common.http("PUT", f"{path}/resume", token=reader).status == 403
    for query in ("signing_key=x", "secret=x", "sort_key=secret&sort_dir=asc"):
        assert common.http("GET", f"/v2.0/webhooks?{query}").status == 400


def test_bad_subscriptions_are_refused(common, member, receiver):
    good = receiver().url
    urls = [
        *("", 7, "127.0.0.1", "ftp://127.0.0.1/", "http://", "http://a:b@127.0.0.1/"),
        *(f"{good}a b", f"{good}\r\nx: y", f"{good}\n", f"{good}é", f"{good}#x", good + "x" * 2000),
        *("http://127.0.0.1:0/", "http://127.0.0.1:65536/", "http://[::1/", "http://[1]/"),
        *("http://127.0.0.2/", "http://[::1]/", "http://[::ffff:127.0.0.2]/"),
    ]
    hook = member.create("webhook", url=good)
    for fields in [*({"url": url} for url in urls), {"url": good, "events": ["port.exploded"]}]:
        assert common.http("POST", "/v2.0/webhooks", {"webhook": fields}).status == 400, fields
        answer = common.http("PUT", f"/v2.0/webhooks/{hook['id']}", {"webhook": fields})
        assert answer.status == 400, fields

    def subscribe(_):
        with pytest.raises(OverQuota, match="max_per_project"):
            [member.create("webhook", url=good) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(subscribe, range(4)))
    assert len(member.list("webhook")) == 10


def test_a_receiver_that_was_down_across_a_restart_gets_everything_in_order(cloud, receiver):
    down = receiver()
    hook = cloud.api.create("webhook", url=down.url)
    names = [str(number) for number in range(70)]
    cloud.api.request("POST", "/networks", {"networks": [{"name": n} for n in names]}, reply=object)
    assert "refused" in failure(cloud.api, hook)
    before = cloud.api.get("webhook", hook["id"])
    cloud.restart()
    cloud.api.create("network", name="last")
    wait_for(lambda: cloud.api.get("webhook", hook["id"])["failures"] > before["failures"])
    assert cloud.api.get("webhook", hook["id"])["failing_since"] == before["failing_since"]
    down.listen()
    assert [name for _, name in down.until("network.created", "last")] == [*names, "last"]
    assert cloud.api.get("webhook", hook["id"]) == {**hook, "secret": None}


@pytest.mark.parametrize("config", [ALLOW + "give_up_seconds = 0.5\n"], ids=[""])
def test_past_the_limit_it_fails_and_can_be_resumed(cloud, receiver):
    broken = receiver(saying("HTTP/1.1 500 Oh\r\n\r\n")).listen()
    hook = cloud.api.create("webhook", url=broken.url)
    cloud.api.create("network", name="first")
    (failed,) = wait_for(lambda: cloud.api.list("webhook", status="FAILED"))
    assert (failed["status_reason"], failed["retry_at"]) == ("The receiver answered 500.", None)
    assert 2 <= failed["failures"] == len(broken.heard) <= 3
    assert len({(each.headers["webhook-id"], each.body) for each in broken.heard}) == 1

    broken.answer, broken.heard, witness = no_content, [], receiver().listen()
    cloud.api.create("webhook", url=witness.url)
    cloud.api.create("network", name="second")
    witness.until("network.created", "second")
    assert broken.heard == []
    cloud.api.request("PUT", f"/webhooks/{hook['id']}/resume", reply=object)
    assert [name for _, name in broken.until("network.created", "second")] == ["first", "second"]

    cloud.api.delete("webhook", hook["id"])
    cloud.api.create("network", name="third")
    witness.until("network.created", "third")
    assert len(broken.heard) == 2


def test_two_servers_deliver_once_and_one_takes_over(tmp_path, new_store, receiver):
    config, hearing = new_store(), receiver().listen()
    if "database" not in config:
        config += f"database = sqlite:///{tmp_path}/shared.db\n"
    with ServerProcess(tmp_path / "first", config + ALLOW) as first:
        first.api.create("webhook", url=hearing.url)
        first.api.create("network", name="0")
        hearing.until("network.created", "0")
        with Cloud(tmp_path / "second", config + ALLOW) as second:
            for number, server in enumerate([first, second] * 4, 1):
                server.api.create("network", name=str(number))
            hearing.until("network.created", "8")
            hearing.answer = lambda handler: hearing.closed.wait()
            second.api.create("network", name="9")
            hearing.until("network.created", "9")
            hearing.answer = no_content
            first.kill()
            second.api.create("network", name="last")
            names = [name for _, name in hearing.until("network.created", "last")]
    assert names == [*"01234567899", "last"]


@pytest.mark.parametrize("config", [ALLOW + "timeout_seconds = 60\n"], ids=[""])
def test_stuck_receivers_and_names_delay_no_one_and_hold_few_threads(cloud, receiver, monkeypatch):
    stuck, quick = receiver(lambda handler: stuck.closed.wait()).listen(), receiver().listen()
    asked, resolve = [], socket.getaddrinfo

    def slowly(name, *more, **options):
        if name != "slow.test":
            return resolve(name, *more, **options)
        asked.append(name)
        stuck.closed.wait()
        return []

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    for project, url in enumerate([stuck.url] * 4 + ["http://slow.test/"]):
        hooks = {"webhooks": [{"url": url, "project_id": str(project)}] * 10}
        cloud.api.request("POST", "/webhooks", hooks, reply=object)
        cloud.api.create("network", project_id=str(project))
    wait_for(lambda: len(stuck.heard) == 40 and len(asked) == 2)
    cloud.api.create("webhook", url=f"http://localhost:{quick.port}")
    cloud.api.create("network", name="quick")
    quick.until("network.created", "quick")
    assert len(asked) == 2
    assert {hook["failures"] for hook in cloud.api.list("webhook")} == {0}


@pytest.mark.parametrize("config", [ALLOW + "timeout_seconds = 1\n"], ids=[""])
def test_only_a_prompt_2xx_from_an_allowed_address_counts(cloud, receiver, monkeypatch):
    def without_end(start, more, pause):
        def answer(handler):
            handler.wfile.write(start)
            while not elsewhere.closed.wait(pause):
                handler.wfile.write(more)

        return receiver(answer).listen().url

    elsewhere, forbidden = receiver().listen(), receiver(address="127.0.0.2").listen()
    moved = receiver(saying(f"HTTP/1.1 307 Go\r\nlocation: {elsewhere.url}\r\n\r\n")).listen()
    direct = receiver(saying("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\n")).listen()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, elsewhere.url)
    names = {
        "inside.test": iter(lambda: "127.0.0.2", None),
        "mapped.test": iter(lambda: "::ffff:127.0.0.2", None),
        "fickle.test": iter(["127.0.0.1", *["127.0.0.2"] * 100]),
    }
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda name, *more, **options: resolve(
            next(names[name]) if name in names else name, *more, **options
        ),
    )
    reasons = {
        moved.url: "Redirects are not followed",
        f"http://inside.test:{forbidden.port}/": "allowed_addresses",
        f"http://mapped.test:{forbidden.port}/": "allowed_addresses",
        receiver(saying("SSH-2.0-secret\r\n\r\n")).listen().url: "no HTTP answer",
        without_end(b"HTTP/1.1 200 OK\r\n", b"a: b\r\n" * 1000, 0.001): "no HTTP answer",
        without_end(b"", b"HTTP/1.1 102 Soon\r\n\r\n", 0.001): "no HTTP answer",
        without_end(b"HTTP/1.1 200 OK\r\n", b"a", 0.1): "within 1 s",
    }
    hooks = {url: cloud.api.create("webhook", url=url) for url in reasons}
    fine = [
        cloud.api.create("webhook", url=url)
        for url in (
            without_end(b"HTTP/1.1 200 OK\r\n\r\n", b"a" * 1000, 0.001),
            f"http://fickle.test:{direct.port}/",
        )
    ]
    cloud.api.create("network")
    for url, reason in reasons.items():
        assert reason in failure(cloud.api, hooks[url])
    assert [cloud.api.get("webhook", hook["id"])["failures"] for hook in fine] == [0, 0]
    assert (len(direct.heard), elsewhere.heard, forbidden.heard) == (1, [], [])


def test_tls_is_verified_and_the_operator_has_the_last_word(tmp_path, receiver):
    def secure(name):
        (tmp_path / name).write_bytes(b"".join(certificates.create(["localhost"], 1)))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / name)
        return receiver(tls=context).listen()

    trusted, stranger = secure("trusted"), secure("stranger")
    ports = f"allowed_ports = {trusted.port}, {stranger.port}\n"
    with Cloud(tmp_path / "state", f"{ALLOW}{ports}ca_certificate = {tmp_path}/trusted") as cloud:
        good, misnamed, unknown = (
            cloud.api.create("webhook", url=url)
            for url in (
                f"https://localhost:{trusted.port}",
                trusted.url,
                f"https://localhost:{stranger.port}",
            )
        )
        body = {"webhook": {"url": receiver().url}}
        assert "port is not allowed" in cloud.http("POST", "/v2.0/webhooks", body).message
        cloud.api.create("network", name="n")
        assert "mismatch" in failure(cloud.api, misnamed)
        assert "not trusted" in failure(cloud.api, unknown)
        assert (len(trusted.until("network.created", "n")), stranger.heard) == (1, [])

        cloud.api.update("webhook", unknown["id"], url=good["url"])
        wait_for(lambda: len(trusted.heard) == 2, "the event that was waiting")

        cloud.config = ""
        cloud.restart()
        cloud.api.create("network")
        assert "allowed_addresses" in failure(cloud.api, good)
        assert cloud.http("POST", "/v2.0/webhooks", body).error == (403, "PolicyNotAuthorized")


def test_others_changes_cost_a_subscription_no_writes(cloud, receiver):
    hearing, mine = receiver().listen(), cloud.client("mine")
    mine.create("webhook", url=hearing.url)

    with statements(lambda each: each.startswith("UPDATE webhooks")) as writes:
        network = cloud.network()
        for _ in range(10):
            ports = {"ports": [{"network_id": network["id"]}] * 60}
            cloud.api.request("POST", "/ports", ports, reply=object)
        wait_for(lambda: writes, "the idle position to be stored")
        assert len(writes) == 1
    cloud.restart()
    cloud.client("mine").create("network", name="n")
    assert hearing.until("network.created", "n") == [("network.created", "n")]


def test_a_server_with_webhooks_off_runs_nothing_for_them(tmp_path):
    before = set(threading.enumerate())
    with Cloud(tmp_path / "state"):
        assert not [each for each in set(threading.enumerate()) - before if "webhook" in each.name]


def test_the_pages_receiver_takes_only_what_is_signed(common, member):
    page = (Path(__file__).parents[2] / "docs/webhooks.md").read_text()
    script = re.search(r"```python\n(import .*?)```", page, re.DOTALL)[1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hook = member.create("webhook", url=f"http://127.0.0.1:{port}")
    command = [sys.executable, "-c", script, "127.0.0.1", str(port)]
    with subprocess.Popen(command, env={"SECRET": hook["secret"]}, stdout=subprocess.PIPE) as child:
        try:
            member.create("network")
            assert child.stdout.readline() == b"network.created\n"
            assert call(hook["url"], "", "POST", "/", {"type": "unsigned"}).status == 401
        finally:
            child.kill()
            member.delete("webhook", hook["id"])


def test_routers_and_floating_ips_are_shown_as_the_api_shows_them(common, member, receiver):
    hearing = receiver().listen()
    public = common.network("203.0.113.0/24", **{"router:external": True})
    hook = member.create("webhook", url=hearing.url, events=["router.*", "floatingip.created"])
    router = member.create("router")
    floating = member.create("floatingip", floating_network_id=public["id"])
    wait_for(lambda: any("floatingip" in each.event["data"] for each in hearing.heard))
    member.delete("webhook", hook["id"])
    del router["source_addresses"], floating["port_details"]
    assert [each.event["data"] for each in hearing.heard[-2:]] == [
        {"router": router},
        {"floatingip": floating},
    ]
