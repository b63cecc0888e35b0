"""Tables of every library and column type, and a named cause for each kind of bad input."""

import datetime
import decimal
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mlestat as ml

RNG = np.random.default_rng(0)
N = 12
X, Y = RNG.normal(size=(N, 2)), RNG.normal(size=N)
COUNT, FLAG, GROUP = RNG.integers(1, 9, N), np.arange(N) % 3 == 0, np.arange(N) % 3
LABELS = np.array(["west", "east", "north"])[GROUP]
DAYS = [datetime.date(2020, 1, day + 1) for day in range(N)]
HOLE = np.arange(N) == 4


def holed(values):
    return [None if gone else value for value, gone in zip(np.asarray(values).tolist(), HOLE)]


def from_arrow(library):
    """Two chunks, the second a slice, as a table has after it is read and filtered."""

    def build(columns):
        table = pa.table(columns)
        return library(pa.concat_tables([table.slice(0, 5), table.slice(5)]))

    return build


NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype(), pa.float64(): pd.Float64Dtype()}
LIBRARIES = {
    "pandas": from_arrow(lambda table: table.to_pandas().set_axis([7] * N)),
    "pandas nullable": from_arrow(lambda table: table.to_pandas(types_mapper=NULLABLE.get)),
    "pandas on arrow": from_arrow(lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)),
    "polars": from_arrow(pl.from_arrow),
    "arrow": from_arrow(lambda table: table),
}


@pytest.fixture(params=LIBRARIES)
def table(request):
    return LIBRARIES[request.param]


def mean_of(read, data, **options):
    return ml.mle(lambda mean, row: -((read(row) - mean) ** 2) / 2, data, 0.0, **options)


def regression(beta, row):
    return -((row["y"] - row["x"] @ beta) ** 2) / 2


def group_means(means, row):
    return -((row["y"] - means[row["g"]]) ** 2) / 2


def least_squares(x, y):
    return np.linalg.lstsq(np.asarray(x, float), y)[0]


@pytest.mark.parametrize("values", [Y, COUNT, FLAG], ids=["float", "integer", "boolean"])
def test_columns_with_and_without_nulls(table, values):
    read = lambda row: row["v"]
    assert_allclose(mean_of(read, table({"v": values})).params, values.mean())
    with pytest.raises(ml.InputError, match=r"'v' is missing.* 1 of 12 rows \(row 4\)"):
        mean_of(read, table({"v": holed(values)}))
    assert_allclose(mean_of(read, table({"v": holed(values)}), missing="drop").params, values[~HOLE].mean())


def test_decimals(table):
    prices = [decimal.Decimal(int(count)) / 4 for count in COUNT]
    assert_allclose(mean_of(lambda row: row["v"], table({"v": prices})).params, COUNT.mean() / 4)


def test_nullable_booleans_stay_masks(table):
    fit = mean_of(lambda row: jnp.where(~row["v"], 1.0, 0.0), table({"v": holed(FLAG)}), missing="drop")
    assert_allclose(fit.params, np.mean(~FLAG[~HOLE]))


def test_unread_columns_do_not_matter(table):
    unread = {"text": holed(LABELS), "day": DAYS, "nan": Y * np.nan, "null": [None] * N, "inf": Y * np.inf}
    unread |= {"ragged": [[1.0] * count for count in COUNT], "record": [{"a": 1}] * N, "words": [["a"]] * N}
    fit = mean_of(lambda row: row["y"], table(unread | {"other": X[:, 0], "y": Y, "last": X[:, 1]}), missing="drop")
    assert fit.nobs == N
    assert_allclose(fit.params, Y.mean())


def test_dropping_keeps_weights_aligned_and_is_reported(table):
    weights = [None, *COUNT[1:].tolist()]
    fit = mean_of(lambda row: row["y"], table({"y": holed(Y), "w": weights}), weights="w", missing="drop")
    kept = ~HOLE & (np.arange(N) > 0)
    assert_allclose(fit.params, np.average(Y[kept], weights=COUNT[kept]))
    assert_allclose(fit.scores()[:, 0], Y[kept] - fit.params)
    assert "after dropping 2 with missing values" in str(fit)


@pytest.mark.parametrize("name", ["größe (cm)", "年齢", "a.b[0]", " ", "^.*$", "*"])
def test_odd_names(table, name):
    assert_allclose(mean_of(lambda row: row[name], table({"x": COUNT, name: Y})).params, Y.mean())


