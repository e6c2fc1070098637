"""Small models that are treated as large ones are: paged, stowed on disk, and resumed."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import bcdl
from bcdl.capture.paged import Paged, paged
from bcdl.codec import file, state
from bcdl.compression import pipeline
from bcdl.compression.calibrate import calibration, fisher, lockstep, spill
from bcdl.compression.data import Data
from bcdl.compression.job import Job
from bcdl.compression.network.module import ModuleNetwork
from bcdl.compression.quantize.blocks import EIGHT_BITS, FOUR_BITS
from bcdl.compression.quantize.feedback import round_blocks, round_columns
from bcdl.compression.settings import Settings
from bcdl.data.given import spooled
from bcdl.scratch import Scratch

CPU = torch.device("cpu")


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr("bcdl.codec.numbers._DECISION_BUDGET", 0)  # every layer goes in bulk

    def switch():
        monkeypatch.setattr(state, "LARGE", 0)
        for module, name in (lockstep, "_MOST"), (spill, "_SAVED"), (spill, "_SLIGHT"):
            monkeypatch.setattr(module, f"{name}_BYTES", 0)

    return switch


class Language(nn.Module):
    def __init__(self, depth=2, width=16):
        super().__init__()
        self.words = nn.Embedding(40, width)
        self.blocks = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.head = nn.Linear(width, 40, bias=False)
        self.head.weight, self.waves = self.words.weight, None

    def forward(self, tokens):
        x = self.words(tokens)
        if self.waves is None:  # one batch makes it, and all of them read it
            self.waves = torch.arange(x.shape[-1]).cos()
        for block in self.blocks:
            gate, value = block(x * self.waves.to(x.dtype)).chunk(2, -1)
            x = x + gate.sigmoid() * value
        return {"logits": self.head(x) / 4}


def calibrated(model, tokens, **options):
    return bcdl.compress(
        model, tokens[:2], weights_only=True, calibration=tokens, bits=6, **options
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("data", [True, False])
@pytest.mark.filterwarnings("ignore:.*checked")
def test_paging_changes_nothing(dtype, data, all_large):
    model, tokens = Language().to(dtype), torch.randint(40, (32, 8))
    before = copy.deepcopy(model.state_dict())
    options = {"calibration": tokens} if data else {}
    usual = bcdl.compress(model, tokens[:2], weights_only=True, bits=6, **options)
    expected = usual.load_into(Language()).state_dict()
    all_large()
    lean = bcdl.compress(model, tokens[:2], weights_only=True, bits=6, **options)
    assert all(layer.weights.is_deferred for layer in lean.state.layers.values())
    assert lean.content == usual.content
    torch.testing.assert_close(lean.load_into(Language()).state_dict(), expected, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_table_that_changes_as_it_runs_is_left_alone(all_large):
    all_large()
    model = nn.Sequential(nn.Embedding(40, 16, max_norm=1.0), nn.Linear(16, 4))
    before = model[0].weight.clone()
    calibrated(model, torch.randint(40, (32, 8)), allow_worse=True)
    assert torch.equal(model[0].weight, before)


def test_a_paged_tensor_is_fetched_for_each_product_and_never_changes_its_source():
    source, x, fetches = torch.randn(4, 3), torch.randn(5, 3, requires_grad=True), []
    weight = paged(lambda: fetches.append(1) or source, (4, 3), torch.float32, CPU)
    assert isinstance(weight.T[1:], Paged)
    assert not fetches
    nn.functional.linear(x, weight).sum().backward()
    assert len(fetches) == 2
    torch.testing.assert_close(x.grad, source.sum(0).expand(5, 3))
    weight[1:, 2].zero_()
    assert source.all()
    assert (weight.flatten() == 0).nonzero().flatten().tolist() == [5, 8, 11]


def test_sampled_positions_come_in_few_counts_and_keep_their_shares():
    counts = set()
    for count in range(256, 512, 3):
        shares = 1 + torch.rand(count)
        chosen, new = fisher.sample(shares, torch.tensor(0.5), torch.Generator())
        assert torch.equal(torch.zeros(count).index_add(0, chosen, new), shares)
        counts.add(len(chosen))
    assert len(counts) <= 9


def test_scratch_uses_its_room_again():
    scratch, arrays = Scratch(), np.random.rand(3, 100)
    first, second = map(scratch.put, arrays[:2])
    start = first.start
    del first
    third = scratch.put(arrays[2])
    assert third.start == start
    assert np.array_equal([second(), third()], arrays[1:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*checked")
def test_a_large_file_is_written_and_read_a_tensor_at_a_time(all_large, tmp_path):
    all_large()
    model, fresh = (Language(24, 128).bfloat16() for _ in range(2))
    weights = sum(x.numel() for x in model.parameters())
    tracemalloc.start()  # which sees numpy's arrays and the file's bytes
    try:
        small = bcdl.compress(model, torch.zeros(1, 2).long(), weights_only=True, step=4)
        small.save(tmp_path / "a.bcdl")
        del small
        bcdl.load(tmp_path / "a.bcdl").load_into(fresh)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * weights  # one copy of the integers
    ours, theirs = fresh.blocks[-1].weight.float(), model.blocks[-1].weight.float()
    assert (ours - theirs).norm() < 0.15 * theirs.norm()


def test_a_large_file_can_be_pickled(all_large):
    all_large()
    small = calibrated(Language(), torch.randint(40, (32, 8)))
    assert pickle.loads(pickle.dumps(small)).content == small.content


def test_a_forged_tensor_of_a_large_file_is_refused_when_it_is_read(all_large):
    all_large()
    small = calibrated(Language(), torch.randint(40, (32, 8)))
    content = bytearray(small.content)
    content[-20] ^= 0x55
    forged = bcdl.CompressedModel(file.with_check(bytes(content), bcdl.Check("unchecked")))
    with pytest.raises(bcdl.FormatError, match="damaged"):
        forged.load_into(Language())


@pytest.mark.slow
def test_a_killed_calibration_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_LARGE", 0)
    model, tokens, rounded, calls = (
        Language(3),
        torch.randint(40, (32, 8)),
        calibration.rounded_by_columns,
        [],
    )

    def run(folder, dies_at=None, tokens=tokens):
        def counted(*args):
            if len(calls) == dies_at:
                raise KeyboardInterrupt
            calls.append(1)
            return rounded(*args)

        calls.clear()
        monkeypatch.setattr(calibration, "rounded_by_columns", counted)
        source = spooled("calibration", tokens, tokens[:2], model, labelled=False, any_shape=True)
        data = Data(*source.hold_out(1 / 8), tunes=False)
        settings = Settings(max_bytes=2200, weights_only=True)
        job = Job.of(model, tokens[:2], settings, data, checkpoint=folder and folder / "tuning.pt")
        return pipeline.run(job).file.content, len(calls)

    whole, count = run(None)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, dies_at=count - 2)
    with monkeypatch.context() as patch:
        patch.delattr(calibration, "measure")
        assert run(tmp_path) == (whole, 2)
    assert not list(tmp_path.iterdir())

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, dies_at=3)
    assert run(tmp_path, tokens=tokens // 2) == run(None, tokens=tokens // 2)


def test_error_feedback_reads_nothing_on_the_host():
    """The meta device has no values, so any read of one raises."""
    target, lower = torch.empty(1, 4, 32, device="meta"), torch.empty(1, 32, 32, device="meta")
    found = [round_columns(target[..., :3], lower[:, :3, :3], target[..., :3], 7, 1)]
    for grid in FOUR_BITS, EIGHT_BITS:
        found.append(grid.steps(target[0], target[0, :, 0], target[0, 0]))
        found.append(round_blocks(target[..., :3], lower[:, :3, :3], target[..., :3], grid))
    assert all(x.is_meta for x in found)


@torch.no_grad()
def test_lockstep_spills_the_batches_that_memory_does_not_hold(all_large):
    model, batches = Language(), torch.randint(40, (5, 2, 8))

    def seen():
        runners = [ModuleNetwork.of(copy.deepcopy(model)).runner(CPU) for _ in range(2)]
        keys = ["blocks.0.weight", "blocks.1.weight"]
        return [
            (type(stop.output), stop.use.arguments["input"].clone(), stop.output.clone())
            for _, stops in lockstep.layers(*runners, batches, keys)
            for pair in stops.values()
            for stop in pair
        ]

    held = seen()
    all_large()
    spilled = seen()
    assert [kind for kind, *_ in spilled] == [Paged] * 20
    torch.testing.assert_close([x[1:] for x in spilled], [x[1:] for x in held], rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_the_cpu_is_calibrated_on_the_gpu(all_large):
    all_large()
    model = Language().bfloat16()
    small = calibrated(model, torch.randint(40, (32, 8)), device="cuda")
    assert small.check.verdict == "close"
    assert model.words.weight.is_cpu
