"""Search and discovery in recordings, over the frames that `dtw` compares."""
