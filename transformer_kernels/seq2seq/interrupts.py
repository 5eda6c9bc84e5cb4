"""Holds Ctrl-C and SIGTERM back until the work in hand is safe."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gets the first signal, which then takes effect at the block's end.

    A second signal takes effect at once.
    """
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    handlers = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in handlers:
        signal.signal(number, defer)
    try:
        yield received
    except KeyboardInterrupt:
        if received == [signal.SIGINT]:
            received.clear()  # it is on its way already
        raise
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
