"""All input, output and distribution."""
