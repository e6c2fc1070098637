"""Sound, from files of every kind to a model that takes raw samples."""

import subprocess
import sys
import wave

import numpy as np
import pytest
import soundfile
from command_line import call, read, refuse, save_tones, succeed
from programs import Builder
from scipy import signal

import bcdl
from bcdl.data import audio_folder
from bcdl.data.inputs import read_inputs
from bcdl.data.sounds import is_cut, read_sound
from bcdl.graph import ops
from bcdl.graph.program import Signature
from bcdl.graph.shrink import shrink


def chord(rate):
    """Half a second, which fades in and out."""
    time = np.arange(rate // 2) / rate
    return (
        np.sin(2 * np.pi * time) ** 2 * np.sin(2 * np.pi * np.outer(time, [300, 1700])).sum(1) / 4
    )


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "gains", "within"),
    [
        ("plain.wav", 8000, "PCM_16", [1], 1),
        ("bytes.wav", 8000, "PCM_U8", [1], 256),
        ("phone.wav", 8000, "ULAW", [1], 300),
        ("deep.WAV", 48_000, "PCM_24", [1], 2),
        ("é, [1].wav", 44_100, "PCM_32", [0.5, 1.5], 2),
        ("floats.wav", 6000, "FLOAT", [1] * 6, 2),
        ("packed.flac", 16_000, "PCM_16", [1], 2),
    ],
)
def test_every_way_to_save_a_sound_gives_the_same_clip(
    name, rate, subtype, gains, within, tmp_path
):
    soundfile.write(tmp_path / name, np.outer(chord(rate), gains), rate, subtype)
    wanted = np.pad(chord(8000) * 32768, (0, 1000))
    for samples in (5000, 2000):
        clip, cut = (ask(tmp_path / name, 8000, samples) for ask in (read_sound, is_cut))
        assert (clip.dtype, cut) == (np.int16, samples == 2000)
        np.testing.assert_allclose(clip, wanted[:samples], atol=within)


def test_16_bit_samples_arrive_exactly(tmp_path):
    samples = np.array([-32768, -1, 0, 1, 32767], "<i2")
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    np.testing.assert_array_equal(read_sound(tmp_path / "a.wav", 8000, 5), samples)


