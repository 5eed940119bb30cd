"""Where the generator's decisions come from. Each is a number below 256, and 0 is always the simplest."""

import random


class Choices:
    def below(self, count):
        raise NotImplementedError

    def together(self, function):
        """Call a function whose choices belong together, so that shrinking can drop them as one."""
        return function()

    def pick(self, options):
        return options[self.below(len(options))] if len(options) > 1 else options[0]

    def between(self, low, high):
        return self.pick(range(low, high + 1))

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def weighted(self, weights):
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])


class Seeded(Choices):
    """The same for a seed on every machine and in every version of Python and of hypothesis."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.made = bytearray()

    def below(self, count):
        self.made.append(int(self.random.random() * count))
        return self.made[-1]
