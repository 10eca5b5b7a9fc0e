"""The way from a raw value to its id: rules, tokens and vocabularies."""
