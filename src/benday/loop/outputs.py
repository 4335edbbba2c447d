"""Checks and claims the places that a run writes to, before it starts."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from benday.base.claims import claiming
from benday.base.errors import InputError
from benday.base.files import PathLike, check_writable
from benday.distributed.replicas import Replicas, together
from benday.loop.settings import RunSettings
from benday.models.exporting import OutputFormat


@contextmanager
def reserving_outputs(
    output: PathLike,
    format: OutputFormat,
    settings: RunSettings,
    data_files: Iterable[PathLike],
    replicas: Replicas | None,
    may_replace: bool = True,
) -> Iterator[None]:
    """Refuse a place that cannot be written, that the job reads, or that another running job writes."""
    data_files, checkpoint = list(data_files), settings.named_checkpoint
    with ExitStack() as claims:
        with together(replicas):
            if not (replicas and replicas.rank):  # the other ranks write nothing, and may see other files
                checkpoint_files: list[PathLike] = [checkpoint, f"{checkpoint}.best"] if checkpoint else []
                logs = [settings.log_dir] if settings.log_dir else []
                format.check_path(output, spared=[*data_files, *checkpoint_files, *logs])
                claims.enter_context(claiming(output))
                if not may_replace and os.path.lexists(output):
                    raise InputError(
                        f"{str(output)!r} exists already. Name another place with -o, or this one to replace it."
                    )
                if checkpoint:
                    check_writable(checkpoint, spared=data_files)
                    claims.enter_context(claiming(checkpoint))
        yield
