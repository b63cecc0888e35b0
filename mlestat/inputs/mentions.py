"""The names that a formula mentions, known before it is evaluated.

formulaic's own list cuts a name such as `Sepal.Length` at the dot, and misses the columns of `(a > b).astype(int)`.
"""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_GAP_METHODS = {"fillna", "isna", "isnull", "notna", "notnull"}
_NEIGHBOURLY = {"lag", "shift", "diff", "pct_change", "rolling", "ewm", "cumsum", "cumprod"}
_STRING_OR_QUOTED_NAME = re.compile(r"""'[^']*'|"[^"]*"|`([^`]*)`""")


@dataclass
class Mentions:
    columns: list[str] = field(default_factory=list)  # bare or quoted names, which can be nothing but columns
    values: list[str] = field(default_factory=list)  # columns, or variables of the caller
    functions: list[str] = field(default_factory=list)
    strict: set[str] = field(default_factory=set)  # used in some way other than to test or fill its gaps
    neighbourly: set[str] = field(default_factory=set)  # functions that look at other rows by position

    @classmethod
    def find(cls, names: Iterable[str], expressions: Iterable[str]) -> "Mentions":
        mentions = cls(columns=list(names))
        mentions.strict.update(mentions.columns)
        for expression in expressions:
            code = _STRING_OR_QUOTED_NAME.sub(lambda m: m[0] if m[1] is None else f"Q({m[1]!r})", expression)
            mentions._visit(ast.parse(code.strip(), mode="eval"))
        return mentions

    def _visit(self, node: ast.AST, is_strict: bool = True) -> None:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]) | ast.Name(name):
                (self.values if isinstance(node, ast.Name) else self.columns).append(name)
                self.strict.update([name] * is_strict)
            case ast.Call(ast.Name(name), arguments, keywords):
                self.functions.append(name)
                self.neighbourly |= {name} & _NEIGHBOURLY
                for child in [*arguments, *keywords]:
                    self._visit(child)
            case ast.Attribute(owner, name):
                self.neighbourly |= {name} & _NEIGHBOURLY
                self._visit(owner, name not in _GAP_METHODS)
            case _:
                for part in ast.iter_child_nodes(node):
                    self._visit(part)
