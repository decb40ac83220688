from torchcrowd.data.audio import encode_excerpt as encode_excerpt
