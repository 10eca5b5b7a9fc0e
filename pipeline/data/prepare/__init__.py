"""The steps that turn raw files into a prepared folder."""
