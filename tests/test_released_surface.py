"""A program written against a release keeps working. Never edit a release's record to pass."""

import importlib
import json

import pytest
import release_surface
import toy

pytestmark = pytest.mark.quick
RELEASED = json.loads((toy.FIXTURES / "surface-0.1.0.json").read_text())
GATHERING = ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(old, new):
    """Says how a call that fitted the old parameters could fail, or differ, with the new ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and kind not in GATHERING and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default is not None and now[name][2] != default:
            yield f"{name} has another default"
    for name, kind, default in new:
        if default is None and kind not in GATHERING and name not in [name for name, *_ in old]:
            yield f"{name} is new, and required"


@pytest.mark.parametrize(
    ("new", "found"),
    [
        ([["a", "POSITIONAL_OR_KEYWORD", "1"], ["b", "KEYWORD_ONLY", "2"]], []),
        ([], ["a is gone"]),
        ([["a", "KEYWORD_ONLY", "1"]], ["a has moved"]),
        ([["a", "POSITIONAL_OR_KEYWORD", "2"]], ["a has another default"]),
        (
            [["a", "POSITIONAL_OR_KEYWORD", "1"], ["b", "KEYWORD_ONLY", None]],
            ["b is new, and required"],
        ),
    ],
)
def test_each_kind_of_break_is_noticed(new, found):
    assert list(breaks([["a", "POSITIONAL_OR_KEYWORD", "1"]], new)) == found


def test_functions_classes_and_arguments():
    now = release_surface.callables()
    assert not RELEASED["callables"].keys() - now.keys()
    found = {path: list(breaks(old, now[path])) for path, old in RELEASED["callables"].items()}
    assert not {path: faults for path, faults in found.items() if faults}


def test_flags():
    now, released = release_surface.flags(), RELEASED["flags"]
    assert not released.keys() - now.keys()
    for name, old in released.items():
        assert now[name]["nargs"] == old["nargs"], name
        assert not now[name]["choices"] or set(old["choices"] or [None]) <= set(
            now[name]["choices"]
        ), name
    commands = {name.split()[0] for name in released}
    for name, flag in now.items():
        if flag["required"] and name.split()[0] in commands:
            assert released.get(name, {}).get("required"), name


def test_gin_names_and_presets():
    now = release_surface.gin_names()
    for selector, names in RELEASED["gin_names"].items():
        assert set(names) <= set(now[selector]), selector
    assert set(RELEASED["presets"]) <= set(release_surface.presets())


@pytest.mark.parametrize(
    ("old", "new"),
    [("hub", "system.hub"), ("export.huggingface", "convert.huggingface"), ("export", "convert")],
)
def test_a_module_that_has_moved_is_one_module_under_both_names(old, new):
    assert importlib.import_module(f"mtf_model.{old}") is importlib.import_module(
        f"mtf_model.{new}"
    )


def test_every_old_module_path_leads_somewhere():
    from mtf_model.compat import moved_modules

    assert [new for new in moved_modules._MOVED.values() if not importlib.util.find_spec(new)] == []
