import json
import sys

import pytest

from pdserve.common.errors import UserError
from pdserve.common.lazy_registry import LazyRegistry
from tests.support.plugins import install_plugin

GROUP = "pdserve.test_codecs"
CODECS = LazyRegistry(what="codec", entry_point_group=GROUP, built_in={"json": "json:dumps", "absent": "absent:x"})


def test_only_the_implementation_that_is_asked_for_is_imported():
    assert CODECS.names() == ["json", "absent"]
    assert "absent" in CODECS
    assert CODECS.load("json") is json.dumps


def test_an_unknown_name_is_refused_with_the_known_ones():
    assert "xml" not in CODECS
    with pytest.raises(UserError, match="no codec named 'xml'; these exist: json, absent"):
        CODECS.load("xml")


def test_a_package_adds_a_name_but_cannot_replace_one(tmp_path, monkeypatch):
    entry_points = {GROUP: {"xml": "CODEC", "json": "CODEC"}}
    install_plugin(tmp_path, monkeypatch, name="xml_codec", source="CODEC = 7", entry_points=entry_points)
    assert CODECS.names() == ["json", "absent", "xml"]
    assert "xml_codec" not in sys.modules
    assert CODECS.load("xml") == 7
    assert CODECS.load("json") is json.dumps


def test_a_broken_package_is_named(tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, name="broken", source="import absent", entry_points={GROUP: {"xml": "X"}})
    with pytest.raises(UserError, match="cannot load the codec 'xml' from broken:X: No module named 'absent'"):
        CODECS.load("xml")


def test_two_packages_that_add_the_same_name_are_refused(tmp_path, monkeypatch):
    for name in ("first", "second"):
        install_plugin(tmp_path, monkeypatch, name=name, source="X = 1", entry_points={GROUP: {"xml": "X"}})
    with pytest.raises(UserError, match="first:X and second:X"):
        CODECS.load("xml")
