import pytest

from quantum.config import Config
from quantum.core.webhooks.messages import signature
from quantum.core.webhooks.settings import WebhookSettings
from quantum.errors import ConfigError


def settings(text):
    return Config(f"[webhooks]\n{text}").section("webhooks", WebhookSettings)


def test_the_signature_is_that_of_standard_webhooks_own_example():
    key, id = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "msg_p5jXN8AQM9LWM0D4loKWxJek"
    signed = signature(key, id, 1614265330, b'{"test": 2432232314}')
    assert signed == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


NEAR = "127.0.0.1 ::1 ::ffff:127.0.0.1 0.0.0.0 0.0.0.1 :: 169.254.1.1 fe80::1 224.0.0.1 ff02::1"
INSIDE = "10.0.0.1 100.64.0.1 fd00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::a00:1"


@pytest.mark.parametrize(
    ("ranges", "allowed", "refused"),
    [
        ("", "", f"{NEAR} {INSIDE} 8.8.8.8"),
        ("public", "8.8.8.8 2600::1", f"{NEAR} {INSIDE} 255.255.255.255"),
        ("0.0.0.0/0, ::/0", "8.8.8.8 10.0.0.1 fd00::1", NEAR),
        ("::/0", "fd00::1", "10.0.0.1 ::ffff:10.0.0.1"),
        ("10.0.0.0/24, 127.0.0.0/8, ::1", "10.0.0.255 127.0.0.2 ::1", "10.0.1.0 0.0.0.0"),
    ],
)
def test_which_addresses_are_allowed(ranges, allowed, refused):
    check = settings(f"allowed_addresses = {ranges}").allowed
    assert list(map(check, allowed.split())) == allowed.split()
    assert list(filter(check, refused.split())) == []


def test_a_mapped_address_is_used_as_ipv4():
    assert settings("allowed_addresses = 10.0.0.0/8").allowed("::ffff:10.0.0.1") == "10.0.0.1"


@pytest.mark.parametrize(
    "line",
    [
        "allowed_addresses = example.org",
        "allowed_addresses = 10.0.0.5/8",
        "allowed_addresses = ::ffff:10.0.0.0/104",
        "allowed_ports = 0",
        "timeout_seconds = 0",
        "give_up_seconds = -1",
        "max_per_project = 0",
    ],
)
def test_a_bad_setting_is_refused_by_name(line):
    with pytest.raises(ConfigError, match=line.split()[0]):
        settings(line)
