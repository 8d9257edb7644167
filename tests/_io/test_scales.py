from truecounts._io import Scale


def test_scale_round_trips_through_its_stored_keys():
    stored = {"name": "log2p1", "content": "whole"}
    assert Scale("log2p1").to_dict() == stored
    assert Scale.from_dict(stored) == Scale("log2p1")
