import socket
import threading
from http.client import HTTPResponse

import pytest

from quantum.client import Client
from quantum.errors import ConfigError, Conflict, NetworkNotFound, Unreachable
from tests.support.servers import Cloud


def answered_with(reply):
    """What a client makes of one scripted reply."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(reply)

        threading.Thread(target=serve).start()
        with Client(f"http://127.0.0.1:{server.getsockname()[1]}", "t") as client:
            return client.list("port")


def http(status, body, length=None):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, length or len(body), body)


@pytest.mark.parametrize(
    "reply",
    [b"", http(200, b'{"ports": []}', 99), http(200, b"<html>"), http(200, b""), http(200, b"{}")],
)
def test_half_an_answer_is_never_an_empty_one(reply):
    with pytest.raises(Unreachable):
        answered_with(reply)


def test_no_answer_is_left_to_a_finalizer_which_would_drop_a_ctrl_c(tmp_path, monkeypatch):
    answers, begin = [], HTTPResponse.begin

    def noting(answer):
        answers.append(answer)
        begin(answer)

    with Cloud(tmp_path) as cloud, Client(cloud.api.url, cloud.admin_token) as client:
        monkeypatch.setattr(HTTPResponse, "begin", noting)
        client.list("port")
        assert [answer.closed for answer in answers] == [True]


def test_an_error_that_it_does_not_know_keeps_its_family_type_and_words():
    with pytest.raises(Conflict, match="racks are full") as caught:
        answered_with(http(409, b'{"NeutronError": {"type": "New", "message": "racks are full"}}'))
    assert (caught.value.type, caught.value.status) == ("New", 409)
    assert (Conflict("").type, NetworkNotFound("").type) == ("Conflict", "NetworkNotFound")


@pytest.mark.parametrize(
    ("url", "token"), [("localhost:9696", "t"), ("http://h:port", "t"), ("http://h", "a\r\nX: b")]
)
def test_a_bad_url_or_token_is_refused_before_anything_is_sent(url, token):
    with pytest.raises(ConfigError):
        Client(url, token)


def test_it_takes_a_versioned_url_quotes_ids_and_outlives_a_restart(tmp_path):
    with Cloud(tmp_path) as cloud, Client(f"{cloud.api.url}/v2.0/", cloud.admin_token) as client:
        network = client.create("network")
        with pytest.raises(NetworkNotFound):
            client.get("network", f"{network['id']}?fields=id")
        cloud.restart()
        assert client.list("network") == [network]
