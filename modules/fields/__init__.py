"""The kinds of field. Each says how its values are stored, batched, embedded and corrupted.

These files import no torch, so that preparing and encoding need none.
"""
