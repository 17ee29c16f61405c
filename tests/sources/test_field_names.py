from stream.sources.field_names import DEVICE, TIME, TIMESTAMP, find_path, matches_name


def test_names_match_regardless_of_case_punctuation_and_unit():
    assert matches_name("Source_Timestamp(UTC)", TIME)
    assert matches_name("Time (s)", TIME)
    assert matches_name("[time]", TIME)
    assert not matches_name("uptime", TIME)


def test_find_path_prefers_the_earliest_pattern():
    assert find_path(["tags.host", "x", "meta.deviceId"], DEVICE) == "meta.deviceId"
    assert find_path(["time.zone"], TIMESTAMP) is None
