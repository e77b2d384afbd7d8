"""Interoperability with ONNX, VNN-LIB and scikit-learn."""
