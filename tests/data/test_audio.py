import gc
import io
import socket

import av
import numpy as np
import psutil
import pytest
import soundfile

from torchcrowd import InputError
from torchcrowd.data.audio import Clip, probe, read_audio, read_clips, seek_audio
from torchcrowd.report.excerpts import encode_excerpt

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (600_000, 2)).astype("f4")


@pytest.mark.parametrize("suffix", ["wav", "flac", "aiff"])
def test_spans_and_channels_equal_libsndfile(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, NOISE, 8000)
    whole = soundfile.read(path, dtype="float32")[0]
    spans = [(40.0, 70.0), (0.5, 33.0), (32.7, 32.8), (74.0, 99.0)]
    clips = [Clip("x", path, *span) for span in spans] + [Clip("x", path, channel=1)]
    wanted = [whole[round(start * 8000) : round(end * 8000)].mean(1) for start, end in spans] + [
        whole[:, 1]
    ]
    decoded = dict(read_clips(clips))
    for position, samples in enumerate(wanted):
        np.testing.assert_allclose(decoded[position], samples, atol=1e-7)
    assert (probe(path).rate, probe(path).channels, probe(path).seconds) == (8000, 2, 75)


def test_resampling_keeps_the_whole_band_and_removes_what_would_alias(tmp_path):
    def tone(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)

    soundfile.write(
        tmp_path / "a.wav", (tone(440, 44100) + tone(7500, 44100) + tone(8500, 44100)) / 2, 44100
    )
    resampled = read_audio(Clip("a", tmp_path / "a.wav"), 16000)
    np.testing.assert_allclose(
        2 * resampled[200:-200], (tone(440, 16000) + tone(7500, 16000))[200:-200], atol=2e-3
    )


def encode(path, codec, samples, **options):
    with av.open(
        str(path), "w", container_options={"movflags": "faststart"} | options
    ) as container:
        stream = container.add_stream(codec, rate=16000, layout="mono")
        if codec == "libmp3lame":
            # A variable bit rate.
            stream.codec_context.qscale, stream.codec_context.global_quality = True, 300
        if codec == "aac":
            # At its default, PyAV 19's encoder never returns from silence.
            stream.codec_context.bit_rate = 32_000
        frame = av.AudioFrame.from_ndarray(samples[None].copy(), format="fltp", layout="mono")
        frame.rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *[(suffix, "pcm_s16le") for suffix in ("wav", "w64", "avi", "mka")],
        *[("aiff", "pcm_s16be"), ("au", "pcm_s16be"), ("flac", "flac"), ("wv", "wavpack")],
        *[("opus", "libopus"), ("m4a", "aac"), ("mp3", "libmp3lame")],
    ],
)
@pytest.mark.parametrize("seconds", [3, 12])
def test_a_truncated_file_is_named(tmp_path, suffix, codec, seconds):
    path = tmp_path / f"cut.{suffix}"
    encode(path, codec, NOISE[: seconds * 16000, 0])
    assert probe(path).seconds == pytest.approx(seconds, abs=0.15)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=r"cut\..*(shorter than its header|damaged)"):
        probe(path)


@pytest.mark.parametrize(("suffix", "codec"), [("flac", "flac"), ("opus", "libopus")])
def test_damage_is_an_error_not_a_shorter_clip(tmp_path, suffix, codec):
    # These characters are special in FFmpeg's filter syntax.
    path = tmp_path / f"it's [a], b.{suffix}"
    encode(path, codec, NOISE[:96_000, 0])
    assert len(read_audio(Clip("a", path), 1000)) == pytest.approx(6000, abs=30)

    content = path.read_bytes()
    half, tenth = len(content) // 2, len(content) // 10
    path.write_bytes(content[:half] + bytes(tenth) + content[half + tenth :])
    with pytest.raises(InputError, match="damaged"):
        read_audio(Clip("a", path), 1000)


@pytest.mark.parametrize(("suffix", "codec"), [("aac", "aac"), ("mp3", "libmp3lame")])
def test_a_length_that_no_header_states_is_counted(tmp_path, suffix, codec):
    path = tmp_path / f"a.{suffix}"
    encode(path, codec, np.r_[np.zeros(96_000, "f4"), NOISE[:96_000, 0]], write_xing="0")
    assert probe(path).seconds == pytest.approx(12, abs=0.15)


