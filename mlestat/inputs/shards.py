"""JAX arrays that lie on several devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mlestat.errors import InputError
from mlestat.inputs.processes import is_joint
from mlestat.numerics.arrays import Array


def own_rows(name: str, array: jax.Array) -> Array:
    """This process's rows, each once, left where they lie if the array is split by rows alone."""
    if not array.is_fully_addressable and not is_joint():
        raise InputError(f"{name!r} is spread over several processes, but this call is made in one alone.")
    if not array.size or array.sharding.shard_shape(array.shape)[1:] != array.shape[1:]:
        if not array.is_fully_addressable:
            raise InputError(f"The rows of {name!r} are cut between processes. Shard only its first axis.")
        return np.asarray(array)
    shards = [shard.data for shard in in_row_order(array)]
    if len(shards) < 2:
        return shards[0] if shards else np.empty((0, *array.shape[1:]), array.dtype)
    # A mesh with explicit axes would not allow plain indexing.
    mesh = Mesh(np.array([device for shard in shards for device in shard.devices()]), "rows")
    shape = (sum(map(len, shards)), *array.shape[1:])
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, PartitionSpec("rows")), shards)


def in_row_order(array: jax.Array) -> list[Any]:
    originals = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return sorted(originals, key=lambda shard: shard.index[0].start or 0)
