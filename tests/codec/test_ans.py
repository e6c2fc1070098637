"""The coder in plain Python, against constriction, and bcdl where constriction is absent."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bcdl.codec import ans

TESTS = Path(__file__).parents[1]


@pytest.fixture
def coders():
    stream = pytest.importorskip("constriction").stream
    return (stream.stack, stream.model), (ans, ans)


def steps(seed):
    """Symbols, the kind and arguments of their model, and what decoding them takes."""
    rng = np.random.default_rng(seed)
    for _ in range(20):
        symbols = int(rng.integers(2, 130))
        shares = rng.multinomial(ans.TOTAL - symbols, rng.dirichlet([0.05] * symbols))
        likely = rng.choice(symbols, 90, p=shares / shares.sum())
        run = np.append(likely, rng.integers(symbols, size=10))
        yield run, "Categorical", {"probabilities": shares.astype(float)}, (100,)
        size = int(rng.choice([2, 3, 129, 65535]))
        yield np.array([rng.choice([0, size // 2, size - 1])]), "Uniform", {"size": size}, ()
        sizes = rng.integers(2, 9, rng.integers(30), np.int32) << rng.integers(12, dtype=np.int32)
        yield rng.integers(sizes), "Uniform", {}, (sizes,)


def model_of(models, kind, arguments):
    options = {"perfect": False} if kind == "Categorical" else {}
    return getattr(models, kind)(*arguments.values(), **options)


@pytest.mark.parametrize("seed", range(5))
def test_it_writes_constrictions_words(coders, seed):
    words = []
    for stack, models in coders:
        coder = stack.AnsCoder(np.uint32([0, 1]))
        for symbols, kind, arguments, given in steps(seed):
            sizes = () if arguments else given
            coder.encode_reverse(
                symbols.astype(np.int32), model_of(models, kind, arguments), *sizes
            )
        words.append(coder.get_compressed())
    np.testing.assert_array_equal(*words, strict=True)


@pytest.mark.parametrize("length", [0, 1, 2, 3, 40, 2000])
def test_it_reads_any_words_as_constriction_does_even_past_their_end(coders, length):
    words = np.random.default_rng(length).integers(1, 1 << 32, length, np.uint32)
    seen = [[], []]
    for log, (stack, models) in zip(seen, coders, strict=True):
        coder = stack.AnsCoder(words)
        for _, kind, arguments, given in steps(length):
            symbols = coder.decode(model_of(models, kind, arguments), *given)
            log += [np.ravel(symbols).tolist(), coder.num_words(), coder.get_compressed().tolist()]
    assert seen[0] == seen[1]


@pytest.mark.slow
def test_with_numpy_alone_every_stored_file_opens_and_is_written_the_same():
    script = """
import hashlib, pathlib, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import bcdl
from bcdl.codec import file
for path in sorted(pathlib.Path("fixtures").rglob("*.bcdl")):
    if path.parent.parent.name == "fixtures":
        print(path, hashlib.sha256(file.encode(bcdl.load(path).stored).content).hexdigest())
"""
    absent = ["constriction", "torch", "PIL", "polars", "pydantic", "yaml", "tqdm", "filelock"]
    usual, bare = (
        subprocess.check_output([sys.executable, "-c", script, *names], cwd=TESTS, text=True)
        for names in ([], absent)
    )
    assert "bulk.bcdl" in usual
    assert bare == usual