def test_joined_mp3_files_are_not_called_truncated(tmp_path):
    """FFmpeg then guesses the length from the first frames' bit rate."""
    encode(
        path := tmp_path / "a.mp3", "libmp3lame", np.r_[np.zeros(48_000, "f4"), NOISE[:48_000, 0]]
    )
    path.write_bytes(path.read_bytes() * 2)
    assert probe(path).rate == 16000


def test_a_truncated_sphere_file_is_named_on_decoding(tmp_path):
    soundfile.write(path := tmp_path / "a.sph", NOISE[:16000, 0], 8000, format="NIST")
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(InputError, match="damaged"):
        read_audio(Clip("a", path))


@pytest.mark.parametrize("channels", [3, 6, 16])
def test_every_channel_counts_alike(tmp_path, channels):
    samples = NOISE[:4800].reshape(-1, channels)
    soundfile.write(tmp_path / "a.wav", samples, 8000, "FLOAT")
    np.testing.assert_allclose(
        read_audio(Clip("a", tmp_path / "a.wav")), samples.mean(1), atol=1e-6
    )
    np.testing.assert_array_equal(
        read_audio(Clip("a", tmp_path / "a.wav", channel=channels - 1)), samples[:, -1]
    )


@pytest.mark.parametrize("frames", [4800, 590_000])
@pytest.mark.parametrize("gains", [(1, -1), (0.5, -1), (1, -1, 1, -0.8)])
def test_channels_in_opposite_phase_do_not_cancel(tmp_path, gains, frames):
    sound = np.r_[np.zeros(frames // 2, "f4"), NOISE[: frames // 2, 0]]
    soundfile.write(tmp_path / "a.wav", np.outer(sound, gains), 8000, "FLOAT")
    np.testing.assert_allclose(
        read_audio(Clip("a", tmp_path / "a.wav")), sound * np.abs(gains).mean(), atol=1e-6
    )


def film(path, codec, starts):
    """Four seconds of pictures, and half a second of sound from each of the `starts`."""
    with av.open(str(path), "w") as container:
        pictures = container.add_stream("mpeg4", rate=10, width=16, height=16)
        sound = container.add_stream(codec, rate=16000, layout="mono")
        for _ in range(40):
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), "u1"))))
        container.mux(pictures.encode(None))
        for start in starts:
            for first in range(0, 8192, 1024):
                frame = av.AudioFrame.from_ndarray(
                    NOISE[None, first : first + 1024, 0].copy(), "fltp", "mono"
                )
                frame.rate, frame.pts = 16000, round(start * 16000) + first
                container.mux(sound.encode(frame))
        container.mux(sound.encode(None))


@pytest.mark.parametrize(
    ("suffix", "codec"), [("mkv", "pcm_s16le"), ("mkv", "libopus"), ("mp4", "aac")]
)
@pytest.mark.parametrize("starts", [(0,), (1,), (0, 2), (1, 3)])
def test_a_late_or_gapped_soundtrack_keeps_its_times(tmp_path, suffix, codec, starts):
    film(path := tmp_path / f"a.{suffix}", codec, starts)
    samples = read_audio(Clip("a", path), 8000)
    loud = np.flatnonzero(np.abs(samples) > 0.1) / 8000
    onsets = loud[np.diff(loud, prepend=-1) > 0.3]
    np.testing.assert_allclose(onsets, starts, atol=0.03)
    assert probe(path).seconds >= starts[-1] + 0.5


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "empty"), (b"item,label\n" * 99, "not audio")]
)
def test_empty_and_mislabelled_files_are_named(tmp_path, content, cause):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(InputError, match=f"a.wav.*{cause}"):
        probe(tmp_path / "a.wav")


