"""Upgrading what earlier releases stored, as it is loaded, so that other code knows one version."""
