"""The trimmer as a function from text to text. No compiler runs here."""

import random
import re

import pytest

from kernelwright.launcher.trim.interference import Interference
from kernelwright.launcher.trim.statements import NotUnderstood
from kernelwright.launcher.trim.trimmer import Trimmer


def unit(*files):
    """Preprocessed text from pairs of a path and its content."""
    stretches = [f'\n# 1 "{path}" 1\n{text}\n' for path, text in files]
    return ('# 0 "a.cpp"' + "".join(stretches)).encode()


def trim_files(*files, store=None, **options):
    trimmer = Trimmer(["/lib/", "/python/"], ["/system/"], store)
    return trimmer.trim(unit(*files), **options).text.decode()


def trim(library, project="", **options):
    return trim_files(("/lib/c10/a.h", library), ("a.cpp", project), **options)


@pytest.mark.parametrize(
    "declaration",
    [
        "struct gone { int x; };",
        "class gone;",
        "enum class gone : int { a };",
        "enum { gone };",
        "using gone = int;",
        "typedef struct { int x; } gone;",
        "typedef void (*gone)(int);",
        "int gone(int);",
        "struct T {}; T* gone(T* x);",
        "inline int gone() { return '}' + 1'000; }",
        "static int gone() { return 1; }",
        "template <class T> T gone(T);",
        "constexpr Symbol gone(1);",
        "static const int gone = 1 << 3;",
        "extern int gone;",
        "struct gone { gone(); }; inline gone::gone() {}",
        "struct gone {}; template <> struct std::hash<gone> {};",
        "struct gone {}; static_assert(sizeof(gone) == 1);",
        "namespace unseen { struct A {}; bool operator==(A, A gone); }",
        'static PyMethodDef gone[] = {{"a", reinterpret_cast<F>(f)}};',
    ],
)
def test_what_nothing_names_is_removed(declaration):
    assert "gone" not in trim(declaration)
    named = trim(declaration, "using namespace unseen; gone; hash;")
    assert named.count("gone") == declaration.count("gone") + 1


@pytest.mark.parametrize(
    "declaration",
    [
        "static R stays;",
        'static R stays("name");',
        "static R stays('c');",
        "static R stays(1);",
        "R stays(value);",
        "R stays(a * b);",
        "R stays(a & b, c);",
        "R stays(new R);",
        "R stays(sizeof x);",
        "R stays(int(x) + 1);",
        "static R* stays(make());",
        "const R (stays);",
        "static R stays{};",
        "struct R {} stays;",
        "static const int stays = f();",
        "static const int stays = object;",
        "static const int stays = 5_units;",
        "static const R stays = 1;",
        "static PyMethodDef stays[] = {{name(), f}};",
        "int stays = 1;",
        "int stays() { return 1; }",
        "int f(int), stays = g();",
        "struct A { static inline R stays; };",
        "struct A { struct B { inline static const int stays = f(); }; };",
        "struct A { __attribute__((used)) static void stays() {} };",
        "[[gnu::constructor]] static void stays() {}",
        "__attribute__((global)) void stays() {}",
        "template struct stays<int>;",
        'asm("stays:");',
        "#pragma stays",
    ],
)
def test_what_may_have_an_effect_stays_though_nothing_names_it(declaration):
    assert declaration in trim(declaration)


def test_every_declaration_that_leads_to_a_registering_template_stays():
    library = """
        template <class T> struct Base { static inline bool done = add<T>(); };
        template <class T> using Alias = Base<T>;
        struct A { bool unnamed() { return Alias<A>::done; } };
        struct Unrelated {};
    """
    assert "bool unnamed() { return Alias<A>::done; }" in trim(library)
    assert "Unrelated" not in trim(library)


@pytest.mark.parametrize(
    ("project", "kept"),
    [
        ("f();", {0}),
        ("a::f();", {0, 1}),
        ("x.f(); y->f(); std::f();", set()),
        ("using namespace a; int f;", {0, 1}),
        ("namespace short_for = a::b; short_for::f();", {0, 1, 2}),
        ('"f";', set()),
        ("\n#pragma unroll f\n", {0}),
    ],
)
def test_a_name_keeps_what_lookup_can_find(project, kept):
    library = "void f(int n0); namespace a { void f(int n1); namespace b { void f(int n2); } }"
    found = {int(number) for number in re.findall(r"int n(\d)", trim(library, project))}
    assert found == kept


def test_overloads_and_definitions_stay_together_wherever_they_stand():
    early = "struct Late; void f(int); inline void g(Late*) { f(1); }"
    late = "struct Late { int x; }; struct Other {}; void f(Other);"
    text = trim_files(("/lib/a.h", early), ("/lib/b.h", late), ("a.cpp", "g(0);"))
    assert "struct Late { int x; };" in text
    assert "void f(Other);" in text


def test_a_friend_needs_only_its_declaration():
    text = trim("class F; struct A { friend class F; }; class F { int member; };", "A a;")
    assert "class F;" in text
    assert "member" not in text


def test_a_library_keeps_nothing_of_one_that_comes_later():
    files = [
        ("/lib/a.h", "struct _object; using PyObject = _object; void f(PyObject*);"),
        ("/python/a.h", "typedef struct _object PyObject; struct _object { int count; };"),
    ]
    assert "count" not in trim_files(*files, ("a.cpp", "f(0);"))
    assert "count" in trim_files(*files, ("a.cpp", "PyObject* x;"))


def test_a_class_loses_only_the_methods_that_nothing_names():
    library = "struct A { A(); int used(); int gone(); virtual int v(); const Big (*const p); };"
    text = trim(library, "A{}.used();")
    assert "gone" not in text
    assert all(each in text for each in ("A();", "used()", "v()", "(*const p)"))
    assert "gone" in trim(library, "A{}.used();", loose=True)


