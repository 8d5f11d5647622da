"""Past these limits code runs as Python. They keep compiling quick; docs/python.md lists them."""

CALL_DEPTH = 24  # Inlined calls, one inside another.
RECURSIONS = 256  # Inlined calls of functions from inside themselves.
NESTING = 40  # Loops and branches, one inside another, inlined ones included.
STATEMENTS = 50_000  # Statements evaluated, counting each inlined or unrolled copy.
UNROLLED = 2048  # Trips of all the unrolled loops and comprehensions together.
ITEMS = 256  # Of a tuple, list or comprehension that is taken apart.
UNROLLED_TRIPS = 16  # Of a comprehension, or a loop whose body needs a known counter.
TYPES = 6  # That one variable may have at one place.
COMBINATIONS = 64  # Of the types that the operands of one operation may have.
