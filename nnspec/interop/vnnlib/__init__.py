"""Verification of VNN-LIB properties of ONNX networks."""
