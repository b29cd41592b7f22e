"""Generated uses of torch's real headers must compile to the same code, trimmed or not.

The names of one case keep declarations alive for every other case in its unit. So a trimmed unit
holds the cases of a single type, and these name little but that type. Nothing is hidden in a plain
unit, and one of those holds all cases.
"""

import random
import re
import subprocess
import sys

import pytest

from kernelwright.cell import TorchSource
from kernelwright.launcher.trim.bodies import has_trap
from kernelwright.launcher.trim.trimmer import Trimmer
from kernelwright.provision.torch.parts import provision_headers
from kernelwright.versions import Release, known_torches

pytestmark = pytest.mark.slow

CASES_FOR_A_TYPE = 12
PRELUDE = """
#include <cmath>
#include <limits>
#include <ostream>
template <class T> T& lvalue();
template <class T> struct Type {};
"""

#: Each set of headers with the types to try. Some types are reached without their name.
TYPES = {
    "c10/core/TensorImpl.h c10/core/Scalar.h c10/util/BFloat16-math.h c10/core/DeviceGuard.h": [
        "c10::Half",
        "c10::BFloat16",
        "c10::Float8_e4m3fn",
        "c10::complex<float>",
        "c10::Scalar",
        "c10::SymInt",
        "c10::Device",
        "c10::ScalarType",
        "c10::DispatchKeySet",
        "c10::SmallVector<long, 4>",
        "decltype(lvalue<c10::TensorImpl>().sizes())",
        "decltype(lvalue<c10::TensorImpl>().dtype())",
    ],
    "ATen/ATen.h torch/library.h": [
        "at::Tensor",
        "at::TensorArg",
        "c10::IValue",
        "c10::Symbol",
        "c10::List<long>",
        "std::optional<at::Tensor>",
        "at::indexing::Slice",
        "decltype(lvalue<at::Tensor>().options())",
        "decltype(*lvalue<c10::IValue>().toTuple())",
        "torch::Library",
    ],
}
OPERANDS = ["x", "1", "1.5", "1.5f", "true"]
OPERATORS = ["+", "-", "*", "/", "==", "!=", "<", ">=", "&", "|", "+=", "*="]
TARGETS = ["bool", "long", "double", "std::string", "std::vector<long>", "const void*"]
#: These are only asked about. Many would not compile, for reasons that no trait can see.
QUESTIONS = [
    "lvalue<std::ostream&>() << x",
    "std::hash<T>{}(x)",
    "T{}",
    "T{1, 2}",
    "x = {}",
    "x[0]",
    "x.begin()",
    "x.dtype()",
    "std::array<char, sizeof(T)>{}",
    "std::bool_constant<std::is_trivially_copyable_v<T>>{}",
    "std::bool_constant<std::is_nothrow_move_constructible_v<T>>{}",
    "std::integral_constant<int, std::numeric_limits<T>::digits>{}",
]
CALLS = ["toString(x)", "swap(x, x)", "abs(x)", "std::sqrt(x)", "std::exp(x)", "std::pow(x, 2)"]
#: For the types that have them: registrations, and calls with braced lists among overloads.
OWN_USES = {
    "at::Tensor": [
        "x.index({0, 1})",
        "x.sum({0, 1}, true)",
        "x.view({1, 2})",
        "x.to(at::kHalf)",
        "at::cat({x, x}, 1)",
        "at::zeros({1, 2}, x.options())",
    ],
    "torch::Library": [
        'x.def("a(Tensor x) -> Tensor")',
        'x.def("b", &lvalue<at::Tensor(at::Tensor)>())',
        'x.impl("c", &lvalue<double(int64_t, c10::IntArrayRef)>())',
        'x.impl("d", c10::DispatchKey::CUDA, &lvalue<void(const at::Tensor&)>())',
        "x.fallback(torch::CppFunction::makeFallthrough())",
    ],
}


def expressions_for(type_name, chance):
    """Pairs of an expression on `T& x`, and whether it is also evaluated."""
    chosen = [(each, True) for each in OWN_USES.get(type_name, [])]
    chosen += [(each, False) for each in (QUESTIONS[0], *chance.sample(QUESTIONS[1:], 2))]
    chosen += [(each, True) for each in chance.sample(CALLS, 2)]
    chosen.append((f"lvalue<void({chance.choice(TARGETS)})>()(x)", True))
    while len(chosen) < CASES_FOR_A_TYPE:
        operands = chance.sample(["x", chance.choice(OPERANDS)], 2)
        operation = f" {chance.choice(OPERATORS)} ".join(operands)
        if (operation, True) not in chosen:
            chosen.append((operation, True))
    return chosen


