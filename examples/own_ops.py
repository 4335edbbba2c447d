"""Three ops in a domain of your own. Import this file, or give it to `benday train --plugin`."""

import benday as bd

DOMAIN = "com.example"


def leaky(op, x, alpha=0.01):
    """The op of PopART's tutorial. Its gradient follows from its parts."""
    return op.Where(x > 0, x, x * alpha)


def straight_through(op, inputs, outputs, gradients):
    """Rounding has no slope, so training treats it as the identity."""
    return gradients[0]


def reversed_gradient(op, inputs, outputs, gradients, strength=1.0):
    """The layers before it learn to defeat those after it."""
    return gradients[0] * -strength


bd.define_op("Leaky", leaky, domain=DOMAIN)
bd.define_op("StraightRound", lambda op, x: op.Round(x), straight_through, domain=DOMAIN)
bd.define_op("ReverseGradient", lambda op, x, strength=1.0: x, reversed_gradient, domain=DOMAIN)
