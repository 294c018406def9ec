"""Turning what huggingface_hub raises into an error that says what to do."""

import errno
from collections.abc import Iterator

from huggingface_hub import constants
from huggingface_hub.errors import RepositoryNotFoundError

from audex_jax.common.errors import CheckpointError

DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT}
UNWRITABLE_ERRNOS = {errno.EACCES, errno.EROFS, errno.ENOTDIR}


class HubError(CheckpointError):
    """A request to the hub has failed. `status` is None if the hub did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class MissingRevisionError(HubError):
    """The hub has answered, and lacks the revision that was asked for."""


def http_status(error: BaseException) -> int | None:
    """The status that the hub answered with, or None if it did not answer."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return response.status_code
    return None


def explain_failure(target: str, error: BaseException) -> HubError:
    """The error to raise when `target`, a repository or a file, could not be downloaded."""
    status = http_status(error)
    if status in (401, 403, 404):
        message = (
            f"{target} is not a folder, and the hub answers {status}: "
            "check the name and revision, or accept the model's licence and run `hf auth login`"
        )
        # A mirror's 404 may not say what is missing, so only the repository is ruled out.
        if status == 404 and not isinstance(error, RepositoryNotFoundError):
            return MissingRevisionError(message, status)
        return HubError(message, status)
    if status == 429:
        reason = "the hub's rate limit is reached (429); wait, or raise it with `hf auth login`"
    elif status:
        reason = f"the hub answers {status}; try again later"
    else:
        reason = _local_reason(error)
    return HubError(f"cannot download {target}: {reason}", status)


def _local_reason(error: BaseException) -> str:
    """Whether the disk or the network is at fault, when the hub has sent no status."""
    cache = constants.HF_HUB_CACHE
    errnos = {getattr(cause, "errno", None) for cause in _causes(error)}
    message = str(error).partition("\n")[0] or type(error).__name__
    if errnos & DISK_FULL_ERRNOS or "No space left" in message:  # Xet gives no errno
        return f"there is no disk space left in {cache}; make room, or set HF_HOME"
    if errnos & UNWRITABLE_ERRNOS:
        return f"{cache} cannot be written; set HF_HOME to a folder of your own"
    return f"no network, or the hub is unreachable ({message})"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and then each error that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__
