"""The package's logger and progress bar."""

import logging
import sys
import time
from collections.abc import Iterable, Sized
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

_PROGRESS_DELAY_SECONDS = 2


class _FallbackHandler(logging.Handler):
    """A handler that prints to stderr only if the application has configured no root handler."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr)


logger = logging.getLogger("truecounts")
logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def track_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Yield `items`, and show a progress bar in a terminal or in Jupyter after `_PROGRESS_DELAY_SECONDS`."""
    # The bar is not created earlier: in Jupyter even a hidden bar is a widget, which is saved with the notebook.
    start_time = time.monotonic()
    remaining = iter(items)
    for n_done, item in enumerate(remaining, 1):
        yield item
        if time.monotonic() - start_time >= _PROGRESS_DELAY_SECONDS and logger.isEnabledFor(logging.INFO):
            total = len(items) if isinstance(items, Sized) else total
            yield from tqdm(remaining, desc=description, total=total, initial=n_done, leave=False, disable=None)
