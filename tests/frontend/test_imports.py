from attnc.frontend.builtins.registry import BUILTINS
from attnc.frontend.load import load
from attnc.frontend.modules import read_files, stdlib_modules
from attnc.ir import masks
from tests.support.kv import completed, loaded, refusals, write


def capacity(folder, text):
    return loaded(folder, text + "\ncache { capacity = n }").cache.capacity


def test_an_import_is_relative_to_the_importing_file(tmp_path, monkeypatch):
    write(tmp_path, "kv 1\nimport inner\nlet n = m + 1", "parts/outer.kv")
    write(tmp_path, "kv 1\nlet m = 10", "parts/inner.kv")
    write(tmp_path, "kv 1\nlet m = 20", "inner.kv")
    monkeypatch.chdir(tmp_path.parent)
    assert capacity(tmp_path, "import parts.outer") == 11


def test_own_names_hide_imports_only_in_their_own_file(tmp_path):
    write(tmp_path, "kv 1\nlet base = 1\nfn doubled() = 2 * base", "lib.kv")
    assert capacity(tmp_path, "import lib\nlet base = 100\nlet n = base + doubled()") == 102


def test_an_import_hides_a_built_in(tmp_path):
    write(tmp_path, "kv 1\nfn sqrt(x) = 7", "lib.kv")
    assert capacity(tmp_path, "import lib\nlet n = sqrt(4)") == 7


def test_a_users_file_wins_over_the_stdlib(tmp_path):
    write(tmp_path, "kv 1\nmask causal = k < q", "mine.kv")
    text = "import mine\nimport std.masks\nattention a { heads = 4, head_dim = 8, mask = causal }"
    assert loaded(tmp_path, text).model.groups[0].mask == masks.Compare("<", masks.K, masks.Q)


def test_a_folder_named_std_does_not_replace_the_stdlib(tmp_path):
    write(tmp_path, "kv 1\nmask causal = k < q", "std/masks.kv")
    text = "import std.masks\nattention a { heads = 4, head_dim = 8, mask = causal }"
    assert loaded(tmp_path, text).model.groups[0].mask == masks.CAUSAL


def test_a_file_reached_twice_is_one_file(tmp_path):
    write(tmp_path, "kv 1\nattention g { heads = 4, head_dim = 8, mask = k <= q }", "shared.kv")
    write(tmp_path, "kv 1\nimport shared\nlet pattern = [g]", "lib.kv")
    text = "import lib\nimport shared\nimport shared\n"
    spec = loaded(tmp_path, text + "model { decoder = forward, layers = pattern + [g] }")
    assert len(spec.model.groups) == 1


def test_links_are_followed(tmp_path):
    blob = write(tmp_path, "kv 1\nlet n = 5", "blobs/0123")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/lib.kv").symlink_to(blob)
    assert capacity(tmp_path / "snapshot", "import lib") == 5


def test_every_stdlib_file_is_free_of_unknown_names(tmp_path):
    text = completed("\n".join(f"import {module}" for module in stdlib_modules()))
    assert load(write(tmp_path, text), {}).warnings == ()


def test_no_stdlib_name_can_clash_with_another_or_hide_a_built_in():
    names = list(BUILTINS)
    for path in stdlib_modules().values():
        file = read_files(path, readers=True)[-1]
        names += (name for name in file.definitions if not name.startswith("_"))
    assert [name for name in names if names.count(name) > 1] == []


def test_mistakes(tmp_path, snapshot):
    files = {
        "one": "import two",
        "two": "import one",
        "left": "let n = 1\nlet inner = 1\nattention g { heads = 4, head_dim = 8, mask = k <= q }",
        "right": "let n = 2",
        "outer": "import left\nlet pattern = [g]",
        "whole": "cache { capacity = 8k }",
        "broken": "let x = (",
        "wrong": "fn half(n) = n / zero",
    }
    for name, text in files.items():
        write(tmp_path, f"kv 1\n{text}", f"{name}.kv")
    (tmp_path / "folder.kv").mkdir()
    cases = [
        "import one",
        "import spec",
        "import absent\nimport masks",
        "import folder",
        "import std.mask",
        "import left\nimport right\nlet m = n",
        "import outer\nlet m = inner",
        "import whole",
        "import broken",
        "import wrong",
        """
        import outer
        attention g { heads = 4, head_dim = 8, mask = k <= q }
        model { decoder = forward, layers = pattern + [g] }
        """,
    ]
    snapshot(refusals(tmp_path, cases))
