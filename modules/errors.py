"""How a module declines its settings or its data."""


class Unsuitable(ValueError):
    """A constructor's refusal. The user is shown its text, which should give the reason."""