def case(name, type_name, expression, is_evaluated):
    """Its code shows whether the expression is valid, its type, and each call that it makes."""
    return f"""
    namespace {name} {{
    template <class T, class = void> struct Try {{ static void run(T&) {{}} }};
    template <class T> auto type_of(T& x) -> Type<decltype({expression})>;
    template <class T> struct Try<T, std::void_t<decltype(type_of(lvalue<T>()))>> {{
      static void run(T& x) {{
        lvalue<decltype(type_of(x))>();
        {expression if is_evaluated else ""};
      }}
    }};
    using Subject = std::remove_cv_t<std::remove_reference_t<{type_name}>>;
    void start() {{ Try<Subject>::run(lvalue<Subject>()); }}
    }}
    """


def functions_in(assembly):
    """The instructions of each function, without the numbers that depend on the rest."""
    bodies = re.findall(r"^(\S+):\n\.LFB\d+:\n(.*?)^\.LFE", assembly, re.MULTILINE | re.DOTALL)
    return {
        name: re.findall(r"^\t(?!nop)[a-z].*", re.sub(r"\.L\w+|\.\d+", "", body), re.MULTILINE)
        for name, body in bodies
        if not name.startswith("_GLOBAL__sub_I")
    }


@pytest.mark.parametrize("headers", TYPES, ids=["c10", "ATen"])
@pytest.mark.parametrize("end", [min, max], ids=["oldest", "newest"])
def test_uses_of_torch_compile_as_with_the_whole_headers(toolchain, environment, end, headers):
    release, host = end(known_torches()), toolchain[1]
    python = Release(*sys.version_info[:2])
    torch, _ = provision_headers(python, TorchSource(f"{release}.0"), host, environment)
    include = torch.include_dirs[0]
    standard = f"-std=c++{known_torches()[release].cxx_std}"

    def compile_text(text, *flags):
        command = [*host.cxx, standard, "-w", *flags, "-", "-o", "-"]
        return subprocess.run(command, input=text, capture_output=True)

    def assembly_of(text):
        return compile_text(text, "-S", "-x", "c++-cpp-output")

    includes = "".join(f"#include <{name}>\n" for name in headers.split())
    start = compile_text((includes + PRELUDE).encode(), "-E", f"-I{include}", "-x", "c++").stdout
    start += b'\n# 1 "cases.cpp" 1\n'
    chance, units, described = random.Random(f"{release} {headers}"), [], {}
    for type_name in TYPES[headers]:
        units.append(b"")
        for expression, is_evaluated in expressions_for(type_name, chance):
            name = f"case{len(described):03}"
            described[name] = f"{expression}, for {type_name}"
            units[-1] += case(name, type_name, expression, is_evaluated).encode()

    whole = assembly_of(start + b"".join(units))
    assert whole.returncode == 0, whole.stderr.decode()
    plain = functions_in(whole.stdout.decode())
    initialisers = {name for name in plain if "__static_initialization" in name}

    trimmer = Trimmer([f"{include}/"], [f"{host.bin_dir.parent}/"])
    differences, compared, loosened = set(), set(), 0
    for unit in units:
        done = assembly_of(trimmer.trim(start + unit).text)
        if done.returncode or has_trap(done.stdout):
            done = assembly_of(trimmer.trim(start + unit, loose=True).text)
            loosened += 1
        assert done.returncode == 0, done.stderr.decode()
        trimmed = functions_in(done.stdout.decode())
        differences |= {n for n in {*trimmed, *initialisers} if trimmed.get(n) != plain.get(n)}
        compared.update(re.findall(r"case\d{3}", " ".join(trimmed)))

    print(f"torch {release}: {len(compared)} cases; {loosened} of {len(units)} units were loosened")
    cases = {each for name in differences for each in re.findall(r"case\d{3}", name)}
    assert not differences, [described[each] for each in sorted(cases)]
    assert compared == set(described)
    assert len(compared) >= CASES_FOR_A_TYPE * len(TYPES[headers])
