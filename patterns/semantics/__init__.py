"""The semantics of ONNX operators: schemas, canonical parameters, type inference and evaluation."""
