"""The status page, in headless Chromium, with markup in every name and text.

The API takes none in the names of hosts, or of projects that have tokens.
"""

from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.browser import Page, chromium
from tests.support.protocol import linux_host, report, said, watch
from tests.support.routing import new_floating, new_router, public
from tests.support.servers import Cloud
from tests.support.waiting import wait_for

HOST, CROWD = "host-one", 30


def marked(word):
    return f"{word}\"'><img src=x onerror=alert(1)><marquee>&amp;</marquee></script>"


BACK = marked("back").ljust(255, "W")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("page"), "[server]\nagent_down_seconds = 3600\n") as cloud:
        linux_host(cloud, HOST)
        cloud.host("host-two")
        project = "blue"
        api = cloud.client(project)
        outside = public(cloud, name=marked("outside"))
        front = cloud.network("10.1.0.0/29", client=api, name=marked("front"))
        back = cloud.network("10.2.0.0/24", client=api, name=BACK)
        new_router(api, outside, front, back, name=marked("router"))
        own = {"project_id": project, "device_id": marked("instance")}
        web = cloud.port(front, HOST, name=marked("web"), **own)
        new_floating(api, outside, web)
        api.create("port", network_id=front["id"], name=marked("off"), admin_state_up=False)
        crowd = [{"network_id": back["id"], "name": f"guest{n:02}"} for n in range(CROWD)]
        api.request("POST", "/ports", {"ports": crowd}, reply=dict)
        other = {"project_id": marked("project")}
        cidrs = (f"10.3.{n}.0/24" for n in range(10))
        theirs = cloud.network(*cidrs, subnet=other, name="theirs", **other)
        cloud.port(theirs, name="foreign", **other)
        (bound,) = (port for port in watch(cloud, HOST).ports if port.id == web["id"])
        stray = {"device": "tap0", "mac_address": "02:00:00:00:00:01", "reason": marked("stray")}
        ports = said(bound, False, marked("reason"))
        report(cloud, HOST, ports=ports, problems=[marked("problem")], strays=[stray])
        yield SimpleNamespace(cloud=cloud, project=project)


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(world, browser):
    page = Page(browser, world.cloud.api.url)
    yield page
    assert page.run("return document.querySelectorAll('marquee, [onerror]').length") == 0
    assert page.complaints() == []


def test_an_admin_sees_everything_and_markup_stays_text(world, page):
    token = world.cloud.admin_token
    page.sign_in(f" {token} ")
    for selector, words in {
        ".node.outside h3": ["outside"],
        ".node.router h3": ["router"],
        ".network header": ["front", "back", "project"],
        ".guest.bad": ["web"],
        "#project": ["project"],
        "#hosts": ["problem", "stray"],
        "#subnets": ["front", "project"],
        "#ports": ["web", "instance", "reason", "front", "project"],
    }.items():
        for word in words:
            page.see(selector, marked(word))
    page.see("#attention", "1 port is down.")
    assert "4 of 3,995" in page.see("#ranges tr", "VLAN 100")
    page.find("#subnets-filter").send_keys("FRONT")
    page.see_just("#subnets td strong", ["10.1.0.0/29", "60%"])  # Two guests and DHCP.
    assert page.find("#subnets .meter div").size["width"] == pytest.approx(
        0.6 * page.find("#subnets .meter").size["width"], abs=2
    )

    # Each wire runs from one box's right edge to another's left.
    joins = page.run(
        """
        const origin = document.querySelector("#picture").getBoundingClientRect();
        const at = ({x, y}, side) => [...document.querySelectorAll(".node, .network > header")]
          .find((each) => {
            const box = each.getBoundingClientRect();
            return Math.abs(box[side] - origin.x - x) < 1
              && box.top <= origin.y + y && origin.y + y <= box.bottom;
          })?.textContent.split('"')[0];
        return [...document.querySelectorAll(".wires path")].map((wire) => [
          at(wire.getPointAtLength(0), "right"), at(wire.getPointAtLength(1e6), "left")]);
        """
    )
    assert sorted(joins) == [["outside", "router"], ["router", "back"], ["router", "front"]]

    for width in (400, 1280):
        page.resize(width)
        assert page.run(f"return document.documentElement.scrollWidth <= {width}")

    shades = set()
    for scheme in ("dark", "light"):
        page.prefer(scheme)
        shades.add(page.find("body").value_of_css_property("background-color"))
    assert len(shades) == 2

    page.click("#project option", marked("project"))
    page.see_just(".network h3", ["theirs"])
    page.click("#project option", world.project)
    page.see_just(".network h3", [marked("front"), BACK])
    urls = page.run("return [location.href, ...performance.getEntries().map(each => each.name)]")
    fetched = [url for url in urls if "//" in url]
    assert any("/v2.0/status/ports" in url for url in fetched)
    assert all(url.startswith(world.cloud.api.url) and token not in url for url in fetched)
    assert page.run("return document.cookie + localStorage.length") == "0"


