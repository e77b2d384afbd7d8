"""The intermediate representation: a network as a DAG of typed operators and a flat dict of arrays."""
