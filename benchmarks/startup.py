"""What compiling costs: a whole script, the first call of each kind, and the memory that many models leave behind."""

import resource
import subprocess
import sys
import time
from statistics import median

import numpy as np

from benchmarks import harness

DATA = """
import numpy as np
random = np.random.default_rng(0)
x = random.standard_normal((500, 5))
y = 1.0 * (random.logistic(size=500) < x.sum(axis=1) / 2)
"""
SCRIPTS = {
    "mlestat": """
import jax, mlestat as ml
loglik = lambda beta, row: row["y"] * (row["x"] @ beta) - jax.nn.softplus(row["x"] @ beta)
print(ml.mle(loglik, {"x": x, "y": y}, np.zeros(5)))
""",
    "statsmodels": """
import statsmodels.api as sm
print(sm.Logit(y, x).fit(disp=False).summary())
""",
}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def whole_process():
    run = lambda tool: subprocess.run([sys.executable, "-c", DATA + SCRIPTS[tool]], check=True, capture_output=True)
    rounds = [[seconds(lambda tool=tool: run(tool)) for tool in SCRIPTS] for _ in range(5)]
    own, other = map(median, zip(*rounds))
    print(f"Import, fit and print: {own:.2f} s, statsmodels {other:.2f} s, ratio {other / own:.2f}x, target 1.3x")
    return other / own >= 1.3


def first_calls(name, columns):
    import mlestat as ml
    from benchmarks.models import MODELS

    model, fits = MODELS[name], []
    data = model.simulate(np.random.default_rng(0), 2000, columns)
    calls = {
        "fit": lambda: fits.append(ml.mle(model.loglik, data, model.init(columns))),
        "with_cov": lambda: fits[0].with_cov("sandwich"),
        "delta": lambda: fits[0].delta(lambda p: next(iter(p.values())) ** 2).confint(),
        "profile": lambda: fits[0].confint(method="profile"),
        "test": lambda: fits[0].test({fits[0].names[1]: 0.5}, method="lr"),
    }
    return {label: seconds(call) for label, call in calls.items()}


def all_first_calls():
    met = True
    for name in ("logit", "tobit", "weibull", "zinb", "multinomial", "mixture"):
        times = harness.in_fresh_process(first_calls, name, 5)
        print(f"First calls, {name:12}", *(f"{label} {value:.2f} s" for label, value in times.items()), sep="  ")
        met &= times.pop("fit") < 2 and max(times.values()) < 1
    return met


def many_models(count=1000):
    import mlestat as ml

    random, peaks = np.random.default_rng(0), []
    for number in range(count):
        rows, columns, curve = random.integers(100, 5000), random.integers(1, 9), 1 + number / count
        data = {"x": random.standard_normal((rows, columns)), "y": random.standard_normal(rows)}
        ml.mle(lambda b, row, curve=curve: -curve * (row["y"] - row["x"] @ b) ** 2, data, np.zeros(columns))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
    shown = ", ".join(f"{peaks[done - 1]:.0f} MB after {done:,}" for done in (count // 10, count // 2, count))
    print(f"Peak memory over different models: {shown}")
    return peaks[-1] < 1.1 * peaks[count // 2]


if __name__ == "__main__":
    sys.exit(not all([whole_process(), all_first_calls(), harness.in_fresh_process(many_models)]))
