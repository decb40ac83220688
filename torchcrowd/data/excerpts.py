"""Short compressed excerpts of recordings, for playing in a report."""

import io

import av
import numpy as np

from torchcrowd.data.audio import Clip, audio_stream, open_media, timed_blocks

MAX_SECONDS = 10.0
PLAYBACK_RATE = 32_000
HIGHEST_AUDIBLE_RATE = 96_000
TIME_EXPANSION = 10
PREROLL_SECONDS = 0.2  # lossy codecs need some frames to settle after a seek


def encode_excerpt(clip: Clip) -> bytes:
    """The clip's first seconds as MP3, at full volume. Ultrasonic recordings are slowed ten times, to be heard."""
    samples = _read_excerpt(clip)
    samples = samples * (0.9 / max(float(np.abs(samples).max(initial=0.0)), 1e-6))
    encoded = io.BytesIO()
    with av.open(encoded, "w", format="mp3") as container:
        stream = container.add_stream("mp3", rate=PLAYBACK_RATE, layout="mono", options={"compression_level": "9"})
        assert isinstance(stream, av.AudioStream)
        stream.codec_context.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(np.append(samples, np.float32(0))[None], format="fltp", layout="mono")
        frame.sample_rate = PLAYBACK_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return encoded.getvalue()


def _read_excerpt(clip: Clip) -> np.ndarray:
    """Seeks, so it is quick in a long file but exact only to the container's time stamps."""
    start = clip.start or 0.0
    with open_media(clip.path) as container:
        stream = audio_stream(container, clip.path)
        rate = PLAYBACK_RATE * (TIME_EXPANSION if stream.codec_context.rate > HIGHEST_AUDIBLE_RATE else 1)
        end = min(np.inf if clip.end is None else clip.end, start + MAX_SECONDS * PLAYBACK_RATE / rate)
    seek, times, blocks = max(start - PREROLL_SECONDS, 0.0), [], []
    for time, block in timed_blocks(clip.path, rate, clip.channel, seek, PLAYBACK_RATE):
        times.append(time)
        blocks.append(block)
        if times[-1] + len(block) / rate >= end:
            break
    first, samples = times[0] if times else 0.0, np.concatenate([np.zeros(0, np.float32), *blocks])
    return samples[max(0, round((start - first) * rate)) : max(0, round((end - first) * rate))]
