"""The processor that code is generated for: this one, or another one in tests."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llvmlite import binding as llvm


@dataclass(frozen=True)
class Machine:
    """A target in LLVM's words. `features` reads like "+avx2,+fma,-avx512f"."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    def can_run(self, other: "Machine") -> bool:
        """Whether code made for `other` runs here."""
        if other == self:
            return True
        same_system = self.is_x86 and other.is_x86 and "linux" in self.triple
        wanted = [feature[1:] for feature in other.features.split(",") if feature[0] == "+"]
        return same_system and all(map(self.has, wanted))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_avx512(self) -> bool:
        return self.has("avx512dq") and self.has("avx512vl")

    @property
    def has_cheap_masks(self) -> bool:
        """Elsewhere a masked load or store takes ten or more cycles, or a branch for each lane."""
        return self.has_avx512

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32


@cache
def host() -> Machine:
    """The processor that this process runs on."""
    features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


_AVX2 = "+sse4.1,+avx,+avx2,+fma,+f16c"
EXAMPLES = {
    "sse4": Machine("x86_64-unknown-linux-gnu", "x86-64-v2", "+sse4.1"),
    "avx2": Machine("x86_64-unknown-linux-gnu", "x86-64-v3", _AVX2),
    "avx512": Machine(
        "x86_64-unknown-linux-gnu", "x86-64-v4", f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
    ),
    "neon": Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    "apple": Machine("arm64-apple-darwin", "apple-m1", "+neon"),
}
"""One machine of each kind that the back end tells apart."""


@cache
def cache_bytes(level: int) -> int:
    """The size of one data cache of this level (1 to 3): a typical one, if the OS does not say."""
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            found, kind, size = ((index / name).read_text() for name in ("level", "type", "size"))
        except OSError:
            continue
        if int(found) == level and kind.strip() != "Instruction":
            return int(size.strip().removesuffix("K")) << 10
    return {1: 32 << 10, 2: 1 << 20, 3: 16 << 20}[level]
