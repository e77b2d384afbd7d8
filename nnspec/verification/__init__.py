"""The verifier: sound bounds on a graph, and branch and bound over them. It knows only `nnspec.ir`."""
