"""`anyknn tune`: the parameter grid, cross-validation, and the table and plot of scores."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

import anyknn

from ..io.atomic import open_atomic
from ..io.training import TrainingTable
from . import models
from .evaluation import make_table
from .options import ModelOptions, RuntimeOptions, TuningOptions, VoteOptions

PLOT_FORMATS = ("png", "svg", "pdf")
MAX_K = 100_000
MAX_TRIALS_SHOWN = 20
_PARAMETER_FLAGS = {"n_neighbors": "-k", "weights": "--weights", "p": "-p", "scale": "--scale"}


def build_grid(tuning_options: TuningOptions, model_options: ModelOptions) -> dict[str, Any]:
    """Return the CV estimator's parameters. A parameter with one candidate is a scalar."""
    candidates: dict[str, list[Any]] = {
        "weights": [
            models.get_vote_parameters(VoteOptions(weights=name))["weights"]
            for name in _split_list(tuning_options.weights)
        ],
        "scale": [
            models.get_vote_parameters(VoteOptions(scale=name)).get("scale")
            for name in _split_list(tuning_options.scales)
        ],
    }
    if tuning_options.ps:
        try:
            candidates["p"] = [float(p) for p in _split_list(tuning_options.ps)]
        except ValueError:
            raise ValueError(f"-p takes comma-separated numbers, not {tuning_options.ps!r}") from None
        models.resolve_minkowski_metric({"metric": model_options.metric or "minkowski"}, candidates["p"][0])
    parameters = {name: values if values[1:] else values[0] for name, values in candidates.items()}
    if tuning_options.ks:
        parameters["n_neighbors"] = sorted(
            {k for item in _split_list(tuning_options.ks) for k in _parse_range(item)}
        )
    if model_options.edit:  # scores on the edited rows would be biased upward
        raise ValueError("--edit cannot be tuned; fit with it, then evaluate on other rows")
    return parameters


def _split_list(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",")))


def _parse_range(item: str) -> range:
    match = re.fullmatch(r"(\d+)(?:(?:-|\.\.)(\d+))?", item)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_K:
        raise ValueError(f"-k takes numbers from 1 to {MAX_K:,} or ranges, such as 1,5,10-20; not {item!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def check_plot(name: str | None) -> None:
    if name and Path(name).suffix.lower()[1:] not in PLOT_FORMATS:
        raise ValueError(f"--plot {name}: the name must end in .{', .'.join(PLOT_FORMATS)}")


def cross_validate(
    training: TrainingTable,
    grid: dict[str, Any],
    tuning_options: TuningOptions,
    model_options: ModelOptions,
    running: RuntimeOptions,
) -> Any:
    from sklearn.metrics import get_scorer_names
    from sklearn.model_selection import KFold, StratifiedKFold

    if tuning_options.scoring not in (None, *get_scorer_names()):
        raise ValueError(
            f"--scoring {tuning_options.scoring} is unknown; choose from {', '.join(get_scorer_names())}"
        )
    parameters = grid | models.get_table_parameters(training, model_options) | running.parameters
    if isinstance(weights := parameters.get("class_weight"), dict) and training.classes is not None:
        codes = {label: code for code, label in enumerate(training.classes.tolist())}
        parameters["class_weight"] = {codes[label]: weight for label, weight in weights.items()}
    if tuning_options.folds:  # shuffled, because files are often sorted
        splitter = KFold if model_options.regression else StratifiedKFold
        parameters["cv"] = splitter(tuning_options.folds, shuffle=True, random_state=0)
    estimator_class = (
        anyknn.KNeighborsRegressorCV if model_options.regression else anyknn.KNeighborsClassifierCV
    )
    search_cv = estimator_class(**parameters, scoring=tuning_options.scoring, refit=False)
    return search_cv.fit(training.rows, training.targets, sample_weight=training.weights)


def get_best_vote(search_cv: Any) -> VoteOptions:
    best = search_cv.get_params() | search_cv.best_params_
    return VoteOptions(
        best["n_neighbors"], best["weights"], None if best["p"] == 2 else best["p"], best["scale"]
    )


def summarize_results(search_cv: Any) -> dict[str, Any]:
    results = search_cv.cv_results_
    trials = [
        {**{name: "inf" if value == np.inf else value for name, value in parameters.items()}, "score": score}
        for parameters, score in zip(results["params"], results["mean_test_score"].tolist(), strict=True)
    ]
    return {
        "scoring": search_cv.scoring
        or ("accuracy" if isinstance(search_cv, anyknn.KNeighborsClassifierCV) else "r2"),
        "validation": "leave-one-out" if search_cv.cv is None else f"{search_cv.n_splits_} folds",
        "best": trials[search_cv.best_index_],
        "candidates": [trial for trial in trials if np.isfinite(trial["score"])],
    }


def print_results(search_cv: Any, console: Console) -> None:
    summary = summarize_results(search_cv)
    trials, best, title = summary["candidates"], summary["best"], None
    if len(trials) > MAX_TRIALS_SHOWN:
        title = f"The best {MAX_TRIALS_SHOWN} of {len(trials)}"
        trials = sorted(trials, key=lambda trial: -trial["score"])[:MAX_TRIALS_SHOWN]
    names = [name for name in _PARAMETER_FLAGS if name in best]
    table = make_table(
        *(_PARAMETER_FLAGS[name].lstrip("-") for name in names),
        summary["scoring"],
        "",
        text_columns=0,
        title=title,
    )
    for trial in trials:
        cells = [
            *(_format_value(trial[name]) for name in names),
            f"{trial['score']:.4f}",
            "best" if trial is best else "",
        ]
        table.add_row(*cells, style="bold" if trial is best else None)
    options = " ".join(f"{_PARAMETER_FLAGS[name]} {_format_value(best[name])}" for name in names)
    score = f"{summary['scoring']} {best['score']:.4f}"
    console.print(table, f"\n[bold]Best: {options}[/], with {score} by {summary['validation']}")


def _format_value(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value or "none")


def save_plot(search_cv: Any, name: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.5), 130, layout="constrained")
    axes = search_cv.plot(figure.subplots())
    axes.set(
        xlabel="k, the number of neighbours",
        title=f"Cross-validation: {summarize_results(search_cv)['validation']}",
    )
    axes.grid(alpha=0.3)
    with open_atomic(name) as file:
        figure.savefig(file, format=Path(name).suffix.lower()[1:])
