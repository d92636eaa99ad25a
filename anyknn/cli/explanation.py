"""`anyknn explain`: the estimator's explanation of selected rows, with the file's names and labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console

from ..io.batches import Batch
from ..io.predict import Predictor
from ..io.reader import Reader
from .evaluation import make_table
from .report import escape_text, format_count

MAX_FEATURES_SHOWN = 3


def explain_rows(predictor: Predictor, reader: Reader, rows: list[int]) -> list[dict[str, Any]]:
    """Return a JSON-serializable record for each query in `rows`. Reading stops after the last one."""
    records = {
        row: _explain_row(predictor, row, batch, reader) for row, batch in _find_batches(reader, set(rows))
    }
    return [records[row] for row in rows]


def _find_batches(reader: Reader, rows: set[int]) -> Iterator[tuple[int, Batch]]:
    for batch in reader:
        yield from ((row, batch) for row in rows if batch.first_row <= row < reader.n_rows)
        if reader.n_rows > max(rows):
            return
    raise ValueError(
        f"--row {max(rows)}: {reader.source.name} has {format_count(reader.n_rows, 'row')}, counted from 0"
    )


def _explain_row(predictor: Predictor, row: int, batch: Batch, reader: Reader) -> dict[str, Any]:
    query = batch.features[batch.row_numbers == row]
    if not len(query):
        raise ValueError(
            f"{reader.source.name}, row {row} has a missing or non-numeric cell; give --missing median"
        )
    with reader.locate_errors(lambda _: row):
        explanation, names = predictor.model.explain(query), predictor.schema.feature_names
    if not predictor.schema.is_named:
        names = [f"column {name}" for name in names]
    label_names = {}
    if predictor.labels is not None:
        label_names = dict(
            zip(predictor.state.classes[0].tolist(), predictor.labels.to_pylist(), strict=True)
        )
    indices, shares = explanation.indices[0], explanation.shares
    neighbors = [
        {
            "id": index if predictor.ids is None else predictor.ids[[index]].tolist()[0],
            "label": label_names.get(label, label),
            "distance": float(explanation.distances[0, rank]),
            "weight": float(explanation.weights[0, rank]),
            "shares": {} if shares is None else dict(zip(names, shares[0, rank].tolist(), strict=True)),
        }
        for rank, (index, label) in enumerate(
            zip(indices.tolist(), explanation.labels[0].tolist(), strict=True)
        )
    ]
    prediction, votes = explanation.predictions.tolist()[0], explanation.votes
    return {
        "row": row,
        "id": None if batch.ids is None else batch.ids[row - batch.first_row].as_py(),
        "features": dict(zip(names, query[0].astype(np.float64).tolist(), strict=True)),
        "prediction": label_names.get(prediction, prediction),
        "votes": votes and {str(label_names[label]): vote for label, vote in votes[0].items()},
        "neighbors": neighbors,
    }


def print_explanations(records: list[dict[str, Any]], console: Console) -> None:
    for record in records:
        name = f"Row {record['row']}" + ("" if record["id"] is None else f" ({record['id']})")
        console.print(escape_text(f"\n{name}: {_format_value(record['prediction'])}", "bold"))
        if len(features := record["features"]) <= 12:
            console.print(
                escape_text(
                    "Values: " + ", ".join(f"{key} = {value:.10g}" for key, value in features.items())
                )
            )
        if record["votes"]:
            console.print(
                escape_text(
                    "Votes: " + ", ".join(f"{key} ({vote:.4g})" for key, vote in record["votes"].items())
                )
            )
        table = make_table(
            "neighbour", "label", "distance", "weight", "largest shares of the distance", text_columns=2
        )
        table.columns[-1].justify = "left"
        for neighbor in record["neighbors"]:
            largest = sorted(neighbor["shares"].items(), key=lambda item: -item[1])[:MAX_FEATURES_SHOWN]
            shares = ", ".join(f"{key} ({fraction:.0%})" for key, fraction in largest if fraction >= 0.005)
            cells = (neighbor[key] for key in ("id", "label", "distance", "weight"))
            table.add_row(*(escape_text(_format_value(cell)) for cell in cells), escape_text(shares))
        console.print("", table)


def _format_value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
