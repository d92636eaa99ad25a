"""Write real sentence embeddings for the suites: python -m bench.embed [COUNT]

The sentences come from the docstrings of the standard library and of installed packages, so that only
the model is downloaded. Needs `transformers` and `torch`.
"""

import re
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from .data import CACHE_DIRECTORY

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_SENTENCE = re.compile(r"[A-Z][a-z]*(?: [A-Za-z,'-]+){4,30}\.")


def collect_sentences(count: int) -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for spec in map(find_spec, ["numpy", "scipy", "sklearn", "pandas", "matplotlib", "torch"]):
        if spec and spec.origin:
            files += sorted(Path(spec.origin).parent.rglob("*.py"))
    texts = (text for file in files for text in _DOCSTRING.findall(file.read_text(errors="replace")))
    distinct = sorted({match for text in texts for match in _SENTENCE.findall(" ".join(text.split()))})
    return [distinct[i] for i in np.random.default_rng(0).permutation(len(distinct))[:count]]


def embed_texts(texts: list[str]) -> np.ndarray:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()
    vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
    by_length = np.argsort([len(text) for text in texts])  # so that batches hold little padding
    for batch in np.array_split(by_length, len(texts) // 128 + 1):
        tokens = tokenizer([texts[i] for i in batch], padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            pooled = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        vectors[batch] = torch.nn.functional.normalize(pooled).numpy()
    return vectors


def main(count: str = "33000") -> None:
    vectors = embed_texts(collect_sentences(int(count)))
    n_queries = len(vectors) // 11
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    np.savez(CACHE_DIRECTORY / "sentences.npz", X=vectors[n_queries:], X_test=vectors[:n_queries])
    print(f"wrote {len(vectors):,} embeddings")


if __name__ == "__main__":
    main(*sys.argv[1:])
