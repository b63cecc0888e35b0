"""A stream gives the answers of the same rows in memory, in few reads, or a clear error."""

import io
import pickle
import sqlite3
import subprocess
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from agreement import assert_same
from numpy.testing import assert_allclose, assert_array_equal

import mlestat as ml
from mlestat.inputs import census, reader

ROWS = 6000
START = np.zeros(3)


def simulate(rows):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(rows), rng.normal(size=(rows, 2))]
    return {
        "x": x,
        "y": 1.0 * (rng.logistic(size=rows) < x @ [0.3, 1.0, -0.5]),
        "z": rng.gamma(3.0, size=rows),
        "count": rng.integers(0, 4, rows),
        "weight": rng.uniform(1, 9, rows) * np.linspace(1, 5, rows),
        "firm": rng.integers(0, 40, rows),
        "town": rng.choice(list("abcdefghijk"), rows),
    }


DATA = simulate(ROWS)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that a few rows fill several parts, and exceed the sample."""
    monkeypatch.setattr(reader, "_PART_ROWS", 1024)
    monkeypatch.setattr(census, "_SAMPLE_ROWS", 2000)


class Source:
    def __init__(self, data=DATA, ends=(0, 1, 700, 700, 3000, 3003), convert=dict):
        self.data, self.ends, self.convert, self.reads = data, ends, convert, 0

    def __call__(self):
        self.reads += 1
        for start, stop in zip([0, *self.ends], [*self.ends, None]):
            yield self.convert({name: column[start:stop] for name, column in self.data.items()})


def stream(*arguments, **options):
    return ml.Stream(Source(*arguments, **options))


def logit(beta, row):
    index = row["x"] @ beta
    return row["y"] * index - jax.nn.softplus(index)


def instruments(beta, row):
    return jnp.append(row["x"], row["x"][1] ** 2) * (row["y"] - row["x"] @ beta)


def gamma_moments(data, **options):
    mean = lambda p: (p[0] * p[1], p[0] * (p[0] + 1) * p[1] ** 2)
    return ml.moments(lambda row: (row["z"], row["z"] ** 2), mean, data, ml.positive(np.ones(2)), **options)


def exponential(data, **options):
    return ml.mle(lambda rate, row: jnp.log(rate) - rate * row["z"], data, ml.positive(1.0), **options)


def fit_logit(data, **options):
    return ml.mle(logit, data, START, **options)


def fit_gmm(data, **options):
    return ml.gmm(instruments, data, START, **options)


def changed(name, rows, value, data=DATA):
    column = data[name].astype(object if value is None else float)
    column[rows] = value
    return data | {name: column}


@pytest.mark.parametrize("estimator", [fit_logit, exponential, gamma_moments, fit_gmm])
@pytest.mark.parametrize(
    "options",
    [{}, {"frequencies": "count"}, {"weights": "weight", "frequencies": "count", "cov": ml.cluster("firm", "town")}],
    ids=["plain", "frequencies", "everything"],
)
def test_estimators_agree_with_memory(estimator, options):
    fit, expected = estimator(stream(), **options), estimator(DATA, **options)
    assert_same(fit, expected)
    if estimator in (fit_logit, exponential):
        assert_allclose(fit.loglik, expected.loglik, rtol=1e-11)


@pytest.fixture(scope="module")
def in_memory():
    return fit_logit(DATA)


@pytest.mark.parametrize(
    "cov",
    ["sandwich", "opg", ml.cluster("town"), ml.hac(1500), ml.hac(), ml.expected(ml.Support.values([0, 1]), over="y")],
)
def test_covariances_agree_with_memory(cov):
    fit, expected = fit_logit(stream(), weights="weight").with_cov(cov), fit_logit(DATA, weights="weight").with_cov(cov)
    assert_same(fit, expected)
    assert_allclose(fit.confint(), expected.confint(), rtol=1e-7)


def test_inference_agrees_with_memory(in_memory):
    fit = fit_logit(stream())
    for method in ("wald", "lr", "score"):
        statistics = [each.test({"theta[2]": -0.45}, method=method).statistic for each in (fit, in_memory)]
        assert_allclose(*statistics, rtol=1e-6)
    assert_allclose(fit.confint(method="profile"), in_memory.confint(method="profile"), rtol=1e-7)
    unread = lambda beta, row: beta[1] * row["z"]
    assert_same(fit.average(unread), in_memory.average(unread))
    smaller = fit_logit(DATA, fixed={"theta[2]": 0.0})
    assert_allclose(fit.test(smaller).statistic, in_memory.test(smaller).statistic, rtol=1e-8)
    assert_allclose(fit_gmm(stream()).j_test().statistic, fit_gmm(DATA).j_test().statistic, rtol=1e-6)
    assert_same(pickle.loads(pickle.dumps(fit)), in_memory)


def test_a_penalty_agrees_with_memory():
    assert_same(fit_logit(stream(), penalty=lambda b: b @ b), fit_logit(DATA, penalty=lambda b: b @ b))


def test_dropped_rows_may_fill_whole_parts():
    data = changed("y", np.r_[0:2500, 4000, 5100:ROWS], np.nan)
    fit = fit_logit(stream(data), missing="drop", cov=ml.cluster("firm"))
    assert_same(fit, fit_logit(data, missing="drop", cov=ml.cluster("firm")))
    assert "after dropping 3,401" in str(fit)
    with pytest.raises(ml.InputError, match="No rows are left"):
        fit_logit(stream(changed("y", slice(None), np.nan)), missing="drop")


def test_separation_is_diagnosed():
    data = {"x": DATA["x"][:200], "y": 1.0 * (DATA["x"][:200, 1] > 0)}
    assert fit_logit(stream(data), strict=False).status == "no_maximum"


@pytest.mark.parametrize(("estimator", "most"), [(gamma_moments, 1), (exponential, 1), (fit_logit, 5)])
def test_reads(estimator, most):
    source = Source()
    fit = estimator(ml.Stream(source))
    str(fit), fit.confint()
    assert source.reads <= most


@pytest.mark.parametrize("estimator", [gamma_moments, exponential])
@pytest.mark.parametrize("scale", [1e-170, 1.0, 1e6, 1e170])
def test_sampling_weights_cost_no_further_read(estimator, scale):
    source, options = Source(DATA | {"weight": scale * DATA["weight"]}), {"weights": "weight", "frequencies": "count"}
    assert_same(estimator(ml.Stream(source), **options), estimator(DATA, **options))
    assert source.reads == 1 or abs(np.log10(scale)) > 100  # whose squares leave the range of floats


def test_a_dropped_fit_frees_its_stream_and_sample():
    fit_logit(stream())  # the first fit compiles, which leaves garbage of its own
    own = stream()
    alive = weakref.ref(own)
    fit_logit(own)
    del own
    assert alive() is None


def test_batch_ends_change_no_bit_and_compile_nothing():
    first, compiled = fit_logit(stream()), []
    listen = lambda event, *_, **__: compiled.append(event) if event.endswith("backend_compile_duration") else None
    rng = np.random.default_rng(1)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for make in (Source(ends=range(7, ROWS, 7)), lambda: Source(ends=np.sort(rng.integers(ROWS, size=9)))()):
            assert_array_equal(fit_logit(ml.Stream(make)).params, first.params)
        fit_logit(stream(simulate(ROWS + 77)))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_batches_may_be_tables(convert):
    data, cov = {"z": DATA["z"], "town": DATA["town"]}, ml.cluster("town")
    assert_same(exponential(stream(data, convert=convert), cov=cov), exponential(data, cov=cov))


def test_a_source_may_reuse_its_buffer_and_needs_only_one_thread(tmp_path):
    with sqlite3.connect(tmp_path / "db") as connection:
        connection.execute("create table t (z real)")
        connection.executemany("insert into t values (?)", DATA["z"][:, None].tolist())
    connection.close()

    def batches():
        own, buffer = sqlite3.connect(tmp_path / "db"), np.empty(100)
        cursor = own.execute("select z from t")
        while rows := cursor.fetchmany(100):
            buffer[:] = np.ravel(rows)
            yield {"z": buffer}
        own.close()

    assert_same(exponential(ml.Stream(batches), cov="opg"), exponential(DATA, cov="opg"))


def test_reading_overlaps_computing(monkeypatch):
    second_part_read, add = threading.Event(), census.Census.add

    def batches():
        yield {"z": DATA["z"][:1024]}
        second_part_read.set()
        yield {"z": DATA["z"][1024:]}

    def add_later(self, part):
        assert second_part_read.wait(10)
        add(self, part)

    monkeypatch.setattr(census.Census, "add", add_later)
    assert exponential(ml.Stream(batches)).nobs == ROWS


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (changed("y", 5000, 0.5), "changed .* column 'y' between rows 4,096 and 5,119"),
        ({name: column[::-1] for name, column in DATA.items()}, "changed"),
        ({name: column[:5120] for name, column in DATA.items()}, "gave 6,000 rows, and then 5,120"),
        ({name: np.concatenate([column, column[:1]]) for name, column in DATA.items()}, "and then 6,001"),
        ({name: column[:0] for name, column in DATA.items()}, "is spent"),
    ],
)
def test_a_changing_source_is_refused(later, message):
    passes = iter([[DATA]])
    with pytest.raises(ml.InputError, match=message):
        fit_logit(ml.Stream(lambda: next(passes, [later])))


def test_a_change_after_the_fit_is_refused():
    source = Source()
    fit = fit_logit(ml.Stream(source), cov=ml.cluster("town"))
    source.data = DATA | {"town": DATA["town"][::-1]}
    with pytest.raises(ml.InputError, match=r"changed .* 'town'"):
        fit.with_cov(ml.cluster("town"))


def test_one_iterator_serves_one_pass():
    batches = Source()()
    with pytest.raises(ml.InputError, match="spent"):
        fit_logit(ml.Stream(lambda: batches))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no rows"),
        (DATA, "iterator or a list of batches"),
        ([DATA, {"x": DATA["x"], "y": DATA["y"]}], "columns in batch 1 .* differ"),
        ([DATA, DATA | {"x": DATA["x"][:, :2]}], r"shape \(2,\) from row 6,000"),
        ([DATA | {"x": pd.DataFrame(DATA["x"])[order]} for order in ([0, 1, 2], [0, 2, 1])], "keep its columns"),
        ([DATA, DATA | {"y": DATA["town"]}], "'y', from row 6,000 of the stream, holds text"),
        ([DATA, DATA | {"y": DATA["y"][1:]}], "In batch 1 .* 5,999 rows"),
        ([DATA, changed("y", [17, 18], np.nan)], r"missing .* 2 of the first 6,144 rows \(rows 6017 and 6018\)"),
        ([DATA, changed("x", 3000, np.inf)], r"infinite .*row 9000"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises(ml.InputError, match=message):
        fit_logit(ml.Stream(lambda: batches))


def test_errors_name_rows_in_the_numbering_of_the_stream():
    with pytest.raises(ml.InputError, match=r"log-likelihood is NaN .*row 4321"):
        ml.mle(lambda a, row: jnp.log(row["z"]) - jnp.cosh(a - row["z"]), stream(changed("z", 4321, -1)), 0.0)
    with pytest.raises(ml.InputError, match=r"negative .*row 4321"):
        fit_logit(stream(changed("weight", 4321, -1)), weights="weight")
    with pytest.raises(ml.InputError, match=r"no label .*row 4321"):
        fit_logit(stream(changed("town", 4321, None)), cov=ml.cluster("town"))


def test_labels_that_turn_into_text_are_refused():
    batches = [{"z": [1.0, 2.0, 4.0], "town": np.array(labels, object)} for labels in ([1, 2, 3], ["1", "2", "3A"])]
    with pytest.raises(ml.InputError, match="text in some batches"):
        ml.mle(lambda mean, row: -((row["z"] - mean) ** 2), ml.Stream(lambda: batches), 0.0, cov=ml.cluster("town"))


def test_indices_keep_their_meaning():
    effects = lambda data: ml.mle(lambda means, row: -((row["z"] - means[row["g"]]) ** 2), data, np.zeros(2))
    batch = lambda codes: {"z": [1.0, 2.0, 4.0], "g": codes}
    assert_allclose(effects(ml.Stream(lambda: [batch([0, 1, 1]), batch([0.0, 0.0, 1.0])])).params, [4 / 3, 10 / 3])
    with pytest.raises(ml.InputError, match="whole numbers"):
        effects(ml.Stream(lambda: [batch([0, 1, 1]), batch([0, 0.5, 1])]))
    with pytest.raises(ml.InputError, match="other categories"):
        effects(ml.Stream(lambda: [batch(pd.Categorical(list(labels))) for labels in ("abb", "bcc")]))


@pytest.mark.parametrize("formula", ["scale(z)", "bs(z, df=4)", "town"])
def test_batches_must_share_the_coding_of_a_design(formula):
    frame = pd.DataFrame({"y": DATA["y"], "z": DATA["z"], "town": np.repeat(list("acbc"), ROWS // 4)})
    halves, whole = (frame[: ROWS // 2], frame[ROWS // 2 :]), ml.design(frame, y="y", x=formula)
    fit = lambda data, size: ml.mle(logit, data, np.zeros(size))
    size = len(whole.labels("x"))
    assert_same(fit(ml.Stream(lambda: map(whole.apply, halves)), size), fit(whole, size))
    apart = [ml.design(half, y="y", x=formula) for half in halves]
    with pytest.raises(ml.InputError, match="'x' stand for other things from row 3,000"):
        fit(ml.Stream(lambda: apart), len(apart[0].labels("x")))


def test_an_error_in_the_source_is_passed_on():
    def batches():
        yield DATA
        raise ConnectionError("lost")

    with pytest.raises(ConnectionError, match="lost"):
        exponential(ml.Stream(batches))


@pytest.mark.parametrize(
    "request_",
    [
        lambda fit: fit.scores(),
        lambda fit: fit.influence(),
        lambda fit: fit.bootstrap(10),
        lambda _: fit_gmm(stream()).confidence_set("theta[0]"),
        lambda fit: fit.vuong_test(fit),
        lambda fit: fit.predict(logit, stream()),
        lambda fit: fit.with_cov(ml.expected(simulate=lambda key, beta, row: {"y": row["y"]})),
        lambda _: fit_logit(stream(), by="firm"),
        lambda _: fit_gmm(stream(), weighting="cue"),
        lambda _: fit_gmm(stream(), cov="misspecified"),
    ],
)
def test_what_needs_all_rows_is_refused(request_):
    with pytest.raises(ml.InputError, match="needs all rows in memory"):
        request_(fit_logit(stream()))


def test_misuse_is_refused():
    with pytest.raises(ml.InputError, match="needs a function"):
        ml.Stream(iter([DATA]))
    for options in ({"weights": DATA["weight"]}, {"cov": ml.cluster(DATA["firm"])}):
        with pytest.raises(ml.InputError, match="must be the name of a column"):
            fit_logit(stream(), **options)
    with pytest.raises(ml.InputError, match="not a column"):
        fit_logit(stream(), cov=ml.cluster("frim"))
    with pytest.raises(ml.InputError, match="under jit"):
        jax.jit(lambda start: ml.mle(logit, stream(), start).params)(START)


@pytest.fixture
def folder(tmp_path):
    table = pa.table(DATA | {"x": DATA["x"].tolist(), "town": pd.Categorical(DATA["town"])})
    for year, rows in enumerate([table[:2500], table[:0], table[2500:]]):
        (tmp_path / f"year={year}").mkdir()
        pq.write_table(rows, tmp_path / f"year={year}" / "part.parquet", row_group_size=999)
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


def test_parquet(folder, in_memory):
    assert_same(fit_logit(ml.Stream.parquet(folder)), in_memory)
    data, cov = DATA | {"year": np.repeat([0, 2], [2500, 3500])}, ml.cluster("year", "town")
    assert_same(exponential(ml.Stream.parquet(folder), cov=cov), exponential(data, cov=cov))
    assert exponential(ml.Stream.parquet(folder / "year=0" / "part.parquet")).nobs == 2500
    assert_same(fit_logit(ml.Stream.parquet(folder.glob("*/*.parquet"))), in_memory)
    for estimator in (fit_logit, exponential):
        with pytest.raises(ml.InputError, match="no rows"):
            estimator(ml.Stream.parquet(folder / "year=1"))


def test_parquet_reads_only_the_columns_in_use(folder, monkeypatch):
    asked, read = set(), pq.ParquetFile.iter_batches

    def watched(file, rows, columns):
        asked.update(columns if rows > 1 else ())
        return read(file, rows, columns=columns)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", watched)
    exponential(ml.Stream.parquet(folder), frequencies="count")
    assert asked == {"z", "count"}


FRAME = pd.DataFrame({name: DATA[name][:900] for name in ("z", "count", "firm", "weight")})
SIDES = np.array(["west", "north", "east", "south"])[FRAME["count"]]


def level_means(data, **options):
    return ml.mle(lambda means, row: -((row["z"] - means[row["count"]]) ** 2) / 2, data, np.zeros(4), **options)


def written(folder, *frames):
    for number, frame in enumerate(frames):
        write = frame.write_parquet if isinstance(frame, pl.DataFrame) else frame.to_parquet
        write(folder / f"{number}.parquet", row_group_size=200)
    return ml.Stream.parquet(folder)


@pytest.mark.parametrize(
    "frame",
    [
        pl.from_pandas(FRAME).with_columns(count=pl.Series(SIDES, dtype=pl.Categorical)),
        pl.from_pandas(FRAME).with_columns(count=pl.Series(SIDES, dtype=pl.Enum(["south", "west", "east", "north"]))),
        FRAME.assign(count=pd.Categorical(SIDES, ["south", "west", "east", "north"])),
    ],
    ids=["polars", "enum", "pandas"],
)
def test_categories_in_parquet_count_as_in_memory(frame, tmp_path):
    assert_same(level_means(written(tmp_path, frame[:500], frame[500:501], frame[501:])), level_means(frame))


def test_a_polars_label_that_comes_late_is_refused_as_an_index(tmp_path):
    frame = pl.from_pandas(FRAME).with_columns(count=pl.Series(SIDES, dtype=pl.Categorical)).sort("count")
    with pytest.raises(ml.InputError, match=r"other categories.*Enum"):
        level_means(written(tmp_path, frame))
    cov = ml.cluster("count")
    assert_same(exponential(ml.Stream.parquet(tmp_path), cov=cov), exponential(frame, cov=cov))


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("frame", [FRAME, FRAME.assign(count=pd.Categorical(SIDES))], ids=["integers", "categories"])
def test_a_file_may_hold_only_nulls_or_nothing(frame, place, tmp_path):
    frames = [frame, pd.DataFrame()]
    frames.insert(place, FRAME[:5].assign(count=None, z=None))
    assert_same(level_means(written(tmp_path, pd.DataFrame(), *frames), missing="drop"), level_means(frame))


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("keys", [[0.5, 1.0, -2.0, None], [True, False, True, False], [3, 2**40, None, 1]])
def test_partitions_keep_their_type(keys, library, tmp_path):
    frame = pl.from_pandas(FRAME).with_columns(key=pl.Series(keys).gather(FRAME["count"].to_numpy()))
    if library == "polars":
        frame.write_parquet(tmp_path, partition_by="key")
    else:
        frame.to_pandas(use_pyarrow_extension_array=True).to_parquet(tmp_path, partition_cols=["key"])
    squares = lambda mean, row: -((row["z"] * jnp.arctan(row["key"]) - mean) ** 2) / 2
    fit = lambda data: ml.mle(squares, data, 0.0, cov=ml.cluster("key"), missing="drop")
    assert_same(fit(ml.Stream.parquet(tmp_path)), fit(frame))


def test_partitions_are_never_merged(tmp_path):
    cov = ml.cluster("key")
    for name, keys in {"versions": ["1.1", "1.10", "2", "3"], "codes": ["1", "01", "2", "3"]}.items():
        FRAME.assign(key=np.array(keys)[FRAME["count"]]).to_parquet(tmp_path / name, partition_cols=["key"])
    versions, codes = (ml.Stream.parquet(tmp_path / name) for name in ("versions", "codes"))
    assert_same(exponential(versions, cov=cov), exponential(FRAME, cov=ml.cluster("count")))
    assert_same(exponential(codes), exponential(FRAME))
    with pytest.raises(ml.InputError, match="one number in several ways"):
        exponential(codes, cov=cov)


IDS, DAYS = FRAME["firm"] + 2**60, pd.to_datetime(FRAME["firm"], unit="D").astype("datetime64[ns]")


def with_labels(first, second, cut):
    batches = [FRAME.assign(firm=first)[:cut], FRAME.assign(firm=second)[cut:]]
    return exponential(ml.Stream(lambda: batches), cov=ml.cluster("firm"))


@pytest.mark.parametrize("cut", [256, 300], ids=["between parts", "within a part"])
def test_labels_may_change_their_type(cut, monkeypatch):
    monkeypatch.setattr(reader, "_PART_ROWS", 256)
    expected = exponential(FRAME, cov=ml.cluster("firm"))
    for first, second in [(IDS, IDS.astype("uint64")), (DAYS.dt.date, DAYS), (FRAME["firm"], 1.0 * FRAME["firm"])]:
        assert_same(with_labels(first, second, cut), expected)
    with pytest.raises(ml.InputError, match="lost digits"):
        with_labels(IDS, 1.0 * IDS, cut)
    with pytest.raises(ml.InputError, match="cannot be sorted together"):
        with_labels(DAYS, FRAME["firm"], cut)


def test_long_labels_in_parquet_stay_apart_beside_a_null(tmp_path):
    frame = FRAME.assign(firm=IDS.astype("Int64")).mask(FRAME["count"] == 0)
    fit = exponential(written(tmp_path, frame), cov=ml.cluster("firm"), missing="drop")
    assert_same(fit, exponential(FRAME[FRAME["count"] > 0], cov=ml.cluster("firm")))


@pytest.mark.parametrize("gap", [3, 700])
def test_the_first_chunk_of_a_csv_file_does_not_decide_the_types(gap):
    frame = FRAME.assign(count=FRAME["count"].astype("Int64").mask(FRAME.index == gap))
    frame.loc[:400, "weight"] = frame["weight"].round()
    text = frame.to_csv(index=False, float_format="%.17g")

    def squares(b, row):
        step = b[5] * jnp.arange(50.0)[row["weight"].astype(int)]
        return -((row["z"] - b[row["count"]] - b[4] * row["weight"] - step) ** 2) / 2

    fit = lambda data: ml.mle(squares, data, np.zeros(6), missing="drop")
    assert_same(fit(ml.Stream(lambda: pd.read_csv(io.StringIO(text), chunksize=300))), fit(frame))


def test_damaged_parquet_is_refused(folder):
    last = folder / "year=2" / "part.parquet"
    last.write_bytes(last.read_bytes()[:-1000])
    for path in (folder, last):
        with pytest.raises(ml.InputError, match=r"part\.parquet cannot be read .* cut short"):
            exponential(ml.Stream.parquet(path))
    pq.write_table(pa.table({"y": DATA["y"]}), last)
    with pytest.raises(ml.InputError, match=r"columns of .* differ .* 'z'"):
        exponential(ml.Stream.parquet(folder), missing="drop")
    pq.write_table(pa.table({"z": DATA["z"]}), last, write_page_checksum=True, compression=None, use_dictionary=False)
    last.write_bytes(last.read_bytes().replace(DATA["z"][100].tobytes(), bytes(8)))
    with pytest.raises(ml.InputError, match="damaged"):
        exponential(ml.Stream.parquet(last))
    for path in (folder / "absent", [last, folder / "absent"]):
        with pytest.raises(ml.InputError, match=r"no file or folder .*absent"):
            ml.Stream.parquet(path)


MAPPED = """
import sys, numpy as np, mlestat as ml
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
x = np.load(sys.argv[1], mmap_mode="r")
fit = lambda rows: ml.mle(lambda a, row: -jax.numpy.cosh(row.mean() - a), rows, 0.0).params
import jax
fit(np.array(x[:20_000]))
before = peak()
print(fit(x), peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of resident memory from /proc")
def test_a_mapped_file_does_not_stay_resident(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (600_000, 100))
    mapped[:] = np.arange(len(mapped))[:, None] % 2
    del mapped
    command = [sys.executable, "-c", MAPPED, tmp_path / "x.npy"]
    estimate, growth = map(float, subprocess.check_output(command, timeout=100).split())
    (tmp_path / "x.npy").unlink()
    assert estimate == pytest.approx(0.5)
    assert growth < 300  # megabytes, for a file of 480


@pytest.mark.parametrize("keys", [range(1, 13), np.arange(12) / 4], ids=["months", "fractions"])
def test_folders_are_read_in_the_order_of_their_numbers(tmp_path, keys):
    series = np.random.default_rng(0).normal(size=600).cumsum()
    pd.DataFrame({"y": series, "at": np.repeat(keys, 50)}).to_parquet(tmp_path, partition_cols=["at"])
    mean = lambda data: ml.moments(lambda row: row["y"], lambda mean: mean, data, 0.0, cov=ml.hac(30))
    assert_allclose(mean(ml.Stream.parquet(tmp_path)).se, mean({"y": series}).se, rtol=1e-8)
