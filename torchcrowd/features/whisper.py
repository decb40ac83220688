"""Whisper's encoder on each clip's own length.

transformers' forward pass insists on 30 s of input, though the weights do not. Here the frames of
all the clips lie end to end, so that each layer is a few large products and only attention needs to
know where a clip ends.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, pad, scaled_dot_product_attention

from torchcrowd.features.frontend import power_spectrum
from torchcrowd.features.ragged import Ragged


class PackedLayer(nn.Module):
    """One of transformers' layers, under the same names, for frames that lie end to end."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        for name, part in layer.named_children():
            self.add_module(name, part)

    def forward(self: Any, states: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """`states` is [frames, dims]."""
        attention = self.self_attn
        normalised = self.self_attn_layer_norm(states)
        heads = [
            project(normalised).unflatten(1, (attention.num_heads, -1))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        states = states + attention.out_proj(attend(*heads).flatten(1))
        return states + self.fc2(self.activation_fn(self.fc1(self.final_layer_norm(states))))


def whisper_states(
    model: Any, extractor: Any, waves: Sequence[Tensor], layers: Sequence[int]
) -> Ragged:
    """Each wave's [frames, layers x dims]. Layer 0 is the input, and the last one is normalised.

    Under autocast the spectra, and the sums between layers, stay float32.
    """
    with torch.autocast(waves[0].device.type, enabled=False):
        mel = _log_mel(waves, extractor, model.conv2.stride[0])
    frames = _convolve(model.conv2, _convolve(model.conv1, mel.like(mel.values.to(model.dtype))))
    states = [frames.values + model.embed_positions.weight[frames.positions()]]
    attend = _attention(frames)
    for layer in model.layers:
        states.append(layer(states[-1], attend))
    if len(model.layers) == model.config.encoder_layers:
        states[-1] = model.layer_norm(states[-1])
    return frames.like(torch.cat([states[layer] for layer in layers], dim=1).to(mel.values))


def _log_mel(waves: Sequence[Tensor], extractor: Any, multiple: int) -> Ragged:
    """log10 powers, floored 80 dB below each clip's peak and scaled to about ±1.

    A clip gets a `multiple` of frames. As in Whisper, it is mirrored before its start, and silent
    after its end.
    """
    size, hop = extractor.n_fft, extractor.hop_length
    silence = waves[0].new_zeros(size + multiple * hop)

    def framed(wave: Tensor) -> Tensor:
        extended = torch.cat([wave[1 : size // 2 + 1].flip(0), wave, silence])
        return extended.unfold(0, size, hop)[: multiple * -(-len(wave) // (multiple * hop))]

    frames = Ragged.join(map(framed, waves))
    power = power_spectrum(frames.values * torch.hann_window(size, device=silence.device))
    filters = power.new_tensor(extractor.mel_filters)
    log_mel = (power @ filters).clamp_min(1e-10).log10()
    peaks = frames.like(log_mel.amax(1, keepdim=True)).max()
    return frames.like((log_mel.maximum(frames.spread(peaks) - 8) + 4) / 4)


def _convolve(convolution: nn.Conv1d, frames: Ragged) -> Ragged:
    """Three taps within each clip, then GELU. As a product, it needs no plan for each length."""
    width, stride = convolution.in_channels, convolution.stride[0]
    taps = Ragged.join(
        pad(clip.flatten(), (width, width)).unfold(0, 3 * width, stride * width)
        for clip in frames.split()
    )
    return taps.like(gelu(linear(taps.values, convolution.weight.mT.flatten(1), convolution.bias)))


def _attention(frames: Ragged) -> Callable[..., Tensor]:
    """Attention within each clip, on queries, keys and values of [frames, heads, dims].

    A CPU takes a clip at a time, since it would pay for padding. A GPU takes them all at once,
    under a mask.
    """

    def in_turn(*heads: Tensor) -> Tensor:
        by_clip = [part.transpose(0, 1)[None].split(frames.counts, dim=2) for part in heads]
        attended = map(scaled_dot_product_attention, *by_clip)
        return torch.cat([clip[0].transpose(0, 1) for clip in attended])

    if frames.values.is_cpu:
        return in_turn
    time = torch.arange(max(frames.counts), device=frames.values.device)
    rows = frames.firsts[:, None] + torch.minimum(time, frames.lengths[:, None] - 1)
    heard = (time < frames.lengths[:, None])[:, None, None]
    clip = frames.spread(torch.arange(len(rows), device=time.device))
    position = frames.positions()

    def at_once(*heads: Tensor) -> Tensor:
        query, key, value = (part[rows].transpose(1, 2) for part in heads)
        attended = scaled_dot_product_attention(query, key, value, attn_mask=heard)
        return attended[clip, :, position]

    return at_once
