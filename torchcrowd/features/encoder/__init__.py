"""The states of a pretrained speech model, frame by frame or pooled."""
