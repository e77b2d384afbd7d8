"""Infer a spec from a table: profile its columns, infer their types, and render the result as YAML."""