@pytest.mark.parametrize("names", [[1, 0], [("a", 1), ("a", 2)], [0, "0"], [2.5, True]])
def test_names_that_are_not_text(names):
    frame = pd.DataFrame(X, columns=pd.Index(names))
    assert_allclose(mean_of(lambda row: row[names[1]], frame).params, X[:, 1].mean())


@pytest.mark.parametrize("kind", [pa.list_(pa.float64(), 2), pa.list_(pa.float64())], ids=["fixed", "list"])
def test_list_columns_are_matrices(table, kind):
    fit = ml.mle(regression, table({"x": pa.array(X.tolist(), kind), "y": Y}), np.zeros(2))
    assert_allclose(fit.params, least_squares(X, Y))
    rows = [[None, 1.0], *holed(X)[1:]]
    fit = ml.mle(regression, table({"x": pa.array(rows, kind), "y": Y}), np.zeros(2), missing="drop")
    kept = ~HOLE & (np.arange(N) > 0)
    assert_allclose(fit.params, least_squares(X[kept], Y[kept]))


@pytest.mark.parametrize("length", [2, -1], ids=["fixed", "list"])
def test_nested_list_columns(table, length):
    cube = np.arange(N * 6).reshape(N, 2, 3) ** 2
    kind = pa.list_(pa.list_(pa.int64(), 3 if length > 0 else -1), length)
    fit = mean_of(lambda row: row["v"][1, 0], table({"v": pa.array(holed(cube), kind)}), missing="drop")
    assert_allclose(fit.params, cube[~HOLE, 1, 0].mean())


def test_ragged_lists_are_named(table):
    with pytest.raises(ml.InputError, match="'x' has rows that differ in length"):
        ml.mle(regression, table({"x": [[1.0] * count for count in COUNT], "y": Y}), np.zeros(2))


def test_a_table_or_series_as_one_leaf(table):
    y = table({"y": Y})["y"]
    fit = ml.mle(regression, {"x": table({"a": X[:, 0], "b": X[:, 1]}), "y": y}, np.zeros(2))
    assert_allclose(fit.params, least_squares(X, Y))
    fit = ml.mle(regression, {"x": table({"a": holed(COUNT), "b": FLAG}), "y": y}, np.zeros(2), missing="drop")
    assert_allclose(fit.params, least_squares(np.c_[COUNT, FLAG][~HOLE], Y[~HOLE]))
    with pytest.raises(ml.InputError, match="'x' holds text under 'b'"):
        ml.mle(regression, {"x": table({"a": COUNT, "b": LABELS}), "y": y}, np.zeros(2))


@pytest.mark.parametrize(
    "data",
    [
        Y.tolist(),
        jnp.asarray(Y),
        pd.Series(Y),
        pd.Index(Y),
        pd.array(Y),
        pd.Series(Y, dtype="Sparse[float]"),
        pd.Series([*Y, pd.NA], dtype=object),
        pl.Series(Y),
        pa.array([*Y, None]),
        np.ma.masked_equal([*Y, 99], 99),
        [*Y, None],
        Y.astype(">f8"),
    ],
    ids=lambda data: type(data).__name__,
)
def test_a_single_column(data):
    assert_allclose(mean_of(lambda y: y, data, missing="drop").params, Y.mean())


@pytest.mark.parametrize("data", [np.rec.fromarrays([LABELS, Y], names="g,y"), pa.record_batch({"y": Y})])
def test_records(data):
    assert_allclose(mean_of(lambda row: row["y"], data).params, Y.mean())


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.Categorical(holed(LABELS), ["west", "east", "north"])),
        pd.Series(pd.Categorical(holed(LABELS), ["west", "east", "north"], ordered=True)),
        pa.array(holed(LABELS)).dictionary_encode().to_pandas(types_mapper=pd.ArrowDtype),
        pl.Series(holed(LABELS), dtype=pl.Enum(["west", "east", "north"])),
        pl.Series(["c", *holed(np.array(["a", "b", "c"])[GROUP])], dtype=pl.Categorical)[1:],
        pa.chunked_array([pa.array(part).dictionary_encode() for part in (holed(LABELS)[:5], holed(LABELS)[5:])]),
        pd.Series(holed(GROUP), dtype="Int64"),
    ],
    ids=["pandas", "ordered", "pandas on arrow", "enum", "polars", "arrow", "integers"],
)
def test_categories_index_in_their_declared_order(column):
    fit = ml.mle(group_means, {"g": column, "y": Y}, np.zeros(3), missing="drop")
    assert_allclose(fit.params, [Y[(group == GROUP) & ~HOLE].mean() for group in range(3)])


