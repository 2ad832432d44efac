"""The instruction sets that `ceiling` can measure: the forms of the CPU kernels, with and without VNNI."""

from llvmlite import binding
from msgspec import Struct

from heddle.core.backends.cpu.form import FORMS, Form


class InstructionSet(Struct, frozen=True):
    form: Form  # gives the vector width, and how many accumulators fit in the registers
    vnni: str | None = None  # LLVM's name of the feature that adds integer dot products at that width

    @property
    def features(self) -> tuple[str, ...]:
        return (*self.form.needs, self.vnni) if self.vnni else self.form.needs


_FORMS = {form.name: form for form in FORMS}
INSTRUCTION_SETS = {
    "avx512-vnni": InstructionSet(_FORMS["avx512"], vnni="avx512vnni"),
    "avx512": InstructionSet(_FORMS["avx512"]),
    "avx-vnni": InstructionSet(_FORMS["avx2"], vnni="avxvnni"),
    "avx2": InstructionSet(_FORMS["avx2"]),
    "portable": InstructionSet(_FORMS["portable"]),
}


def supported() -> list[str]:
    """The names of those that this processor has, the widest first."""
    host = binding.get_host_cpu_features()
    return [name for name, isa in INSTRUCTION_SETS.items() if all(host.get(feature) for feature in isa.features)]
