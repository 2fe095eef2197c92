"""The commands that do not train. Each one's function takes an `Invocation`."""
