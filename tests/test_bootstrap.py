import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from models import NORMAL, THREE, counts, exponential, instruments, linear_iv, log_rate, normal, poisson
from numpy.testing import assert_allclose
from scipy import stats

import mlestat as ml

Y = np.random.default_rng(0).exponential(2, 60)


def mean_of(y, **options):
    return ml.mle(lambda mean, y: -((y - mean) ** 2) / 2, y, 0.0, **options)


@pytest.mark.slow
def test_intervals_match_scipy_and_the_definition_of_the_studentised_one():
    result = ml.mle(normal, Y, NORMAL).bootstrap(20_000)
    variance = result.delta(lambda p: p["sigma"] ** 2)
    assert result.se["mu"] == pytest.approx(Y.std() / np.sqrt(60), rel=0.02)
    assert variance.bias == pytest.approx(-Y.var() / 60, abs=0.03)
    for method in ("percentile", "bca"):
        want = stats.bootstrap([Y], np.mean, n_resamples=50_000, method=method, rng=0).confidence_interval
        assert_allclose(result.confint(method=method)["mu"], want, atol=0.03)
    want = stats.bootstrap([Y], np.var, n_resamples=50_000, rng=0).confidence_interval
    assert_allclose(variance.confint(method="bca"), want, rtol=0.03)
    draws = np.random.default_rng(1).choice(Y, (50_000, 60))
    pivots = np.quantile((draws.mean(axis=1) - Y.mean()) / draws.std(axis=1), [0.975, 0.025])
    assert_allclose(result.confint(method="studentised")["mu"], Y.mean() - pivots * Y.std(), atol=0.025)
    assert result.to_frame().term.tolist() == ["mu", "sigma"]


@pytest.mark.parametrize("rows", [pytest.param(40, marks=pytest.mark.slow), 2000])
def test_each_replicate_is_the_fit_of_its_resample(rows):
    data = counts(rows)
    replicates = ml.mle(poisson, data, THREE).bootstrap(14, seed=5).replicates["beta"]
    for member, replicate in enumerate(replicates):
        drawn = np.random.default_rng([5, member]).integers(rows, size=rows)
        assert_allclose(replicate, sm.Poisson(data["y"][drawn], data["x"][drawn]).fit(disp=0).params, atol=1e-9)


@pytest.mark.slow
def test_a_seed_gives_the_same_replicates_in_any_batch():
    fit = mean_of(Y)
    replicates = fit.bootstrap(50, seed=3).replicates
    assert_allclose(fit.bootstrap(50, seed=3, batch_size=7).replicates, replicates, rtol=1e-12)
    assert_allclose(fit.bootstrap(5, seed=3).replicates, replicates[:5], rtol=1e-12)
    assert not np.allclose(fit.bootstrap(5, seed=4).replicates, replicates[:5])


@pytest.mark.slow
def test_frequencies_are_resampled_as_rows_and_weights_travel_with_theirs():
    repeats = 1 + np.arange(60) % 4
    for options in ({"frequencies": repeats}, {"weights": repeats}):
        fit = mean_of(Y, cov="sandwich", **options)
        assert fit.bootstrap(3000).se == pytest.approx(fit.se, rel=0.05)


