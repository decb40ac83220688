"""Texture of the face in a video: LBP, LBP-TOP and QLZM."""
