import time


def wait_for(condition, what="the condition", seconds=30):
    """Return the first true value of `condition()`, or fail naming `what`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value
