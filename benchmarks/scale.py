"""The targets for many rows: fits from a Parquet file, and the cost of ten times the rows. Linux only.

`parquet` writes a temporary file of 168 bytes a row, and times the fits beside bare reads of it by pyarrow.
`growth` times each estimator, on arrays and on a stream of them, at two sizes.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Case, in_fresh_process, run

COVARIATES = [f"x{i}" for i in range(20)]
_GROUP_ROWS = 1 << 20  # pyarrow's default
_MOST_BYTES, _MOST_READS, _MOST_OVERHEAD = 1.5e9, {"logit": 5, "moments": 1}, 1.5
_MOST_GROWTH, _MEMORY_NOISE = 11, 1.1


def simulate(random, rows, width):
    x = random.standard_normal((rows, width))
    y = 1.0 * (random.logistic(size=rows) < x @ np.linspace(-0.5, 0.5, width))
    return {"x": x, "y": y, "firm": random.integers(1000, size=rows)}


def write_parquet(path, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, schema = np.random.default_rng(0), pa.schema((name, pa.float64()) for name in [*COVARIATES, "y"])
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, _GROUP_ROWS):
            data = simulate(random, min(_GROUP_ROWS, rows - start), len(COVARIATES))
            writer.write_table(pa.table([*data["x"].T, data["y"]], schema))


def bypass_cache():
    """Makes each read start from the disk, as that of a file larger than memory does."""
    import pyarrow.parquet as pq

    class Uncached(pq.ParquetFile):
        def __init__(self, path, **options):
            with open(path, "rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            super().__init__(path, **options)

    pq.ParquetFile = Uncached


def time_read(path, is_cold):
    """The quicker of two bare reads, with and without a buffer."""
    import pyarrow.parquet as pq

    if is_cold:
        bypass_cache()

    def read(**options):
        start = time.perf_counter()
        for _ in pq.ParquetFile(path, **options).iter_batches():
            pass
        return time.perf_counter() - start

    return min(read(pre_buffer=False), read(pre_buffer=False, buffer_size=1 << 20))


def time_parquet_fit(path, is_cold, model):
    """Seconds with compilation, the bytes read over the file's size, peak memory, and the largest error in z."""
    import jax.numpy as jnp

    import mlestat as ml

    if is_cold:
        bypass_cache()
    covariates = lambda row: jnp.stack([row[name] for name in COVARIATES])
    bytes_read = lambda: int(Path("/proc/self/io").read_text().split()[1])
    stream, zeros = ml.Stream.parquet(path), np.zeros(len(COVARIATES))
    before, start = bytes_read(), time.perf_counter()
    if model == "logit":
        fit = ml.mle(lambda beta, row: logit(beta, {"x": covariates(row), "y": row["y"]}), stream, zeros)
        truth = np.linspace(-0.5, 0.5, zeros.size)
    else:
        fit = ml.moments(lambda row: covariates(row) ** 2 * row["y"], lambda mean: mean, stream, zeros)
        truth = 0.5
    error = np.abs((fit.params - truth) / fit.se).max()
    seconds, reads = time.perf_counter() - start, round((bytes_read() - before) / path.stat().st_size)
    return seconds, reads, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, error


def parquet(path, is_cold):
    read, met = in_fresh_process(time_read, path, is_cold), True
    print(f"{path.stat().st_size / 1e9:.2f} GB of Parquet, which pyarrow reads in {read:.2f} s")
    for model, most_reads in _MOST_READS.items():
        seconds, reads, peak, error = in_fresh_process(time_parquet_fit, path, is_cold, model)
        overhead = seconds / (reads * read)
        ok = peak < _MOST_BYTES and reads <= most_reads and error < 5
        ok &= model != "logit" or overhead <= _MOST_OVERHEAD
        print(
            f"  {model:8}{seconds:7.2f} s, {reads} reads, {overhead:.2f}x their time, {peak / 1e6:.0f} MB resident, "
            f"within {error:.1f} errors of the truth: {'met' if ok else 'MISSED'}"
        )
        met &= ok
    return met


def logit(beta, row):
    import jax

    index = row["x"] @ beta
    return row["y"] * index - jax.nn.softplus(index)


def instruments(beta, row):
    import jax.numpy as jnp

    return jnp.append(row["x"], row["x"][:2] ** 3) * (row["y"] - 0.5 - row["x"] @ beta)


ESTIMATORS = {
    "mle": lambda ml, data: ml.mle(logit, data, np.zeros(10)),
    "cluster": lambda ml, data: ml.mle(logit, data, np.zeros(10), cov=ml.cluster("firm")),
    "hac": lambda ml, data: ml.mle(logit, data, np.zeros(10), cov=ml.hac(10)),
    "moments": lambda ml, data: ml.moments(lambda row: row["x"] * row["y"], lambda mean: mean, data, np.zeros(10)),
    "gmm": lambda ml, data: ml.gmm(instruments, data, np.zeros(10)),
}


def tool(name, is_streamed):
    import mlestat as ml

    def fit(data):
        starts = range(0, len(data["y"]), 50_000)
        batches = lambda: ({key: column[start : start + 50_000] for key, column in data.items()} for start in starts)
        result = ESTIMATORS[name](ml, ml.Stream(batches) if is_streamed else data)
        return result.params, result.se

    return fit


def growth_case(rows):
    tools = {name + ", stream" * streamed: partial(tool, name, streamed) for name in ESTIMATORS for streamed in (0, 1)}
    return Case(f"{rows:,} rows", partial(simulate, rows=rows, width=10), tools, _MOST_GROWTH)


def growth(rows, names):
    tools = [label for label in growth_case(rows).tools if label.split(",")[0] in names]
    few, many = (run(growth_case, size, *([tool] for tool in tools)) for size in (rows // 10, rows))
    met = True
    print(f"From {rows // 10:,} to {rows:,} rows of 10 covariates: repeat time, and peak memory on top of the data")
    for label in tools:
        small, large = few[label], many[label]
        ok = large.repeat <= _MOST_GROWTH * small.repeat and large.extra_bytes <= _MEMORY_NOISE * small.extra_bytes
        print(
            f"  {label:16}{small.repeat:7.3f} s{large.repeat:7.3f} s{large.repeat / small.repeat:6.1f}x"
            f"{small.extra_bytes / 1e6:6.0f} MB{large.extra_bytes / 1e6:6.0f} MB  {'met' if ok else 'MISSED'}"
        )
        met &= ok
    return met


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("target", choices=["parquet", "growth"])
    parser.add_argument("--rows", type=float, help="5e7 for parquet, and 1e7 for the larger size of growth")
    parser.add_argument("--file", type=Path, help="keep the Parquet file here, and use it again if it exists")
    parser.add_argument("--cold", action="store_true", help="drop the file from the system's cache before each read")
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS))
    arguments = parser.parse_args()
    if arguments.target == "growth":
        return growth(int(arguments.rows or 1e7), arguments.estimators)
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.file or Path(folder) / "logit.parquet"
        if not path.exists():
            in_fresh_process(write_parquet, path, int(arguments.rows or 5e7))
        return parquet(path, arguments.cold)


if __name__ == "__main__":
    sys.exit(not main())
