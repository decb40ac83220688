"""A .tflite file with BirdNET's input and embedding, for tests that lack the real one."""

import numpy as np
import pytest


def write_tiny_birdnet(path, samples=144_000, dims=1024):
    """Its embedding of a window is the window's first `dims` samples."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    import flatbuffers

    def made(kind, **fields):
        part = kind()
        vars(part).update(fields)
        return part

    def tensor(shape, buffer=0):
        kind = schema.TensorType.INT32 if buffer else schema.TensorType.FLOAT32
        return made(schema.TensorT, shape=shape, type=kind, buffer=buffer, name="tensor")

    def constant(*values):
        return made(schema.BufferT, data=np.array(values, "<i4").view(np.uint8))

    graph = made(
        schema.SubGraphT,
        tensors=[tensor([1, samples]), tensor([2], 1), tensor([2], 2), *[tensor([1, dims])] * 2],
        inputs=[0],
        outputs=[4],
        operators=[
            made(schema.OperatorT, opcodeIndex=0, inputs=[0, 1, 2], outputs=[3]),
            made(schema.OperatorT, opcodeIndex=1, inputs=[3], outputs=[4]),
        ],
    )
    codes = [
        made(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code)
        for code in (schema.BuiltinOperator.SLICE, schema.BuiltinOperator.LOGISTIC)
    ]
    buffers = [schema.BufferT(), constant(0, 0), constant(1, dims)]
    model = made(schema.ModelT, version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path
