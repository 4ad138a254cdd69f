import importlib
import sys
import types

import pytest

from mindspeed_rope.patching import PatchError, PatchManager


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    source = """
def function(): return 1
nothing = None
class Base:
    def method(self): return 2
class Child(Base):
    @staticmethod
    def static(): return 3
"""
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def tenfold(function):
    return lambda *args: 10 * function(*args)


def manager(*targets, wrap=tenfold, **options):
    patches = PatchManager(lambda: "library 1.2")
    for target in targets:
        patches.register(f"library:{target}", wrap, "a reason", **options)
    return patches


def test_applying_is_repeatable_and_reversible(library):
    before = dict(vars(library)), dict(vars(library.Child))
    patches = manager("function", "Child.method")
    for _ in range(2):
        patches.apply()
        patches.apply()
        assert (library.function(), library.Child().method(), library.Base().method()) == (
            10,
            20,
            2,
        )
        patches.undo()
        patches.undo()
        assert (vars(library), dict(vars(library.Child))) == before


def test_a_descriptor_reaches_the_wrapper_and_survives(library):
    patches = manager("Child.static", wrap=lambda old: staticmethod(tenfold(old.__func__)))
    patches.apply()
    assert library.Child().static() == 30
    patches.undo()
    assert library.Child().static() == 3


def test_only_callables_are_rebound_elsewhere(library, monkeypatch):
    user = types.ModuleType("user")
    user.alias, user.unrelated = library.function, None
    monkeypatch.setitem(sys.modules, "user", user)
    patches = manager("function", "nothing", wrap=lambda old: lambda: 5)
    patches.apply()
    assert (user.alias(), library.nothing(), user.unrelated) == (5, 5, None)
    patches.undo()
    assert (user.alias(), library.nothing) == (1, None)


def test_a_missing_target_or_a_failing_wrapper_changes_nothing(library):
    with pytest.raises(PatchError, match=r"library:Child\.gone in library 1\.2"):
        manager("function", "Child.gone").apply()
    patches = manager("function")
    patches.register("library:Base.method", lambda old: 1 / 0, "a reason")
    with pytest.raises(ZeroDivisionError):
        patches.apply()
    assert library.function() == 1 and not patches.applied


def test_an_owner_that_refuses_rolls_the_others_back(library):
    patches = manager("function")
    patches.register("builtins:int.bit_length", tenfold, "a reason")
    with pytest.raises(TypeError):
        patches.apply()
    assert library.function() == 1 and not patches.applied


def test_a_created_name_is_removed_again(library):
    patches = manager("new", wrap=lambda old: [old], create=True)
    patches.apply()
    assert library.new == [None]
    patches.undo()
    assert not hasattr(library, "new")


def test_the_report_and_a_later_patch_by_someone_else(library):
    patches = manager("function", "Base.method", "gone", optional=True)
    assert {line.state for line in patches.report()} == {"not applied"}
    patches.apply()
    library.function = theirs = tenfold(library.function)
    assert [line.state for line in patches.report()] == ["wrapped", "applied", "absent"]
    patches.undo()
    assert library.function is theirs and theirs() == 10


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("held_in", ["closure", "global"])
def test_a_patch_goes_beneath_anothers_in_either_order(library, monkeypatch, ours_first, held_in):
    other = types.ModuleType("other")
    monkeypatch.setitem(sys.modules, "other", other)
    other.early = library.function
    source = {
        "closure": "library.function = (lambda old: lambda: old() + 1)(library.function)",
        "global": "old = library.function; library.function = lambda: old() + 1",
    }[held_in]
    patches = manager("function", beneath=True)
    if ours_first:
        patches.apply()
    exec(f"import library; {source}", vars(other))
    for _ in range(2):
        patches.apply()
        assert (library.function(), other.early()) == (11, 10)
        assert patches.report()[0][2:] == ("wrapped", "other.<lambda>")
        patches.undo()
        assert (library.function(), other.early()) == (2, 1)


@pytest.mark.parametrize("ours_first", [True, False])
def test_an_outright_replacement_stays_and_is_reported(library, ours_first):
    patches = manager("function", beneath=True)
    if ours_first:
        patches.apply()
    library.function = theirs = lambda: 7
    patches.apply()
    assert library.function is theirs and patches.report()[0].state == "replaced"
    patches.undo()
    assert library.function is theirs


def test_a_later_patch_to_a_base_class_is_not_skipped(library):
    manager("Child.method").apply()
    library.Base.method = lambda self: 4
    assert library.Child().method() == 40


def test_a_none_is_followed_into_modules_that_import_from_its_owner(library, monkeypatch):
    user, stranger = types.ModuleType("user"), types.ModuleType("stranger")
    for module in (user, stranger):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("from library import *", vars(user))
    stranger.nothing = None
    patches = manager("nothing", wrap=lambda old: lambda: 5)
    patches.apply()
    assert (user.nothing(), stranger.nothing) == (5, None)
    patches.undo()
    assert user.nothing is None


def test_a_lazy_patch_waits_for_the_import(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text("def function(): return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    finders, patches = list(sys.meta_path), manager("function", lazy=True)
    patches.apply()
    assert "library" not in sys.modules and patches.report()[0].state == "waiting"
    try:
        from library import function

        assert function() == 10 and patches.report()[0].state == "applied"
        assert type(sys.modules["library"].__loader__) is importlib.machinery.SourceFileLoader
    finally:
        patches.undo()
        del sys.modules["library"]
    assert sys.meta_path == finders
