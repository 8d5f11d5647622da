"""The first half of an entry: Python code that fetches each input and tests what was assumed."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from arrkernel.frontend.interface import MISS, UNBOUND

_LITERALS = (type(None), bool, int, str)


class Guards:
    def __init__(self, parameters: Sequence[str]) -> None:
        self.parameters = parameters
        self.constants: dict[str, Any] = {"MISS": MISS, "UNBOUND": UNBOUND}
        self._constant_names: dict[int, str] = {}
        self._lines: dict[str, None] = {}
        self._variables: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        """Code for an object that the entry may keep alive."""
        if type(value) in _LITERALS and not (type(value) is int and value.bit_length() > 64):
            return repr(value)
        if id(value) not in self._constant_names:
            hint = getattr(value, "__name__", "")
            hint = hint if isinstance(hint, str) and hint.isidentifier() else "constant"
            name = self._constant_names[id(value)] = f"{hint}_{len(self.constants)}"
            self.constants[name] = value
        return self._constant_names[id(value)]

    def fetch(self, code: str) -> str:
        """A variable that holds the value of some code. If that raises, the guards fail."""
        if code.isidentifier():
            return code
        if code not in self._variables:
            self._variables[code] = f"v{len(self._variables)}"
            self._lines[f"{self._variables[code]} = {code}"] = None
        return self._variables[code]

    def unpack(self, code: str, count: int) -> list[str]:
        """Variables for the items of a sequence, which must have that many."""
        variables = [f"a{number}" for number in range(count)]
        self._lines[f"[{', '.join(variables)}] = {code}"] = None
        return variables

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return MISS"] = None

    def require_same(self, code: str, value: Any) -> None:
        self.require(f"{code} is {self.constant(value)}")

    def source(self, body: Sequence[str]) -> str:
        """A function `link(run)`, whose result runs the body if the guards hold."""
        lines = [
            "try:",
            *(f"    {line}" for line in self._lines or ["pass"]),
            "except (LookupError, AttributeError, ValueError):",
            "    return MISS",
            *body,
        ]
        header = f"def link(run):\n    def entry({', '.join(self.parameters)}):\n"
        return header + "".join(f"        {line}\n" for line in lines) + "    return entry\n"

    def linker(self, source: str) -> Callable[[Any], Callable[..., Any]]:
        """The source's `link`, compiled when first used. It holds only the constants."""
        constants = dict(self.constants)

        @cache
        def compiled() -> Any:
            exec(compile(source, "<arrkernel entry>", "exec"), constants)
            return constants["link"]

        return lambda run: compiled()(run)

    def predicate(self) -> Callable[..., bool]:
        """Whether an entry's arguments pass the guards so far."""
        link = self.linker(self.source(["return True"]))
        return lambda *arguments: link(None)(*arguments) is True
