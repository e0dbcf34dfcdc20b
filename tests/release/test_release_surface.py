"""Code and scripts written for release 0.1 still work. Additions are allowed."""

import pytest
import release_surface as surface
from release_elements import items, placed, sample_lines
from release_inputs import write_inputs

import raydata_stats as rs


def released(part):
    return {name: value for each, name, value in sample_lines("surface.jsonl") if each == part}


def still(part, present):
    return {name: present.get(name, "missing") for name in released(part)}


def test_signatures_accept_the_same_calls():
    present = still("signatures", surface.signatures())
    found = {
        name: surface.incompatibilities(old, present[name]) for name, old in released("signatures").items()
    }
    assert {name: reasons for name, reasons in found.items() if reasons} == {}


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
    ],
)
def test_the_comparison_allows_only_additions(changed, compatible):
    old = surface.parameters(lambda a, b=1, *, c=2: None)
    assert (not surface.incompatibilities(old, surface.parameters(changed))) == compatible


def test_readers_take_the_same_keywords_with_the_same_defaults(tmp_path):
    """A checkpoint is refused under other options, so it shows defaults that no signature does."""
    write_inputs(tmp_path)
    for name, (suffix, defaults) in surface.READING.items():
        reader, path = getattr(rs, name), tmp_path / f"short-0.{suffix}"
        assert issubclass(reader, rs.Dataset)
        implicit, explicit = iter(placed(reader(path))), iter(placed(reader(path, **defaults)))
        explicit.load_state_dict(implicit.state_dict())
        assert items(explicit) == items(implicit)


def test_options_keep_their_defaults_and_can_be_set():
    assert still("options", surface.option_defaults()) == released("options")
    for path, default in released("options").items():
        group, _, name = path.rpartition(".")
        setattr(getattr(rs.Options(), group) if group else rs.Options(), name, default)


def test_errors_are_caught_by_the_same_clauses():
    present = surface.error_bases()
    for name, bases in released("errors").items():
        assert set(bases) <= set(present[name]), name


def test_results_keep_their_attributes(tmp_path):
    stats = rs.StatsAggregator(path=surface.saved_state(tmp_path))
    present = surface.result_attributes(stats)
    stats.delete()
    for name, attributes in released("attributes").items():
        assert set(attributes) <= set(present[name]), name


def test_commands_keep_their_arguments_and_flags():
    present = surface.commands()
    for name, old in released("commands").items():
        assert {flag: present[name].get(flag) for flag in old} == old, name
        assert not any(facts["required"] for flag, facts in present[name].items() if flag not in old), name


def test_json_output_keeps_its_keys(tmp_path):
    assert still("json", surface.json_keys(surface.saved_state(tmp_path))) == released("json")
