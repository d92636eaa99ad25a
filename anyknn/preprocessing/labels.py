"""Class labels as integer codes, and class weights."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from ..core.arrays import Array, convert_like, to_numpy
from .arrays import ChunkedArray, gather


def encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct labels and each row's index among them, without sorting the rows."""
    if y.dtype.kind in "iu" and y.min() >= 0 and y.max() < len(y) + 1024:
        is_present = np.bincount(y.astype(np.intp, copy=False)) > 0
        classes = np.flatnonzero(is_present).astype(y.dtype)
        codes = (np.cumsum(is_present) - 1).astype(_get_code_dtype(classes))[y]
    elif y.dtype.kind == "O":
        classes, codes = _encode_objects(y)
    else:
        classes = np.unique(y)
        codes = np.searchsorted(classes, y)
    if 2 * len(classes) > len(y) > 20 or (y.dtype.kind == "f" and (classes % 1).any()):
        check_classification_targets(y)  # warns or raises if y looks like a regression target
    return classes, codes.astype(_get_code_dtype(classes), copy=False)


def _encode_objects(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct = set(y)
    if not all(isinstance(label, str) for label in distinct):
        row = next(row for row, label in enumerate(y) if not isinstance(label, str))
        raise ValueError(
            f"Unknown label type: y has dtype object, so each label must be str, but row {row} is {y[row]!r}"
        )
    codes = {label: code for code, label in enumerate(sorted(distinct))}
    return np.array(list(codes), object), np.fromiter(map(codes.__getitem__, y), np.intp, len(y))


def _get_code_dtype(classes: np.ndarray) -> type:
    """Narrow codes stay in the CPU cache under the random access of voting."""
    return np.int8 if len(classes) <= 127 else np.int32 if len(classes) < 2**31 else np.int64


def decode_labels(classes: np.ndarray, codes: Array) -> Array:
    """Return the labels of `codes`, on their device if the labels are numeric."""
    if isinstance(codes, np.ndarray) or classes.dtype.kind not in "biuf":
        return classes.take(to_numpy(codes))
    return gather(convert_like(classes, codes), codes)


def split_class_weight(class_weight: Any, output_count: int) -> list[Any]:
    """Return the `class_weight` parameter as one entry per output."""
    entries = class_weight if isinstance(class_weight, list) else [class_weight] * output_count
    if len(entries) != output_count:
        raise ValueError(f"class_weight has {len(entries)} entries, but y has {output_count} outputs")
    return entries


def compute_class_weights(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray | None:
    """Return a weight per class, from a dict (default 1) or from "balanced", which alone reads `totals`."""
    if class_weight is None:
        return None
    if class_weight == "balanced":
        is_present = totals > 0
        return totals.sum() / (is_present.sum() * np.where(is_present, totals, np.inf))
    if not isinstance(class_weight, dict):
        raise ValueError(f"class_weight must be 'balanced' or a dict for each output, got {class_weight!r}")
    labels = classes.tolist()
    # A fold may lack a class, but an unknown key together with an unweighted class is likely a typo.
    if (unknown := set(class_weight) - set(labels)) and set(labels) - set(class_weight):
        raise ValueError(f"class_weight has unknown keys {list(unknown)}; the classes are {classes}")
    weights = np.array([class_weight.get(label, 1.0) for label in labels], np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"class_weight must be finite and non-negative, got {class_weight}")
    return weights


class EncodedLabels(NamedTuple):
    """The labels of one output."""

    classes: np.ndarray
    codes: ChunkedArray
    totals: np.ndarray
    """Each class's row count, or the sum of its sample weights."""

    @classmethod
    def from_codes(
        cls, classes: np.ndarray, codes: np.ndarray, sample_weight: np.ndarray | None
    ) -> "EncodedLabels":
        codes = codes.astype(_get_code_dtype(classes), copy=False)
        totals = np.bincount(codes, sample_weight, len(classes)).astype(np.float64)
        return cls(classes, ChunkedArray(codes), totals)

    def append(self, other: "EncodedLabels") -> "EncodedLabels":
        older, newer = self.add_classes(other.classes), other.add_classes(self.classes)
        codes = older.codes.append(newer.codes.values)
        return EncodedLabels(older.classes, codes, older.totals + newer.totals)

    def add_classes(self, classes: np.ndarray) -> "EncodedLabels":
        """Return the same rows, encoded by the union of the present classes and `classes`."""
        if (self.classes.dtype.kind in "biuf") != (classes.dtype.kind in "biuf"):
            raise ValueError(f"Mix of label input types (string and number): {self.classes} and {classes}")
        classes = np.union1d(self.classes, classes)
        if len(classes) == len(self.classes):
            return self._replace(classes=classes)
        new_codes: np.ndarray = np.searchsorted(classes, self.classes).astype(_get_code_dtype(classes))
        totals = np.zeros(len(classes))
        totals[new_codes] = self.totals
        return EncodedLabels(classes, ChunkedArray(new_codes[self.codes.values]), totals)

    def compute_leave_one_out_weights(
        self, self_indices: np.ndarray, self_weights: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Return the "balanced" weights of `codes`, as a fit without each query's own row gives them."""
        self_codes, removed = self.codes.gather(self_indices)[:, None], self_weights[:, None]
        totals = self.totals[codes] - removed * (codes == self_codes)
        is_emptied = (removed > 0) & (self.totals[self_codes] <= removed)
        class_count = np.count_nonzero(self.totals) - is_emptied
        return (self.totals.sum() - removed) / (class_count * np.where(totals > 0, totals, np.inf))