def test_a_playlist_opens_no_other_file_and_no_connection(tmp_path):
    soundfile.write(tmp_path / "private.wav", NOISE[:8000], 8000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.wav"
        (tmp_path / "list.m3u8").write_text(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        )
        for name in ("list.wav", "list.m3u8"):
            with pytest.raises(InputError):
                probe(tmp_path / name)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("rate", "hertz", "heard", "seconds"), [(16000, 1000, 1000, 0.3), (384_000, 50_000, 5000, 3)]
)
def test_an_excerpt_plays_its_span_and_slows_ultrasound(tmp_path, rate, hertz, heard, seconds):
    time = np.arange(2 * rate) / rate
    soundfile.write(
        tmp_path / "a.flac",
        0.1 * np.sin(2 * np.pi * hertz * time * np.where(time < 1, 0.5, 1)),
        rate,
    )
    mp3, _ = encode_excerpt(Clip("a", tmp_path / "a.flac", 1.0, 1.3))
    with av.open(io.BytesIO(mp3)) as played:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in played.decode(audio=0)])
    assert len(samples) / 32000 == pytest.approx(seconds, abs=0.05)
    assert np.abs(np.fft.rfft(samples)).argmax() * 32000 / len(samples) == pytest.approx(
        heard, rel=0.01
    )


def test_every_sample_recording_decodes_to_its_stated_length(shared_data):
    suffixes = {".wav", ".mp3", ".ogg", ".opus", ".m4a", ".nsp"}
    paths = [path for path in (shared_data / "files").iterdir() if path.suffix in suffixes]
    assert len(paths) >= 12
    for path in paths:
        info = probe(path)
        assert len(read_audio(Clip("a", path))) / info.rate == pytest.approx(info.seconds, abs=0.05)


def test_reading_leaves_no_file_open(tmp_path):
    soundfile.write(tmp_path / "a.wav", NOISE, 8000)
    gc.disable()
    try:
        for end in (None, 0.1):
            read_audio(Clip("a", tmp_path / "a.wav", end=end))
        assert not [
            file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))
        ]
    finally:
        gc.enable()


@pytest.mark.parametrize("rate", [8000, 44100, 384_000])
@pytest.mark.parametrize("samples", [128, 441, 1000, 3000, 20_000])
def test_a_brief_file_survives_resampling(tmp_path, rate, samples):
    soundfile.write(tmp_path / "a.wav", np.full(samples, 0.5), rate)
    resampled = read_audio(Clip("a", tmp_path / "a.wav"), 16000)
    assert len(resampled) == pytest.approx(samples * 16000 / rate, abs=1.5)
    np.testing.assert_allclose(resampled, 0.5, atol=0.01)


@pytest.mark.parametrize("declared", [0, 4000, 16_044])
def test_a_wav_whose_header_miscounts_is_read_whole(tmp_path, declared):
    soundfile.write(path := tmp_path / "a.wav", NOISE[:8000, 0], 8000)
    whole = soundfile.read(path, dtype="float32")[0]
    content = path.read_bytes()
    sizes = [size.to_bytes(4, "little") for size in (declared + 36, declared)]
    path.write_bytes(content[:4] + sizes[0] + content[8:40] + sizes[1] + content[44:])
    np.testing.assert_array_equal(read_audio(Clip("a", path)), whole)
    assert probe(path).seconds == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(
    "tail", [b"guan" + (900).to_bytes(4, "little") + b"x" * 900, b"ID3" + b"\7" * 900, bytes(900)]
)
def test_tags_after_a_wavs_samples_are_not_sound(tmp_path, tail):
    soundfile.write(path := tmp_path / "a.wav", NOISE[:8000, 0], 8000)
    path.write_bytes(path.read_bytes() + tail)
    assert len(read_audio(Clip("a", path))) == 8000


@pytest.mark.parametrize(("samples", "start"), [(10656, 0.25), (70000, 2.15)])
def test_a_span_near_the_end_of_a_flac_file_can_be_sought(tmp_path, samples, start):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, samples)
    soundfile.write(tmp_path / "song.flac", noise, 32000)
    first = round(start * 32000)
    found = seek_audio(Clip("end", tmp_path / "song.flac", start, start + 0.01), 32000)
    np.testing.assert_allclose(found, noise[first : first + 320], atol=1e-4)
