"""ONNX export, an interpreter of the graph IR, and ONNX import, a builder of it."""