@pytest.mark.slow
def test_the_scheme_follows_the_covariance():
    random = np.random.default_rng(0)
    y = random.normal(size=40).repeat(10) + random.normal(size=400)
    for cov, scheme, factor in [
        (ml.cluster(np.arange(400) // 10), "40 clusters", 39 / 40),
        (ml.hac(19), "blocks of 20", 1),
    ]:
        fit = mean_of(y, cov=cov)
        result = fit.bootstrap(3000)
        assert scheme in str(result)
        assert result.se == pytest.approx(fit.se * factor**0.5, rel=0.06)
        assert_allclose(result.confint(method="studentised"), fit.confint(), atol=0.5 * fit.se)
        alone = fit.bootstrap(8)
        assert_allclose(alone.replicates, result.replicates[:8])
        assert_allclose(alone._replicates.se, result._replicates.se[:8])


@pytest.mark.slow
def test_the_parametric_studentised_interval_is_exact_for_a_scale():
    fit = ml.mle(exponential, Y[:8], ml.positive(1.0))
    result = fit.bootstrap(10_000, simulate=lambda key, rate, _: jax.random.exponential(key) / rate)
    assert_allclose(result.confint(method="studentised"), stats.gamma.ppf([0.025, 0.975], 8) / Y[:8].sum(), rtol=0.04)


@pytest.mark.slow
def test_over_identified_moments_are_recentred():
    fit = ml.gmm(linear_iv, instruments(800, invalid=1.5), THREE)
    assert fit.j_test().pvalue < 1e-10
    assert_allclose(fit.bootstrap(800).se["beta"], fit.se["beta"], rtol=0.1)


def test_failed_replicates_are_counted_and_reported():
    with pytest.warns(UserWarning, match="no_maximum"):
        result = ml.mle(log_rate, [0, 0, 0, 1, 2], 0.0).bootstrap(200)
    assert result.failed == np.isnan(result.replicates).sum() == result.failures["no_maximum"]
    assert result.failed / 200 == pytest.approx(0.6**5, abs=0.05)
    assert f"{result.failed} failed" in str(result)
    assert np.isfinite(result.delta(jnp.exp).se)


def test_invalid_requests_are_refused():
    with pytest.raises(ml.InputError, match="inconsistent"):
        ml.mle(normal, -Y, NORMAL | {"mu": ml.positive(1.0)}).bootstrap(100)
    for options, message in [
        ({"method": "clusters"}, "name them first"),
        ({"method": "parametric"}, "needs simulate"),
        ({"method": "rows", "block_length": 3}, "takes no block_length"),
        ({"reps": 1}, "reps must be"),
        ({"simulate": lambda key, p, y: y}, "changes none"),
    ]:
        with pytest.raises(ml.InputError, match=message):
            mean_of(Y).bootstrap(**options)


@pytest.mark.slow
def test_intervals_cover():
    samples = np.random.default_rng(0).gamma(4, 0.25, (120, 60))
    results = [mean_of(y, cov="sandwich").bootstrap(300, seed=i) for i, y in enumerate(samples)]
    for method in ("percentile", "bca", "studentised"):
        low, high = np.transpose([result.confint(0.9, method) for result in results])
        assert np.mean((low < 1) & (high > 1)) == pytest.approx(0.9, abs=0.06)


def test_resampling_the_clusters_of_fixed_effects_gives_the_slopes_of_demeaned_data():
    group = np.arange(120) % 12
    x, y = np.random.default_rng(0).normal(size=(2, 120))
    data, cov = {"x": x, "y": x + y + group, "group": group}, ml.cluster(group)
    residual = lambda p, row: row["y"] - p["slope"] * row["x"] - p["effects"][row["group"]]
    init = {"slope": 0.0, "effects": np.zeros(12)}
    replicates = ml.mle(lambda p, row: -(residual(p, row) ** 2) / 2, data, init, cov=cov).bootstrap(30)
    within = [data[key] - np.bincount(group, data[key])[group] / 10 for key in "xy"]
    want = ml.mle(lambda slope, row: -((row[1] - slope * row[0]) ** 2) / 2, within, 0.0, cov=cov).bootstrap(30)
    assert_allclose(replicates.replicates["slope"], want.replicates, rtol=1e-6)
    assert np.isnan(replicates.se["effects"]).all() and "Only one cluster" in str(replicates)

    conditions = lambda p, row: residual(p, row) * jnp.append(jnp.arange(12) == row["group"], row["x"] ** np.r_[1, 3])
    with pytest.raises(ml.InputError, match="Only one cluster"):
        ml.gmm(conditions, data, init, weighting=np.eye(14), cov=cov).bootstrap(30)