def test_any_port_can_be_found_and_asked_about(world, page):
    page.sign_in(world.cloud.admin_token)
    page.click(".guest.more", f"{CROWD - 11} more")
    page.see("#narrowed", marked("back"))
    page.see("#ports-pages", f"25 of {CROWD}")
    page.click("#ports-pages button:last-child")
    page.see_just("#ports td strong", [f"guest{n}" for n in range(25, CROWD)])
    page.click("#hosts button", "1")
    page.see_just("#ports td strong", [marked("web")])
    page.click("#narrowed")
    page.find("#search").send_keys("off\"'><img")
    page.see_just("#ports td strong", [marked("off")])

    page.click("#ports button", "Why?")
    page.see("#why-title", marked("off"))
    page.see(".verdict.bad h3", "<img src=x")
    assert page.see(".verdict pre").startswith("openstack port set --enable")
    page.see(".steps .badge.bad", "failed")
    page.click("#why-protocol option", "UDP")
    page.find("#why-source").send_keys("guest07\n")
    assert "UDP port 22" in page.see(".question", "guest07")
    page.find("#why-source").send_keys("<marquee>\n")
    page.see(".verdict.warn", "guest07<marquee>")
    assert ["404" in each for each in page.complaints()] == [True]


def test_a_member_sees_only_their_project(world, page):
    page.driver.get(page.driver.current_url + "#project=other")  # As if from an admin's link.
    page.sign_in(world.cloud.token(world.project, "reader"))
    page.see_just(".network h3", [marked("front"), BACK])
    page.see("#ports", marked("web"))
    assert page.texts("h2") == ["Needs attention", "Networks", "Subnets", "Ports"]
    for word in (HOST, "theirs", "foreign", "VLAN 1", 'reason"'):
        assert word not in page.find("body").get_property("textContent")
    assert {"403" in each for each in page.complaints()} == {True}

    page.click("#sign-out")
    page.see("#sign-in")
    assert (page.run("return sessionStorage.length"), page.texts(".guest")) == (0, [])


def test_it_follows_changes_and_says_when_it_cannot(world, page):
    cloud = world.cloud
    made = cloud.api.create("token", project_id="newcomer", role="member")
    page.sign_in("wrong").see("#refusal", "token")
    page.sign_in(made["secret"]).see("#picture", "no networks")
    cloud.api.create("network", project_id="newcomer", name="first")
    wait_for(lambda: page.texts(".network h3"), "the page's own timer", seconds=90)
    with cloud.stopped():
        page.refresh()
        page.see("#stale", "does not answer")
        assert page.texts(".old .network h3") == ["first"]
    page.refresh()
    page.see_just("#stale, .old", [])
    cloud.api.delete("token", made["id"])
    page.refresh()
    page.see("#refusal", "token")
    assert page.texts(".network") == []
    assert all("Failed to load resource" in each for each in page.complaints())


def test_the_policy_stops_what_the_page_never_does(world, page):
    with build_opener(ProxyHandler({})).open(f"{world.cloud.api.url}/status") as reply:
        policy = reply.headers["content-security-policy"]
    sources = {word for part in policy.split("; ") for word in part.split()[1:]}
    assert (policy.split("; ")[0], sources) == (
        "default-src 'none'",
        {"'none'", "'self'", "'script'"},
    )
    refused = "try { document.body.innerHTML = '<b>' } catch (error) { return error.name }"
    assert page.run(refused) == "TypeError"
    assert "TrustedHTML" in wait_for(page.complaints)[0]
    assert world.cloud.http("GET", "/status/__init__.py").status == 404
