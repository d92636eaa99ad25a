"""Streaming classification and regression scores, and their tables."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich import box
from rich.console import Console
from rich.table import Table

from ..io.cells import parse_numbers
from .report import escape_text

MAX_CLASSES_SHOWN = 50
MAX_CLASSES_IN_JSON_MATRIX = 1000


def make_table(*headings: str, text_columns: int = 1, title: str | None = None) -> Table:
    """The first `text_columns` columns are left-aligned, and the rest right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", title_style="bold", show_edge=False)
    table.min_width = len(title or "")
    for index, heading in enumerate(headings):
        table.add_column(
            escape_text(heading), justify="left" if index < text_columns else "right", overflow="fold"
        )
    return table


class ClassificationScores:
    def __init__(self, labels: pa.Array) -> None:
        self.names: list[str] = labels.cast(pa.string()).to_pylist()
        self.model_class_count = len(self.names)
        self._codes = {name: code for code, name in enumerate(self.names)}
        numbers = parse_numbers(pa.array(self.names)).tolist()
        occurrences = Counter(numbers)
        # 1.0 and 1 are the same label, unless the model has both as classes.
        self._by_number = {
            n: code for code, n in enumerate(numbers) if occurrences[n] == 1 and abs(n) < 2**53
        }
        self._pair_counts: Counter[tuple[int, int]] = Counter()

    def add(self, targets: pa.Array, predicted: np.ndarray) -> None:
        encoded = pc.dictionary_encode(targets)
        label_names = encoded.dictionary.cast(pa.string())
        codes = np.array(
            list(map(self._encode_label, label_names.to_pylist(), parse_numbers(label_names).tolist())),
            np.int64,
        )
        cells, counts = np.unique(
            codes[encoded.indices.to_numpy()] * self.model_class_count + predicted, return_counts=True
        )
        for cell, number in zip(cells.tolist(), counts.tolist(), strict=True):
            self._pair_counts[divmod(cell, self.model_class_count)] += number

    def _encode_label(self, name: str, number: float) -> int:
        if name not in self._codes:
            self._codes[name] = self._by_number.get(number, len(self.names))
            if self._codes[name] == len(self.names):
                self.names.append(name)
        return self._codes[name]

    def summarize(self) -> dict[str, Any]:
        n = len(self.names)
        support, predicted_counts = [0] * n, [0] * n
        for (true, predicted), number in self._pair_counts.items():
            support[true] += number
            predicted_counts[predicted] += number
        correct = [self._pair_counts[code, code] for code in range(n)]
        recall, precision = (
            [
                correct_count / total if total else None
                for correct_count, total in zip(correct, totals, strict=True)
            ]
            for totals in (support, predicted_counts)
        )
        is_small = n <= MAX_CLASSES_IN_JSON_MATRIX
        return {
            "rows": sum(support),
            "correct": sum(correct),
            "errors": sum(support) - sum(correct),
            "accuracy": sum(correct) / sum(support),
            "balanced_accuracy": float(np.mean([value for value in recall if value is not None])),
            "classes": self.names,
            "support": dict(zip(self.names, support, strict=True)),
            "recall": dict(zip(self.names, recall, strict=True)),
            "precision": dict(zip(self.names, precision, strict=True)),
            "confusion_matrix": [[self._pair_counts[t, p] for p in range(n)] for t in range(n)]
            if is_small
            else None,
        }

    def print_summary(self, console: Console) -> None:
        result = self.summarize()
        console.print(
            f"[bold]Accuracy {result['accuracy']:.2%}[/]: {result['correct']:,} of {result['rows']:,} "
            f"correct, {result['errors']:,} wrong. Balanced accuracy {result['balanced_accuracy']:.2%}.\n",
            highlight=False,
        )
        names, title = self.names, None
        if len(names) > MAX_CLASSES_SHOWN:
            present = [name for name in names if result["support"][name]]
            names = sorted(present, key=result["recall"].get)[:MAX_CLASSES_SHOWN]
            title = f"The {len(names)} lowest recalls; --json gives all"
        table = make_table("class", "rows", "recall", "precision", title=title)
        for name in names:
            rates = (
                "-" if (x := result[key][name]) is None else f"{x:.1%}" for key in ("recall", "precision")
            )
            table.add_row(escape_text(name), f"{result['support'][name]:,}", *rates)
        console.print(table, "", self._build_confusion_table(result["confusion_matrix"], console.width))

    def _build_confusion_table(self, matrix: list[list[int]] | None, max_width: int) -> Table:
        digits, longest = len(str(max(self._pair_counts.values()))), max(map(len, self.names))
        numbered = [f"#{code + 1}" for code in range(len(self.names))]
        for headings in (self.names, numbered):
            width = longest + 6 + sum(max(digits, len(heading)) + 3 for heading in headings)
            if matrix and width <= max_width:
                table = make_table(
                    "", *headings, title="Confusion matrix (true class down, predicted across)"
                )
                for name, heading, row in zip(self.names, headings, matrix, strict=True):
                    table.add_row(
                        escape_text(name if heading is name else f"{heading} {name}"), *map(str, row)
                    )
                return table
        table = make_table(
            "true",
            "predicted",
            "rows",
            text_columns=2,
            title="The most frequent confusions; --json gives the matrix",
        )
        error_counts = Counter(
            {pair: number for pair, number in self._pair_counts.items() if pair[0] != pair[1]}
        )
        for (true, predicted), number in error_counts.most_common(15):
            table.add_row(escape_text(self.names[true]), escape_text(self.names[predicted]), f"{number:,}")
        return table


class RegressionScores:
    def __init__(self) -> None:
        self._row_count = 0
        self._absolute_error = self._squared_error = self._max_error = 0.0
        self._mean = self._total_sum_of_squares = 0.0

    def add(self, targets: pa.Array, predicted: np.ndarray) -> None:
        values = targets.to_numpy()
        errors = np.abs(values - predicted)
        self._absolute_error += errors.sum()
        self._squared_error += np.square(errors).sum()
        self._max_error = max(self._max_error, errors.max())
        # Pooled from each batch's variance, since a raw sum of squares suffers from cancellation.
        shift, batch_fraction = values.mean() - self._mean, len(values) / (self._row_count + len(values))
        self._total_sum_of_squares += values.var() * len(values) + shift**2 * self._row_count * batch_fraction
        self._mean += shift * batch_fraction
        self._row_count += len(values)

    def summarize(self) -> dict[str, Any]:
        return {
            "rows": self._row_count,
            "mae": self._absolute_error / self._row_count,
            "rmse": (self._squared_error / self._row_count) ** 0.5,
            "max_error": self._max_error,
            "r2": 1 - self._squared_error / self._total_sum_of_squares
            if self._total_sum_of_squares
            else None,
        }

    def print_summary(self, console: Console) -> None:
        result = self.summarize()
        table = make_table(f"{self._row_count:,} rows", "")
        names = {
            "mae": "mean absolute error",
            "rmse": "root mean squared error",
            "max_error": "largest error",
        }
        for key, name in names.items():
            table.add_row(name, f"{result[key]:,.6g}")
        table.add_row("R squared", "-" if result["r2"] is None else f"{result['r2']:.4f}")
        console.print(table)