def test_a_polars_categorical_stays_sorted_in_an_arrow_table():
    frame = pl.DataFrame({"g": pl.Series(holed(LABELS), dtype=pl.Categorical), "y": Y})
    fit = ml.mle(group_means, frame.to_arrow(), np.zeros(3), missing="drop")
    assert_allclose(fit.params, [Y[(label == LABELS) & ~HOLE].mean() for label in ("east", "north", "west")])


@pytest.mark.parametrize("is_categorical", [False, True])
@pytest.mark.parametrize("library", ["pandas nullable", "pandas on arrow", "polars", "arrow"])
def test_long_integer_labels_stay_apart_beside_a_null(library, is_categorical):
    ids, read = pa.array(holed(10**17 + GROUP)), lambda row: row["y"]
    data = LIBRARIES[library]({"g": ids.dictionary_encode() if is_categorical else ids, "y": holed(Y)})
    expected = mean_of(read, {"y": Y[~HOLE]}, cov=ml.cluster(GROUP[~HOLE]))
    assert_allclose(mean_of(read, data, cov=ml.cluster("g"), missing="drop").se, expected.se)
    assert mean_of(read, data, by="g", missing="drop").groups.tolist() == [10**17 + group for group in range(3)]
    dummies = ml.design(data, x="0 + C(g)")["x"]
    assert_allclose(dummies[~HOLE], np.eye(3)[GROUP[~HOLE]])


def test_labels_that_cannot_be_sorted_are_refused():
    with pytest.raises(ml.InputError, match="Timestamp and date values"):
        mean_of(lambda y: y, Y, cov=ml.cluster(np.array([pd.Timestamp(2021, 1, 1), *DAYS[1:]], object)))


@pytest.mark.parametrize(
    "pick",
    [lambda rates, g: rates[g], lambda rates, g: jax.lax.switch(g, [lambda i=i: rates[i] for i in range(3)])],
    ids=["index", "switch"],
)
@pytest.mark.parametrize("count", [COUNT, np.arange(N) < 7], ids=["integer", "boolean"])
def test_other_columns_are_floats_beside_an_index_and_a_mask(pick, count):
    def poisson(rates, row):
        rate = pick(rates, row["g"])
        return jnp.where(~row["skip"], jax.scipy.special.xlogy(row["count"], rate) - rate, 0)

    fit = ml.mle(poisson, {"g": GROUP, "count": count, "skip": HOLE}, ml.positive(np.ones(3)))
    assert_allclose(fit.params, [count[(group == GROUP) & ~HOLE].mean() for group in range(3)], rtol=1e-6)


def test_the_same_pandas_index_in_another_order_is_refused():
    frame = pd.DataFrame({"y": [4.0, 3, 2, 1], "w": [1.0, 1, 1, 7]})
    ordered, loglik = frame.sort_values("y"), lambda mean, row: -((row["y"] - mean) ** 2) / 2
    for data, options in [
        (ordered, {"weights": frame["w"]}),
        (ordered, {"cov": ml.cluster(frame["w"])}),
        (ml.design(ordered, y="y"), {"frequencies": frame["w"]}),
        ({"y": ordered["y"], "other": frame.set_axis([*"abcd"]), "x": frame}, {}),
    ]:
        with pytest.raises(ml.InputError, match="same pandas index in different orders"):
            ml.mle(loglik, data, 0.0, **options)
    same = ordered["w"]
    for weights in (same, pd.Index(same), same.set_axis([*"abcd"]), same.set_axis(same.index.astype("Int64"))):
        assert_allclose(ml.mle(loglik, ordered, 0.0, weights=weights).params, 1.6)


def test_xlogy_takes_an_index_or_an_integer_constant():
    def loglik(p, group):
        return jax.scipy.special.xlogy(group, p[group]) + jax.scipy.special.xlog1py(2, -p[group])

    fit = ml.mle(loglik, GROUP[GROUP > 0], ml.bounded(np.full(3, 0.3), 0, 1), fixed={"theta[0]": 0.5})
    assert_allclose(fit.params[1:], [1 / 3, 2 / 4])


