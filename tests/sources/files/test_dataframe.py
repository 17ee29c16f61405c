import pytest

from stream import api
from stream.config import Config
from stream.sources.files.reader import read_table
from tests.sources.files.sample_table import START, START_MS

pd = pytest.importorskip("pandas")
DAYS = pd.date_range(START, periods=4)
FRAME = pd.DataFrame({"x": [1.5, 2.5, 1.0, 4.0]}, DAYS)


@pytest.mark.parametrize(
    "index",
    [
        DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        pd.Index(DAYS.tz_localize("UTC"), dtype="timestamp[us, tz=Asia/Tokyo][pyarrow]"),
        pd.Index(DAYS.date, dtype="date32[pyarrow]"),
        pd.Index([START_MS // 1000 + 86_400 * day for day in range(4)]),
    ],
    ids=["zoned", "arrow zoned", "arrow dates", "epoch"],
)
def test_pandas_index_is_used_as_time(index):
    table = read_table(FRAME.set_axis(index), Config.from_settings({}))
    assert (table.time[0], table.config.step) == (START_MS, 86_400_000)


def test_multi_index_levels_become_devices_or_channel_prefixes():
    frames = {1: FRAME, 2: FRAME}
    assert read_table(pd.concat(frames), Config.from_settings({})).devices == ["1", "2"]
    table = read_table(pd.concat(frames, axis=1), Config.from_settings({}))
    assert table.config.channel_names == ["1.x", "2.x"]


@pytest.mark.parametrize(("name", "value"), [("config", ["x"]), ("model", 500), ("label", 1)])
def test_type_error_names_the_argument(name, value):
    with pytest.raises(api.UserError, match=name):
        api.backtest(FRAME, **{name: value})
