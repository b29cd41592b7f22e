import random

from kernelwright.launcher.command_line import read_gcc
from kernelwright.launcher.dependency_files import linker_inputs_in, prerequisites_in, write_depfile
from kernelwright.launcher.linking import can_be_listed, library_folders, link_inputs


def test_what_we_write_is_read_back(tmp_path):
    chance, rule = random.Random(5), tmp_path / "a.d"
    for _ in range(300):
        files = [
            "/" + "".join(chance.choices("ab #$:'é/", k=8)) for _ in range(chance.randrange(4))
        ]
        write_depfile(read_gcc(["-MD", "-MF", str(rule), "-o", "a.o"]), files)
        assert prerequisites_in(rule) == files


def test_the_linkers_list_may_hold_spaces(tmp_path):
    spaced = tmp_path / "a b.a"
    spaced.touch()
    escaped = str(spaced).replace(" ", "\\ ")
    (tmp_path / "link.d").write_text(f"a.so: \\\n  {spaced} \\\n {escaped}\n\n{spaced}:\n")
    assert linker_inputs_in(tmp_path / "link.d") == [str(spaced)] * 2


def test_links_whose_inputs_are_hidden_are_known(tmp_path):
    for word in ("@objects", "-Wl,@objects", "-specs=x", "-Wl,-plugin,x.so"):
        assert not can_be_listed(read_gcc(["a.o", word]))
    assert can_be_listed(read_gcc(["a@b.o", "-Wl,-Bsymbolic"]))
    (tmp_path / "thin.a").write_text("!<thin>\n")
    assert link_inputs(read_gcc([]), [str(tmp_path / "thin.a")], {}) is None


def test_library_folders_are_found_behind_the_driver():
    line = read_gcc("-L/a -Wl,-L/b,-z,now -Wl,-L,/c -Xlinker --library-path=/d".split())
    assert sorted(library_folders(line)) == ["/a", "/b", "/c", "/d"]
