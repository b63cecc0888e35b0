"""The processes of `jax.distributed`, which take each step of a joint fit together.

All that they tell each other goes through `exchange`. A process that fails sends its error in place of whatever
the others expect next, so nobody waits for it.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from mlestat.errors import InputError
from mlestat.numerics.arrays import under_transformation

T = TypeVar("T")
P = ParamSpec("P")

_SHORT_MESSAGE = 4096  # bytes; a longer one takes a second round, once all know its length


class _Failure(NamedTuple):
    is_input: bool
    text: str


def is_joint() -> bool:
    """Whether a call made here and now is one that all processes make together."""
    return jax.process_count() > 1 and jax.config.jax_default_device is None and not under_transformation()


def separately() -> AbstractContextManager[Any]:
    """Surrounds calls that each process makes on its own rows, waiting for no other."""
    return jax.default_device(jax.local_devices()[0]) if is_joint() else nullcontext()


def exchange(own: T, step: Any = None) -> list[T]:
    """What each process offers, in their order. `step` describes the request, which must be the same in all."""
    steps, offers = zip(*_all_gather((hashlib.sha256(repr(step).encode()).digest(), own)))
    for process, offer in enumerate(offers):
        if isinstance(offer, _Failure):
            raise _known((InputError if offer.is_input else RuntimeError)(f"In process {process}: {offer.text}"))
    if len(set(steps)) > 1:
        raise _known(
            InputError(
                "The processes are not making the same call. Only their rows may differ: give each the same "
                "function, constants, start and options, none computed from its own rows, and the same kind of "
                "processor and versions of libraries, so that all round alike. For separate fits, "
                "use `with jax.default_device(jax.local_devices()[0])`."
            )
        )
    return list(offers)


@contextmanager
def sharing_failure() -> Iterator[None]:
    """Surrounds work that ends in an exchange, at which the other processes then raise too."""
    try:
        yield
    except Exception as error:
        if not getattr(error, "is_known_to_all", False):
            is_input = isinstance(error, InputError)
            _all_gather((None, _Failure(is_input, str(error) if is_input else repr(error))))
        _known(error)
        raise


def jointly(call: Callable[P, T]) -> Callable[P, T]:
    """Makes a call that fails in one process fail in all."""

    @wraps(call)
    def together(*arguments: P.args, **options: P.kwargs) -> T:
        if not is_joint():
            return call(*arguments, **options)
        with sharing_failure():
            result = call(*arguments, **options)
            exchange(None, "done")
        return result

    return together


def _known(error: Exception) -> Exception:
    vars(error)["is_known_to_all"] = True
    return error


def _all_gather(own: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather

    message = pickle.dumps(own)
    message = len(message).to_bytes(8) + message

    def send(size: int) -> list[bytes]:
        return [row.tobytes() for row in process_allgather(np.frombuffer(message[:size].ljust(size), np.uint8))]

    received = send(_SHORT_MESSAGE)
    if (longest := 8 + max(int.from_bytes(theirs[:8]) for theirs in received)) > _SHORT_MESSAGE:
        received = send(1 << (longest - 1).bit_length())  # few sizes, so few compilations
    return [pickle.loads(theirs[8:]) for theirs in received]
