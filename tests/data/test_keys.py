import pytest
from command_line import refuse


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data=image_folder data.size=0", "data.size must be greater than 0"),
        ("data=image_folder data.size=32x32", "data.size must be a whole number"),
        ("data=image_folder data.channels=2", "data.channels must be 1 or 3"),
        ("data=npz data.layout=chanels_last", "channels_first or channels_last"),
        ("data=audio_folder data.rate=8", "data.rate must be greater than or equal to 1000"),
    ],
)
def test_a_key_out_of_range_is_named(keys, message, tmp_path):
    assert message in refuse("train", *keys.split(), f"data.path={tmp_path}", f"out={tmp_path}/a")
