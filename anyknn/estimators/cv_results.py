"""Cross-validation scores as GridSearchCV's `cv_results_`, and as a plot."""

from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from .scoring import Scores


class FoldResult(NamedTuple):
    """One candidate on one fold. A shared fit or search is split evenly among its candidates."""

    scores: Scores
    """Empty if the fold has fewer training rows than the candidate has neighbours."""
    fit_time: float
    score_time: float


def make_cv_results(
    candidates: list[dict[str, Any]], folds: list[list[FoldResult]], is_pooled: bool
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in "fit_time", "score_time":
        times = np.array([[getattr(entry, name) for entry in fold] for fold in folds])
        results[f"mean_{name}"], results[f"std_{name}"] = times.mean(axis=0), times.std(axis=0)
    for name in candidates[0]:
        values = [candidate[name] for candidate in candidates]
        is_number = all(isinstance(value, int | float | np.number) for value in values)
        column = np.array(values) if is_number else np.fromiter(values, object)
        results[f"param_{name}"] = np.ma.MaskedArray(column, mask=False)
    results["params"] = candidates
    for name in dict.fromkeys(name for fold in folds for entry in fold for name in entry.scores):
        table = np.array([[entry.scores.get(name, (np.nan, np.nan)) for entry in fold] for fold in folds])
        scores = table[..., 0]
        results |= {f"split{fold_index}_test_{name}": row for fold_index, row in enumerate(scores)}
        results[f"mean_test_{name}"] = means = np.ascontiguousarray(scores.T).mean(axis=1)
        results[f"std_test_{name}"] = table[0, :, 1] if is_pooled else scores.std(axis=0)
        ranks = rankdata(np.where(np.isnan(means), np.inf, -means), method="min")
        results[f"rank_test_{name}"] = ranks.astype(np.int32)
    return results


def plot_scores(results: dict[str, Any], name: str, best_index: int, score_label: str, ax: Any) -> Any:
    from matplotlib import pyplot

    ax = ax or pyplot.subplots()[1]
    ks, means = results["param_n_neighbors"].data, results[f"mean_test_{name}"]
    lines: dict[str, list[int]] = {}
    for index in np.argsort(ks, kind="stable"):
        others = (item for item in results["params"][index].items() if item[0] != "n_neighbors")
        label = ", ".join(f"{key}={getattr(value, '__name__', value)}" for key, value in others)
        lines.setdefault(label, []).append(index)
    for label, indices in lines.items():
        ax.plot(ks[indices], means[indices], marker=".", label=label)
    ax.scatter(
        ks[best_index],
        means[best_index],
        s=120,
        color="none",
        edgecolors="black",
        label=f"best: k = {ks[best_index]}",
    )
    ax.set(xlabel="k", ylabel=score_label)
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax
