import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import mlestat as ml

ROOT = Path(ml.__file__).parent
LAYERS = [
    *("errors", "precision", "extras", "numerics", "special", "inputs", "engine", "solver", "covariance"),
    *("fitting", "inference", "results", "storage", "estimators", "families"),
]


def imports():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    graph = {}
    for module, path in modules.items():
        statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = {
            f"{node.module}{tail}" for node in statements for alias in node.names for tail in ("", f".{alias.name}")
        }
        graph[module] = {name.removeprefix("mlestat.") for name in names if name.startswith("mlestat.")} & set(modules)
    return {module: used for module, used in graph.items() if module != "__init__"}


def test_imports_run_one_way():
    graph, layer = imports(), lambda module: LAYERS.index(module.partition(".")[0])
    assert [(module, other) for module, used in graph.items() for other in used if layer(other) > layer(module)] == []
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_a_first_fit_loads_no_slow_library():
    script = (
        "import sys, mlestat as ml; str(ml.mle(lambda m, y: -(y - m) ** 2, [1.0, 2.0], 0.0));"
        "print(*{'scipy.special', 'scipy.stats', 'optax', 'pandas', 'matplotlib', 'tqdm'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
