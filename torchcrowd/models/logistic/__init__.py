"""The solver under the linear and kernel softmax models."""
