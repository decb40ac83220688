"""From waveforms to frames and to vectors."""
