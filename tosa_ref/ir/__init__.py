"""The IR: types, operators, nodes and graphs, and their text form."""