def test_a_negative_power_of_integers_beside_an_index():
    fit = ml.mle(lambda b, row: -((row["n"] ** -1 - b[row["g"]]) ** 2), {"n": COUNT, "g": GROUP}, np.zeros(3))
    assert_allclose(fit.params, [(1 / COUNT[group == GROUP]).mean() for group in range(3)])


def test_many_integer_columns_are_widened_in_one_trace():
    seen, data = [], {"g": GROUP} | {f"n{i}": COUNT + i for i in range(100)}

    def squares(means, row):
        seen.append({value.dtype.kind for name, value in row.items() if name != "g"})
        return -((means[row["g"]] - sum(row[f"n{i}"] * row[f"n{i}"] for i in range(100))) ** 2)

    ml.mle(squares, data, np.zeros(3))
    assert len(seen) <= 3
    assert seen[-1] == {"f"}


def test_categories_that_are_numbers_keep_their_values():
    frame = pd.DataFrame({"v": pd.Categorical(holed(COUNT * 10))})
    assert_allclose(mean_of(lambda row: row["v"], frame, missing="drop").params, 10 * COUNT[~HOLE].mean())


@pytest.mark.parametrize(
    "use",
    [
        lambda g: 0.5 * g,
        lambda g: g == "east",
        lambda g: jnp.arange(3.0)[g] + (g != "east"),
        lambda g: g in ("east", "west"),
    ],
)
def test_categories_are_neither_numbers_nor_labels(use):
    with pytest.raises(ml.InputError, match="'g' holds categories"):
        mean_of(lambda row: use(row["g"]) + row["y"], pd.DataFrame({"g": pd.Categorical(LABELS), "y": Y}))


@pytest.mark.parametrize("values", [LABELS, DAYS], ids=["text", "dates"])
def test_text_and_dates_where_numbers_are_needed(table, values):
    uses = [lambda v: v, jnp.log, lambda v: v == "east", lambda v: jnp.ones(3)[v], lambda v: jnp.where(v, 1, 0)]
    for use in [*uses, lambda v: v.year, lambda v: jnp.stack([v, v])[0], lambda v: 2**v, abs, float]:
        with pytest.raises(ml.InputError, match=r"'v' holds .* where real numbers are needed"):
            mean_of(lambda row, use=use: use(row["v"]) + row["y"], table({"v": values, "y": Y}))


def test_a_series_as_a_start_gives_labels():
    start = {"beta": pd.Series(0.0, ["age", "größe"])}
    fit = ml.mle(lambda p, row: regression(p["beta"], row), {"x": X, "y": Y}, start, fixed={"beta[größe]": 0})
    assert fit.names == ("beta[age]", "beta[größe]")
    assert_allclose(fit.params["beta"], [*least_squares(X[:, :1], Y), 0])


BAD_DATA = {
    "'y' has 11 rows, but 'x' has 12": {"x": X, "y": Y[1:]},
    "no rows": {"x": X[:0], "y": Y[:0]},
    "no rows: column 'x'": pd.DataFrame({"x": [], "y": []}),
    "no columns": {},
    "hold no columns": None,
    r"'x' is missing.*row 4": {"x": np.where(HOLE[:, None], np.nan, X), "y": Y},
    r"'y' is infinite.*row 4": {"x": X, "y": np.where(HOLE, -np.inf, Y)},
    "'y' is a single float": {"x": X, "y": 1.0},
    "'x' has rows that differ": {"x": [[1.0], [1.0, 2.0]], "y": Y[:2]},
    "'y' holds complex": {"x": X, "y": Y * 1j},
    "'y' holds text": {"x": X, "y": [*Y[1:], "n/a"]},
    "'x' is a sparse matrix": {"x": scipy.sparse.csr_array(X), "y": Y},
    "lazy": pl.LazyFrame({"y": Y}),
    "repeats a column name": pd.DataFrame(X, columns=["y", "y"]),
    "is a single str": "data.csv",
    "asks for 'y', .* Did you mean 'yy'": {"x": X, "yy": Y},
}


@pytest.mark.parametrize("cause", BAD_DATA)
def test_bad_data(cause):
    with pytest.raises(ml.InputError, match=cause):
        ml.mle(regression, BAD_DATA[cause], np.zeros(2))


