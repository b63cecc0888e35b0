"""A table with its heading and notes, as text, HTML, Markdown or LaTeX."""

import html
import re
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

_LATEX = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
        **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # at the start of a row they would bind to the line break
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as text and shows as HTML in a notebook. All cells are plain text, escaped in each format."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    facts: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def to_text(self) -> str:
        table = [[_one_line(cell) for cell in row] for row in [self.header, *self.rows]]
        widths = [max(map(_width, column)) for column in zip(*table)]
        lines = []
        for label, *cells in table:
            padded = [" " * (width - _width(cell)) + cell for cell, width in zip(cells, widths[1:])]
            lines.append("  ".join([label + " " * (widths[0] - _width(label)), *padded]).rstrip())
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        indent = max(map(len, self.facts), default=0) + 2
        facts = [f"{name:{indent}}{value}" for name, value in self.facts.items()]
        notes = [textwrap.fill(note, max(len(rule), 72)) for note in self.notes]
        return "\n".join([self.title, *facts, "", lines[0], rule, *lines[1:], *([rule, *notes] if notes else [])])

    def to_html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            label, *rest = map(html.escape, cells)
            others = "".join(f'<{tag} style="text-align: right">{cell}</{tag}>' for cell in rest)
            return f'<tr><th style="text-align: left">{label}</th>{others}</tr>'

        facts = "".join(f"<br>{html.escape(fact)}" for fact in self._facts())
        return "\n".join(
            [
                # These classes keep a notebook from typesetting what lies between two dollar signs.
                '<div class="tex2jax_ignore mathjax_ignore">',
                f"<p><b>{html.escape(self.title)}</b>{facts}</p>",
                f"<table>\n<thead>{line(self.header, 'th')}</thead>\n<tbody>",
                *(line(row, "td") for row in self.rows),
                "</tbody>\n</table>",
                *(f"<p>{html.escape(note)}</p>" for note in self.notes),
                "</div>",
            ]
        )

    def to_markdown(self) -> str:
        escape = lambda text: re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", _one_line(text))
        header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in [self.header, *self.rows])
        table = "\n".join([header, "|:--|" + "--:|" * (len(self.header) - 1), *rows])
        facts = "\n".join(f"- {escape(fact)}" for fact in self._facts())
        return "\n\n".join(filter(None, [f"**{escape(self.title)}**", facts, table, *map(escape, self.notes)]))

    def to_latex(self) -> str:
        """A `tabular` that needs no package, with the facts and notes in a paragraph below it."""
        escape = lambda text: _one_line(text).translate(_LATEX)
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in [self.header, *self.rows])
        remarks = " ".join([*(f"{part}." for part in [self.title, *self._facts()]), *self.notes])
        opening = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        closing = [r"\hline", r"\end{tabular}", "", rf"{{\footnotesize {escape(remarks)}\par}}"]
        return "\n".join([opening, r"\hline", header, r"\hline", *rows, *closing])

    def _facts(self) -> list[str]:
        return [f"{name}: {value}" for name, value in self.facts.items()]

    __str__ = __repr__ = to_text
    _repr_html_ = to_html


def format_number(value: float, error: float = np.nan) -> str:
    """Four significant digits, or as many more as it takes to show two of the standard error."""
    digits = 4
    if 0 < error < abs(value) < np.inf:
        digits = min(max(digits, int(np.log10(abs(value)) // 1 - np.log10(error) // 1) + 2), 16)
    if 10**digits <= abs(value) < 1e7:
        return f"{value:.0f}"
    return "NaN" if np.isnan(value) else f"{value + 0.0:#.{digits}g}".rstrip(".")


def format_pvalue(value: float) -> str:
    return "NaN" if np.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def limit_headings(level: float) -> list[str]:
    return [f"{50 * (1 + side * level):g}%" for side in (-1, 1)]


def _one_line(text: str) -> str:
    return " ".join(text.splitlines()).replace("\t", " ")


def _width(text: str) -> int:
    return sum((1 + (unicodedata.east_asian_width(c) in "WF")) * (not unicodedata.combining(c)) for c in text)
