from studies.words import join_recordings, search_precision


def test_one_long_file_is_searched_as_well_as_its_utterances(shared_data, tmp_path):
    folder = shared_data / "mboshi"
    split = search_precision(folder, tmp_path / "split")
    joined = search_precision(join_recordings(folder, tmp_path / "joined"), tmp_path / "joined/run")
    assert split >= 0.26 and joined >= split - 0.03