LATE = [
    ("/lib/a.h", "struct Late; void take(const Late&);"),
    ("/lib/b.h", "struct Late { Late(int) : x{one()} {} void (*hook)(){two}; int x; };"),
    ("/lib/c.h", "template <class T> bool operator<(Late, T) { return three(); }"),
]


def test_a_body_that_is_probably_unused_becomes_a_trap():
    text = trim_files(*LATE, ("a.cpp", "take(1);"))
    assert re.findall(r"one|two|three", text) == ["two"]
    assert "Late(int)  __attribute__((__error__(" in text
    assert "bool operator<(Late, T) {__asm__(" in text
    assert "error" not in trim_files(*LATE, ("a.cpp", "take(Late{1});"))
    assert "error" not in trim_files(*LATE, ("a.cpp", "take(1);"), loose=True)


def test_a_device_pass_empties_a_template_only_if_the_host_pass_trapped_it():
    text, trimmer = unit(*LATE, ("a.cpp", "take(1);")), Trimmer(["/lib/"], [])
    assert b"three" in trimmer.trim(text, for_device=True).text
    trimmer.trim(text)
    assert b"three" not in trimmer.trim(text, for_device=True).text


def test_a_trap_does_not_empty_its_used_twin_in_a_device_pass():
    template = "template <class T> struct Late { void run() { launch(); } };"
    text = unit(
        ("/lib/a.h", "namespace m { template <class T> struct Late; void take(Late<int>*); }"),
        ("/lib/b.h", f"namespace m {{ {template} }} namespace n {{ {template} }}"),
        ("a.cpp", "m::take(0); n::Late<int>{};"),
    )
    trimmer = Trimmer(["/lib/"], [])
    assert trimmer.trim(text).text.count(b"launch") == 1
    assert b"launch" in trimmer.trim(text, for_device=True).text


@pytest.mark.parametrize(
    "function",
    [
        "__attribute__((device)) inline int f() { return needed; }",
        "constexpr int f() { return needed; }",
        "inline auto f() { return needed; }",
        "template <class T> int f() { return needed; }",
        "inline void f() { g([] __attribute__((device)) { needed; }); }",
    ],
)
def test_a_device_pass_keeps_the_bodies_that_may_matter(function):
    text = trim(function + " inline int h() { return host; }", "f(); h();", for_device=True)
    assert "needed" in text
    assert "host" not in text


@pytest.mark.parametrize(
    "library", ["namespace a {", "}", "struct A { int x;", "int f(int;", "struct R {} r{};"]
)
def test_text_that_is_not_understood_is_refused(library):
    with pytest.raises(NotUnderstood):
        trim(library)


class Store(dict):
    put = dict.__setitem__


def test_a_store_saves_the_splitting_and_changes_nothing(monkeypatch):
    files, store = [*LATE, ("a.cpp", "take(1);")], Store()
    expected = trim_files(*files)
    assert trim_files(*files, store=store) == expected
    assert "changed" in trim_files(("/lib/a.h", "int changed = 1;"), store=store)
    monkeypatch.setattr("kernelwright.launcher.trim.splitting.split", None)
    assert trim_files(*files, store=store) == expected


RAW_PARTS = [
    "{",
    "}",
    "(",
    ')"',
    "'",
    '"',
    "\\",
    "\n",
    '\n# 7 "/lib/x.h" 1\n',
    "\n#pragma x\n",
    ";",
]
FORMS = [
    "inline auto {name}() {{ return {use}; }}",
    "struct {name} {{ int x = {use}; }};",
    "template <class T, int N = (1 > 0)> constexpr auto {name} = {use};",
    "enum class {name} {{ x = sizeof({use}) }};",
]


@pytest.mark.parametrize("seed", range(100))
def test_exactly_the_closure_is_kept_verbatim_and_on_its_line(seed):
    chance = random.Random(seed)
    names = [f"name{number}" for number in range(12)]
    uses = {name: chance.sample(names, chance.choice([0, 1, 1, 2])) for name in names}
    texts = {}
    for name in names:
        content = "".join(chance.choices([*RAW_PARTS, *names], k=chance.randrange(6)))
        literals = [f'R"+({content})+"', '"ERROR"', "'\"'", "0xA'B", '"R\\"("', "u8'}'"]
        use = " + ".join([*chance.sample(literals, 3), *uses[name]])
        texts[name] = chance.choice(FORMS).format(name=name, use=use)
    library = "".join("\n" * chance.randrange(3) + text for text in texts.values())
    project = 'name0; R"(\n# 1 "/lib/y.h" 1\n{ name1 )";'

    reached = ["name0"]
    for name in reached:
        reached += [each for each in uses[name] if each not in reached]
    trimmed = trim(library, project, loose=seed % 2)
    assert project in trimmed
    for name, text in texts.items():
        line = library.count("\n", 0, library.index(text)) + 1
        assert (f'# {line} "/lib/c10/a.h"\n{text}' in trimmed) == (name in reached)


@pytest.mark.parametrize("value", ["1", '"name"', "++count", "count++", "enrol<T>()", "name, 2"])
def test_a_projects_variable_template_that_runs_code_stops_trimming(value):
    with pytest.raises(Interference, match="template id runs code"):
        trim("int gone(int);", f"template <class T> Entry id({value});")


@pytest.mark.parametrize(
    "parameters", ["T const& x", "T&&... rest", "T (&row)[3]", "T (*f)(int)", "T const& x = T()"]
)
def test_a_projects_function_template_does_not_stop_trimming(parameters):
    assert "gone" not in trim("int gone(int);", f"template <class T> Entry make({parameters});")
