"""The session of the W&B client, which chestlab may have to share with the program that calls it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from chestlab.environment import environment


@contextmanager
def wandb_session(variables: Mapping[str, str]) -> Iterator[bool]:
    """Use the W&B client within the block, and leave it as it was found.

    The client reads the environment once, when its background service starts, and warns of any later change. So a
    session that starts here also ends here, and one that the calling program started is not touched.

    Args:
        variables: Environment variables for a session that starts here.

    Yields:
        Whether the session is chestlab's own.
    """
    if "WANDB_SERVICE" in os.environ:  # the client sets it while its service runs
        yield False
        return
    with environment({"WANDB_ERROR_REPORTING": os.environ.get("WANDB_ERROR_REPORTING", "false"), **variables}):
        import wandb

        try:
            yield True
        finally:
            with suppress(Exception, SystemExit):  # it exits if the service has died, which must not end a run
                wandb.teardown()


def in_sweep() -> bool:
    """Return whether a W&B sweep agent started this process."""
    return "WANDB_SWEEP_ID" in os.environ and "WANDB_RUN_ID" in os.environ
