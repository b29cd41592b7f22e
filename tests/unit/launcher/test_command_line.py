import random

import pytest

from kernelwright.launcher import adjust
from kernelwright.launcher.command_line import read_gcc, read_nvcc
from kernelwright.launcher.compiler_identity import CannotSplit
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.nvcc.nvcc_tools import KEEP, read_listing
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.launcher.settings import Settings

WORDS = """
    -c -o a.o -oa.o k.cu k.cpp -I -Iinc -I/research/inc -D X=1 -DX -gencode -arch -arch=sm_80 -t -t4
    --generate-code=arch=compute_90,code=sm_90 -Xcompiler -march=x86-64-v3 -std=c++17 -lineinfo -lm
    @file - -- = -x cu
""".split()
LISTING = f"""\
#$ CICC_PATH=/cuda/nvvm/bin
#$ gcc -E -x c++ "k.cu" -o "{KEEP}/k.cpp4.ii"
#$ cudafe++ --orig_src_path_name "/a $b "c"/k.cu" --m64 "{KEEP}/k.cpp4.ii"
#$ gcc -E -x c++ "k.cu" -o "{KEEP}/k.cpp1.ii"
#$ "$CICC_PATH/cicc" -arch compute_80 "{KEEP}/k.cpp1.ii" -o "{KEEP}/k.ptx"
#$ ptxas -arch=sm_80 "{KEEP}/k.ptx" -o "{KEEP}/k.cubin"
#$ fatbinary --create="{KEEP}/k.fatbin"
#$ gcc -c -x c++ "{KEEP}/k.cudafe1.cpp" -o "{KEEP}/object.o"
"""
SM90 = "-gencode=arch=compute_90,code=sm_90"


@pytest.fixture
def adjusted(tmp_path):
    def apply(change, words, **settings):
        journal = Journal(tmp_path)
        journal.start()
        base = Settings("nvcc", [], [], "g++", [], str(tmp_path), "", 1, 1, {}, [], archs="9.0")
        line = change(read_nvcc(words.split()), base._replace(**settings), journal.note)
        return " ".join(line.words), journal.notes()

    return apply


@pytest.mark.parametrize("read", [read_gcc, read_nvcc])
def test_no_word_is_lost_or_changed(read):
    chance = random.Random(7)
    for _ in range(2000):
        words = chance.choices(WORDS, k=chance.randrange(9))
        assert read(words).words == words


@pytest.mark.parametrize(
    ("words", "archs"),
    [
        ("-I/research/inc -Xcompiler=-march=x86-64-v3 -Xcompiler -arch", ""),
        ("-arch=sm_80", "8.0+PTX"),
        ("--gpu-architecture compute_80 --gpu-code sm_86", "8.6"),
        ("-gencode arch=compute_90a,code=sm_90a", "9.0a"),
        ('--generate-code=arch=compute_80,code=[sm_80,"compute_80"]', "8.0+PTX"),
    ],
)
def test_arch_flags_are_known_by_their_exact_names(words, archs):
    assert str(adjust.archs_in(read_nvcc(words.split()))) == archs


@pytest.mark.parametrize(
    ("mode", "given", "result", "note"),
    [
        ("respect", "k.cu", f"k.cu {SM90}", "were added"),
        ("respect", "-arch=sm_80 k.cu", "-arch=sm_80 k.cu", "were kept"),
        ("respect", "-arch=native k.cu", f"k.cu {SM90}", "was replaced"),
        ("override", "-arch=sm_80 k.cu", f"k.cu {SM90}", "was replaced"),
    ],
)
def test_no_arch_flag_changes_silently(adjusted, mode, given, result, note):
    words, (said,) = adjusted(adjust.with_archs, given, arch_flags=mode)
    assert words == result
    assert note in said


def test_cxx_std_keeps_the_dialect_and_leaves_c_alone(adjusted):
    assert adjusted(adjust.with_cxx_std, "-std=gnu++14 a.cpp", cxx_std=20)[0].endswith("gnu++20")
    assert adjusted(adjust.with_cxx_std, "a.c", cxx_std=20) == ("a.c", [])


def test_only_whole_folder_names_are_replaced():
    names = PrefixMap({"project": "/src/p", "torch": "/src/p/torch"})
    text = "-I/src/p/torch/include /src/p/k.cu /src/p2/k.cu /other/src/p"
    fixed = "-I/build/torch/include /build/project/k.cu /src/p2/k.cu /other/src/p"
    assert names.fixed(text) == fixed
    assert names.real(fixed) == text


def test_a_listing_is_read():
    listing = read_listing(LISTING)
    assert listing.cicc[0][0] == "/cuda/nvvm/bin/cicc"
    assert len(listing.preprocess) == 2


@pytest.mark.parametrize("line", ["tileiras x", 'gcc -E "-DA=$B" k.cu', 'ptxas "', "fatbinary"])
def test_a_line_that_is_not_recognised_refuses_the_listing(line):
    with pytest.raises(CannotSplit):
        read_listing(f"{LISTING}#$ {line}\n")


def test_a_damaged_listing_is_read_or_refused():
    chance, refused = random.Random(3), 0
    for _ in range(500):
        start = chance.randrange(len(LISTING))
        cut = LISTING[:start] + chance.choice('"\n $#') + LISTING[start + chance.randrange(60) :]
        try:
            assert read_listing(cut).cicc
        except CannotSplit:
            refused += 1
    assert 0 < refused < 500