def test_what_the_new_rate_cannot_hold_is_removed_and_not_folded_down(tmp_path):
    whistle = np.hanning(22_050) * np.sin(2 * np.pi * 6000 * np.arange(22_050) / 44_100)
    soundfile.write(tmp_path / "a.wav", whistle / 2, 44_100)
    assert np.abs(read_sound(tmp_path / "a.wav", 8000, 4000)).max() <= 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "damaged"),
        (b"RIFF\x24\0\0\0WAVEfmt ", "damaged"),
        ([], "no samples"),
        ([0.1, np.nan], "between -1 and 1"),
        ([900.0, -12_000.0], "between -1 and 1"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(content, cause, tmp_path):
    if isinstance(content, bytes):
        (tmp_path / "bad.wav").write_bytes(content)
    else:
        soundfile.write(tmp_path / "bad.wav", np.array(content), 8000, "FLOAT")
    with pytest.raises(bcdl.BcdlError, match=f"bad.wav: .*{cause}"):
        read_sound(tmp_path / "bad.wav", 8000, 100)


def test_the_front_end_is_scipys_spectrogram_summed_over_mel_bands():
    op = ops.LogMel(8000, 256, 192, 16, 14)
    x = np.random.default_rng(0).normal(size=(2, 1000)) * [[3000], [8]]
    _, _, bins = signal.stft(x, nperseg=256, noverlap=64, boundary=None, padded=False)
    power = np.abs(bins * 128) ** 2  # scipy divides by the window's sum
    mels = np.linspace(*(2595 * np.log10(1 + np.array([31.25, 4000]) / 700)), 17)
    edges = np.rint(700 * (10 ** (mels / 2595) - 1) / 31.25).astype(int)
    bands = np.stack([power[:, edges[b] : edges[b + 1]].sum(1) for b in range(16)], 1)
    wanted = (np.log2(bands) - 14).clip(0)
    assert 0 < np.mean(wanted == 0) < 0.5
    np.testing.assert_allclose(op.apply(x)[:, :, 0], wanted, atol=1e-5)


@pytest.mark.parametrize("rate", [1000, 8000, 192_000])
def test_every_band_has_a_bin_of_its_own(rate):
    for bands in range(1, 32):
        edges = ops.LogMel(rate, 64, 64, bands, 0).edges
        assert (edges[0], edges[-1], len(np.unique(edges))) == (1, 32, bands + 1)


def test_a_shrunk_net_reads_only_the_bands_that_it_needs():
    b = Builder(Signature((100,)))
    b.conv(b.add(ops.LogMel(8000, 32, 16, 6, 0), 0), 2, (1, 3))
    program = b.program()
    program.layers[1].weights.values[:, ::2] = 0
    assert [shape[0] for shape in shrink(program).shapes] == [100, 6, 3, 2]


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return save_tones(tmp_path_factory.mktemp("tones"))


def test_a_folder_is_split_by_speaker_and_takes_its_commonest_rate(tones):
    data = audio_folder.load(tones, seconds=0.11, group="^[^_]+", val_size=0.2, test_size=0.2)
    assert (data.signature, data.is_table) == (Signature((880,), rate=8000), False)
    assert (data.task.names, data.net_shape) == (("high", "low"), (16, 4))
    speakers = [set((part.rows % 20 // 4).tolist()) for part in (data.train, data.val, data.test)]
    assert [*map(len, speakers), len(set.union(*speakers))] == [3, 1, 1, 5]
    assert "40 of 40 clips" in data.notes[0]


@pytest.mark.parametrize(
    "key",
    [
        {"seconds": 0.01},
        {"seconds": np.nan},
        {"frame": 200},
        {"hop": 0},
        {"bands": 128},
    ],
)
def test_a_key_out_of_range_is_named(key, tones):
    with pytest.raises(bcdl.BcdlError, match=f"data.{next(iter(key))}=.* must be"):
        audio_folder.load(tones, **key)


@pytest.mark.slow
def test_a_run_gives_a_file_that_hears_wavs_without_torch(tones, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["data=audio_folder", f"data.path={tones}", "data.seconds=0.125", "device=cpu"]
    recipe = ["net.widths=[4]", "train.epochs=40", "train.lr=0.02", "tune.epochs=1"]
    assert "net=conv1d" in succeed("run", *data, *recipe, "augment=audio", "out=job")
    model = bcdl.load("job/model.bcdl")
    assert model.program.nodes[0].op == ops.LogMel(8000, 256, 192, 16, 14)
    assert model.program.signature.rate == 8000
    assert not any(isinstance(op, ops.GroupNorm) for op, _ in model.program.nodes)
    assert read(tmp_path / "job/compress.json")["test_error"] == 0

    code = "import sys, bcdl.cli; bcdl.cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    words = [sys.executable, "-c", code, "predict", "file=job/model.bcdl", f"input={tones}"]
    lines = subprocess.run(words, check=True, capture_output=True, text=True).stdout.splitlines()
    assert [line.split("\t")[1] for line in lines] == ["high"] * 20 + ["low"] * 20

    soundfile.write("long.wav", chord(8000), 8000)
    np.save("scaled.npy", chord(8000)[:1000])
    assert "first 0.125 s" in call("predict", "file=job/model.bcdl", "input=long.wav").err
    assert "by 32768" in call("predict", "file=job/model.bcdl", "input=scaled.npy").err
    assert "data.hop=192" in refuse("compress", "run=job", "data.hop=190", "out=other")
    faster = ["data.rate=16000", "data.seconds=0.0625", "out=other"]
    assert "data.rate=8000" in refuse("eval", "file=job/model.bcdl", *data[:2], *faster)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac", "ogg", "mp3"])
def test_a_file_that_was_cut_off_is_named(suffix, tmp_path):
    path = tmp_path / f"cut.{suffix}"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, 48_000), 16_000)
    assert read_sound(path, 16_000, 48_000)[-100:].any()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(bcdl.BcdlError, match=f"cut.{suffix}: (its end is missing|it is damaged)"):
        read_sound(path, 16_000, 48_000)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("padded.mp3", lambda content: bytes(64) + content),
        ("streamed.MP3", lambda content: content[700:]),
        ("piped.wav", lambda content: content[:40] + b"\xff\xff\xff\x7f" + content[44:]),
    ],
)
def test_a_sound_from_a_stream_is_read(name, change, tmp_path):
    path = tmp_path / name
    soundfile.write(path, np.tile(chord(16_000), 4), 16_000)
    path.write_bytes(change(path.read_bytes()))
    assert read_sound(path, 16_000, 32_000).max() > 10_000


def test_long_clips_are_heard_whole_by_default(tmp_path):
    for take in range(12):
        (tmp_path / "ab"[take % 2]).mkdir(exist_ok=True)
        soundfile.write(tmp_path / "ab"[take % 2] / f"{take}.wav", np.tile(chord(8000), 5), 8000)
    data = audio_folder.load(tmp_path)
    assert (data.signature.shape, data.notes) == ((20_000,), ())


def test_a_clip_whose_sound_comes_after_the_cut_is_not_predicted(tmp_path):
    path, takes, said = tmp_path / "a.wav", Signature((8000,), rate=8000), []
    soundfile.write(path, np.r_[chord(8000), np.zeros(16_000)], 8000)
    list(read_inputs(path, takes, said.append))
    assert "first 1 s" in said[0]
    soundfile.write(path, np.r_[np.zeros(16_000), chord(8000)], 8000)
    with pytest.raises(bcdl.BcdlError, match="comes later, near 2 s"):
        list(read_inputs(path, takes))
