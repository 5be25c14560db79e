"""`quantum doctor` for an agent of Xen hosts, which looks at no device: TLS, and the hypervisor."""

from datetime import datetime, timedelta

import pytest

from quantum import certificates
from tests.support.doctor import Said, invoke
from tests.support.servers import Cloud


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secure")
    write_pair(folder, days=365)
    with Cloud(folder) as cloud:
        yield cloud


def write_pair(folder, days):
    for name, pem in zip(("crt", "key"), certificates.create(["127.0.0.1"], days), strict=True):
        (folder / f"server.{name}").write_bytes(pem)


@pytest.fixture
def check(secure, xen, tmp_path):
    token = secure.token(role="agent", hosts=["xen1", "xen2"])

    def run(url=secure.api.url, trust=secure.folder / "server.crt", **section):
        (path := tmp_path / "agent.conf").write_text(
            f"[agent]\nserver = {url}\ntoken = {token}\nca_certificate = {trust}\n"
            f"hypervisor = xenapi\nstate_dir = state\n{xen.config(**section)}"
        )
        result = invoke(f"--config={path}")
        return Said(result.output, result.exit_code)

    return run


def test_it_asks_the_hypervisor_about_each_of_the_tokens_hosts(check):
    said = check()
    assert not said.all("failed"), said.output
    said.has("passed", "hypervisor", "xen2 shows 0 NIC")
    refused = check(password="not the password")
    assert [name for name, _ in refused.all("failed")] == ["hypervisor"] * 2
    assert "not the password" not in refused.output


def test_each_fault_of_a_certificate_has_its_own_mend(secure, check, tmp_path, monkeypatch):
    def serve(days):
        """As if the server had been running since it was given this one."""
        write_pair(tmp_path, days)
        tls = secure._serving._server.config.ssl
        tls.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
        return check(trust=tmp_path / "server.crt")

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=3)

    check().has("passed", "certificate", "good until")
    check(trust="").fails("server", "ca_certificate")
    check(url=secure.api.url.replace("127.0.0.1", "localhost")).fails("server", "Use a name that")
    check(url=secure.api.url.replace("https", "http")).fails("server", "No answer")
    serve(days=5).has("warning", "certificate", "`quantum cert create --replace NAME`")
    serve(days=-0.5).fails("server", "`quantum cert create --replace NAME`")
    monkeypatch.setattr(certificates, "datetime", Later)
    serve(days=5).fails("server", "this machine's clock")
