"""Seeded fuzzing. QUANTUM_FUZZ=N tries N times as many inputs, and new ones each time."""

import os
import signal
from contextlib import contextmanager, suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

_TIMES = int(os.getenv("QUANTUM_FUZZ", "0"))
_CPU_SECONDS = 20  # Thousands of times what any needs. Waiting for a busy machine does not count.

AWKWARD = (
    *"\0\t\n\r \"'#%,-./:;=@[\\]{}~*?&+<>\x7f\x85\xa0\xb2\u0130\u0663\u2028\ufeff\uffff\U0001f600",
    *("", "0", "-1", "1e999", "nan", "65536", "9" * 20, "9" * 5000, "%00", "%ff", "::", "//", ".."),
    *("x" * 300, " " * 3000, "a." * 200, "[" * 3000, "~nobody-at-all/", "null", "{}", "[]"),
)
_AWKWARD_BYTES = (
    *(each.encode() for each in AWKWARD),
    *(b"\xff", b"\xc3", b"\xff" * 4, bytes(2), bytes(4), b"\\ud800", b'"x":' + b"[" * 50_000),
)


def fuzz(*strategies, examples=60, **named):
    chosen = settings(
        max_examples=examples * max(_TIMES, 1),
        derandomize=not _TIMES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(given(*strategies, **named)(test))


def mutated(*samples):
    """These texts, or these bytes, with up to three spans replaced. Pure noise gets nowhere."""
    is_text = isinstance(samples[0], str)
    noise = st.text(max_size=8) if is_text else st.binary(max_size=8)
    pieces = st.sampled_from(AWKWARD if is_text else _AWKWARD_BYTES) | noise
    spans = st.sampled_from([None, 0, 1, 4, 1 << 20])  # None is the piece's own length.
    places = st.sampled_from(range(max(map(len, samples)) + 1))
    return st.builds(
        _edited, st.sampled_from(samples), st.lists(st.tuples(places, spans, pieces), max_size=3)
    )


def _edited(sample, edits):
    for place, span, piece in edits:
        start = place % (len(sample) + 1)
        sample = sample[:start] + piece + sample[start + (len(piece) if span is None else span) :]
    return sample


@contextmanager
def only(*stated):
    """What is inside must end soon, and raise nothing but these."""

    def overdue(*_):
        raise AssertionError(f"it has run for {_CPU_SECONDS} CPU seconds")

    before = signal.signal(signal.SIGVTALRM, overdue)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        with suppress(*stated):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
