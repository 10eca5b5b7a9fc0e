"""The ways in: the command line and the torchx components."""
