"""Each kind of block in a spec, evaluated and checked."""
