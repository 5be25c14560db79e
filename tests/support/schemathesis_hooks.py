"""Hooks that schemathesis loads, in its own environment. They steer its requests at what exists.

`KNOWN` names a JSON file, which tests/compat/test_schemathesis.py writes.
"""

import itertools
import json
import os
import random
import re
from pathlib import Path

import schemathesis
from hypothesis import strategies as st

KNOWN = json.loads(Path(os.environ["KNOWN"]).read_text())
LONGEST_WAIT = 1

_UUID = re.compile(r"[0-9a-f-]{36}", re.IGNORECASE)
_chance = random.Random(KNOWN["seed"])
_serial = itertools.count()
_sent = Path("sent.jsonl").open("a", buffering=1)  # noqa: SIM115

_near = st.builds("10.0.{}.{}".format, st.integers(0, 3), st.integers(0, 255))
_addresses = _near | st.ip_addresses().map(str)
_cidrs = st.builds("{}/{}".format, _addresses, st.integers(0, 32) | st.integers(33, 128))
schemathesis.openapi.format("ip-address", _addresses)
schemathesis.openapi.format("cidr", _cidrs)
schemathesis.openapi.format("ip-prefix", _cidrs | _addresses)


@schemathesis.hook
def before_call(context, case, kwargs):
    case.path_parameters = _in_path(case)
    if _chance.random() < 0.7:
        for name in ("If-Match", "Idempotency-Key"):
            case.headers.pop(name, None)
        case.body = _thinned(case.body, KNOWN["bodies"].get(case.operation.label))
    case.body = _steered(case.body, case.path_parameters)
    query = _steered(case.query or {}, {})
    if isinstance(query, dict) and "timeout" in [each.name for each in case.operation.query]:
        query.setdefault("timeout", LONGEST_WAIT)
    case.query = query


@schemathesis.hook
def after_call(context, case, response):
    print(json.dumps([case.operation.label, response.status_code]), file=_sent)


def _in_path(case):
    """Mostly real names. A DELETE gets only spare ones, and nothing gets the run's own token."""
    given = dict(case.path_parameters or {})
    collection, *_ = case.path.removeprefix("/v2.0/").split("/")
    whole = case.method == "DELETE" and case.path.count("/") == 3
    for name, value in given.items():
        real = KNOWN["spare" if whole else "kept"].get(collection, [])
        if not case.path.startswith(f"/v2.0/{collection}/{{{name}}}") or not real:
            real = KNOWN["values"].get(name, [])
        exists = _UUID.fullmatch(str(value)) or value in KNOWN["kept"].get(collection, [])
        if real and (exists or _chance.random() < 0.85):
            given[name] = _chance.choice(real)
    return given


def _thinned(body, good):
    """A body that is good but for a few generated fields gets further than one made of them."""
    if not isinstance(body, dict):
        return body
    good = json.loads(json.dumps(good or {}).replace("#", str(next(_serial) % 250)))
    model = good or body
    if len(model) == 1 and isinstance(*model.values(), dict):
        (name,) = model
        return {name: _thinned(body.get(name, {}), good.get(name))}
    few = min(len(body), _chance.randint(0 if good else 1, 2))
    return good | dict(_chance.sample(list(body.items()), few))


def _steered(value, path, key=""):
    if isinstance(value, dict):
        return {key: _steered(each, path, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_steered(each, path, key) for each in value]
    if key == "url" and isinstance(value, str):
        # The server would connect to it. Only text with no scheme, which it refuses, goes as it is.
        return KNOWN["receiver"] if ":" in value or _chance.random() < 0.7 else value
    if key in ("timeout", "wait"):
        return _brief(value)
    if key == "name" and "host" in path and isinstance(value, str):
        return path["host"]
    if key in KNOWN["values"] and isinstance(value, str) and _chance.random() < 0.85:
        return _chance.choice(KNOWN["values"][key])
    return value


def _brief(seconds):
    try:
        return LONGEST_WAIT if LONGEST_WAIT < float(seconds) <= 600 else seconds
    except (TypeError, ValueError, OverflowError):
        return seconds
