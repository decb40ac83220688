"""A typed language of acoustic features, such as `Centroid(Fft(x))`."""