BAD_OPTIONS = {
    r"weights is negative.*row 4": {"weights": np.where(HOLE, -1, 1)},
    "frequencies is negative": {"frequencies": -COUNT},
    "frequencies is not a whole number": {"frequencies": COUNT / 2},
    "weights is zero in all": {"weights": np.zeros(N)},
    "'weights' is missing": {"weights": holed(COUNT)},
    "'weights' is infinite": {"weights": np.where(HOLE, np.inf, 1)},
    "'weights' holds text": {"weights": LABELS},
    "one value for each of 12 rows": {"weights": COUNT[1:]},
    "weights names 'w', which is not a column": {"weights": "w"},
    "missing must be": {"missing": "omit"},
    "cov must be": {"cov": "robust"},
    "fixed must be a dict": {"fixed": ["theta"]},
    r"fixed names 'theta\[2\]'": {"fixed": {"theta[2]": 0}},
    r"shape \(2,\) for theta": {"fixed": {"theta": [1, 2, 3]}},
    "not finite": {"fixed": {"theta[0]": np.nan}},
    "two different values": {"fixed": {"theta": 0, "theta[0]": 1}},
    "starts must be": {"starts": 0},
}


@pytest.mark.parametrize("cause", BAD_OPTIONS)
def test_bad_options(cause):
    with pytest.raises(ml.InputError, match=cause):
        ml.mle(regression, {"x": X, "y": Y}, np.zeros(2), **BAD_OPTIONS[cause])


BAD_STARTS = {
    "start of a is 0, but must lie strictly between 0 and inf": ml.positive(0.0),
    r"a\[1\] is 2, but must lie strictly between 0 and 1": ml.bounded([0.5, 2], 0, 1),
    "lower limit of a must be below": ml.bounded(0.5, 1, 0),
    "limits of a must be numbers that fit": ml.bounded(0.5, [0, 0], 1),
    "a must be strictly increasing": ml.ordered([1, 1]),
    "a must be a vector": ml.ordered(1.0),
    "a must be positive, with a sum of 1": ml.simplex([0.5, 0.6]),
    "a must be symmetric and positive definite": ml.positive_definite([[1, 2], [2, 1]]),
    "a must be a square matrix": ml.positive_definite(np.ones((2, 3))),
    "a is nan": np.nan,
    "a must be a real number": "one",
    "no parameters": None,
}


@pytest.mark.parametrize("cause", BAD_STARTS)
def test_bad_starts(cause):
    with pytest.raises(ml.InputError, match=cause):
        ml.mle(lambda p, y: -jnp.sum((y - p["a"]) ** 2), Y, {"a": BAD_STARTS[cause]})


BAD_FUNCTIONS = {
    "must be a function": "y ~ x",
    r"one number .* shape \(2,\)": lambda p, row: row["x"] * p["b"],
    "returned 2 values": lambda p, row: (row["y"], p["b"][0]),
    "lack a return statement": lambda p, row: None,
    "not complex": lambda p, row: 1j * row["y"] * p["b"][0],
    "written for all rows at once": lambda p, row: -jnp.sum((row["y"] - row["x"][:, 0] * p["b"][0]) ** 2),
    "does not use its row": lambda p, row: -jnp.sum((Y - X @ p["b"]) ** 2),
    r"(?s)NumPy or SciPy.*line \d+: .*np.exp": lambda p, row: np.exp(row["x"] @ p["b"]),
    "Python if": lambda p, row: p["b"][0] if row["y"] > 0 else p["b"][1],
    "math module": lambda p, row: math.exp(row["x"] @ p["b"]),
    "index of a list": lambda p, row: [1.0, 2.0, 3.0][row["g"]],
    "selects with a mask": lambda p, row: p["b"][row["x"] > 0].sum(),
    "store it as integers": lambda p, row: p["b"][row["y"]],
    "in the wrong place": lambda row, p: row["x"] @ p["b"],
    "several columns as a vector": lambda p, row: row[["y", "g"]] @ p["b"],
    "Did you mean 0": lambda p, row: row["0"],
    "not row.age": lambda p, row: row.y,
    "called with two arguments": lambda p: p["b"][0],
    "write 1.0 . mask": lambda p, row: jnp.where(~row["flag"], -row["flag"], p["b"][0]),
    "applies ~ to column 'g'": lambda p, row: jnp.where(~row["g"], p["b"][0], p["b"][1]),
    "~ needs a boolean column": lambda p, row: jnp.where(~row["y"], p["b"][0], p["b"][1]),
    r"index 2 from column 'g' is outside an array of shape \(2,\)": lambda p, row: group_means(p["b"], row),
    r"is NaN in \d of 12 rows": lambda p, row: jnp.log(row["y"] + p["b"][0]),
    r"no finite derivative in b\[0\]": lambda p, row: row["y"] * jnp.sqrt(-(p["b"][0] ** 2)) - p["b"][1] ** 2,
    "cannot differentiate": lambda p, row: jax.pure_callback(np.sin, row["y"], p["b"][0]) * row["y"],
}


