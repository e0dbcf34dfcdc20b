"""The stated limits. Each is far above real use; past one comes a refusal that names it."""

from raydata_stats.errors import InvalidArgumentError

MAX_NAME_LENGTH = 1024  # characters in a tag, a label or a statistic's name
MAX_STATISTICS = 10_000  # histograms, scalars and counter labels under one tag
MAX_TAGS = 1000  # in one aggregator; past it the oldest finished tags are evicted
MAX_RECORD_BYTES = 1 << 30  # one record of a binary file, after decompression
MAX_NESTING = 32  # tuples and dicts inside one another in an element
MAX_DEPTH = 100  # nodes from a source to the end of a pipeline, watchers included
MAX_NODES = 1000  # nodes in all the branches of a pipeline
MAX_PARALLEL_CALLS = 1024
MAX_ASYNC_CALLS = 16_384  # in flight on one stage's event loop
ACTOR_BYTES = 80e6  # the memory of an actor that has done nothing yet, which limits the workers
MAX_TRIES = 4  # deaths of one stage at one position


def checked_name(what: str, name: str) -> str:
    """Returns `name` if it can serve as a tag, a label or a statistic's name."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {name!r}")
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"{what} has {len(name):,} characters; the limit is {MAX_NAME_LENGTH:,}")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} {name!r} cannot be written as UTF-8") from None
    return name