@pytest.mark.parametrize("cause", BAD_FUNCTIONS)
def test_bad_functions(cause):
    with pytest.raises(ml.InputError, match=cause):
        ml.mle(BAD_FUNCTIONS[cause], {"x": X, "y": Y, "g": GROUP, "flag": FLAG, 0: Y}, {"b": np.zeros(2)})


TABLE = np.array([1, 0])
LOOKUPS = {
    "picks a parameter": lambda b, g: b[jnp.asarray(TABLE)[g]],
    "enters as a number": lambda b, g: b[0] + b[1] * jnp.asarray(TABLE)[g],
    "is a mask": lambda b, g: jnp.where(jnp.asarray(TABLE > 0)[g], b[0], b[1]),
    "is compared": lambda b, g: jnp.where(jnp.asarray(1.0 * TABLE)[g] > 0.5, b[0], b[1]),
    "is cast": lambda b, g: b[jnp.asarray(1.0 * TABLE)[g].astype(int)],
    "is in a branch": lambda b, g: jax.lax.cond(g > 0, lambda: b[jnp.asarray(TABLE)[g]], lambda: b[1]),
    "is one of several": lambda b, g: b[jnp.asarray(TABLE)[jnp.stack([g, 0 * g])]] @ jnp.array([1, 0.0]),
}


@pytest.mark.parametrize("use", LOOKUPS)
def test_an_index_beyond_integers_is_refused_unless_its_branch_is_unused(use):
    data, squares = {"y": Y, "g": GROUP}, lambda mean: lambda b, row: -((row["y"] - mean(b, row["g"])) ** 2)
    with pytest.raises(ml.InputError, match="is NaN in" if "branch" in use else "column 'g' is outside an array"):
        ml.mle(squares(LOOKUPS[use]), data, np.zeros(2))
    fit = ml.mle(squares(lambda b, g: jnp.where(g < 2, LOOKUPS[use](b, g), 0)), data, np.zeros(2))
    assert_allclose([LOOKUPS[use](jnp.asarray(fit.params), g) for g in (0, 1)], [Y[g == GROUP].mean() for g in (0, 1)])


def test_padding_that_is_masked_may_lie_outside_a_table():
    table, padded = jnp.asarray(TABLE), np.column_stack([GROUP % 2, np.full(GROUP.size, 2)])
    for mean in (
        lambda b, g: jnp.where(g < 2, b[table[g]], 0).sum(),
        lambda b, g: jnp.where(((g < 2) & (table > 0)[g]).any(), b[1], b[0]),
    ):
        fit = ml.mle(lambda b, row, mean=mean: -((row[0] - mean(b, row[1])) ** 2), (Y, padded), np.zeros(2))
        assert_allclose(fit.params, [Y[GROUP % 2 == 1].mean(), Y[GROUP % 2 == 0].mean()])


@pytest.mark.parametrize("pick", [lambda b, g: b[g].sum(), lambda b, g: b[g[1]], lambda b, g: jnp.take(b, g[1])])
def test_a_negative_code_picks_no_parameter_however_it_is_spelt(pick):
    with pytest.raises(ml.InputError, match=r"index .*-1.* is outside an array"):
        ml.mle(lambda b, row: -((row[0] - pick(b, row[1])) ** 2), (Y, np.c_[GROUP % 2, GROUP - 1]), np.zeros(2))


def test_32_bit_mode_is_refused():
    with jax.enable_x64(False), pytest.raises(ml.InputError, match="32-bit mode"):
        mean_of(lambda y: y, Y)


def test_a_float32_closure_warns():
    offsets = jnp.full(3, 0.5, jnp.float32)
    with pytest.warns(UserWarning, match="float32") as caught:
        fit = mean_of(lambda y: y + offsets.sum(), Y)
    assert [warning.filename for warning in caught] == [__file__]
    assert_allclose(fit.params, Y.mean() + 1.5)
