"""The keys file."""

import asyncio

import pytest

from pdserve.common.errors import UserError
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.accounts.keys import ApiKey, ApiKeys, digest_of, read_keys

FILE = """\
version: 1
keys:
  - &small
    name: José
    key: sk-secret
    requests_per_minute: 60
    tokens_per_minute: 100_000
  - <<: *small
    name: 2024
    key: 0123
    tokens_per_minute:
"""
HEAD = "version: 1\nkeys:\n"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_keys_and_limits_are_read_as_written(tmp_path, encoding, newline):
    (path := tmp_path / "keys.yaml").write_text(FILE, encoding, newline=newline)
    assert read_keys(str(path)) == {
        digest_of(b"sk-secret"): ApiKey("José", {"requests": 60, "tokens": 100_000}),
        digest_of(b"0123"): ApiKey("2024", {"requests": 60}),
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("sk-secret", "must have 'version: 1'"),
        (HEAD + "- {key: sk-secret, cache_group: [a]}", "cache_group must be text"),
        ("keys: [{key: sk-secret}]", "must have 'version: 1'"),
        ("version: 2\nkeys: []", "not of version 1"),
        (HEAD + "  sk-secret: {}", "must be a list"),
        (HEAD + "- sk-secret", "entry 1: its fields"),
        (HEAD + "- sk-secret: {}", "entry 1: its fields"),
        (HEAD + "- {key: sk-secret, request_per_minute: 5}", "entry 1: its fields"),
        (HEAD + "- key: null", "key must be"),
        (HEAD + "- key: sk-secret two", "key must be"),
        (HEAD + "- key: sk-secret\n- key: sk-secret", "entry 2: an earlier entry has the same key"),
        (HEAD + "- key: sk-secret\n  key: sk-other", "repeats a name at line 4"),
        (HEAD + "- key: *sk-secret", "not valid YAML at line 3"),
        (HEAD + "- key: !!python/name:os.system sk-secret", "not valid YAML at line 3"),
        (HEAD + "\t- key: sk-secret", "spaces, not tabs"),
        *[
            (HEAD + f"- key: sk-secret\n  tokens_per_minute: {limit}", "tokens_per_minute must be a whole number")
            for limit in ("0", "-1", "1.000", "1,000", "10k", "true", "[1]")
        ],
    ],
)
def test_a_bad_file_is_refused_by_its_cause_and_no_key_is_shown(tmp_path, content, cause):
    (path := tmp_path / "keys.yaml").write_text(content)
    with pytest.raises(UserError, match=cause) as raised:
        read_keys(str(path))
    assert "sk-secret" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis:6379",
        "http://:hunter2@host",
        "redis://:hunter2/x@host",
        "redis://host?no=1",
        "unix://run/redis.sock",
        "unix://",
    ],
)
def test_a_bad_redis_url_is_refused_and_its_password_is_not_shown(url):
    with pytest.raises(UserError, match="--redis must be") as raised:
        LocalAccounts(redis_url=url)
    assert "hunter2" not in str(raised.value)


async def test_a_changed_file_takes_effect_and_a_broken_one_does_not(tmp_path, caplog):
    (path := tmp_path / "keys.yaml").write_text(FILE)
    known = ApiKeys("given", str(path))
    following = asyncio.create_task(known.follow_file(interval_s=0.01, settle_s=0.01))
    async with asyncio.timeout(10):
        path.write_text("keys: [")
        while "stay as they were" not in caplog.text:
            await asyncio.sleep(0.01)
        assert len(known.by_digest) == 3
        path.write_text("version: 1\nkeys: []")
        while set(known.by_digest) != {digest_of(b"given")}:
            await asyncio.sleep(0.01)
    following.cancel()


@pytest.mark.parametrize(
    ("content", "left"),
    [
        ("", []),
        ("# - key: sk-secret\n", []),
        (HEAD, []),
        ("version: 1\n", []),
        ("keys:\n", []),
        (None, []),
        (HEAD + "- key:\n- key: '0123'\n- key: sk-new", [b"0123"]),
        (HEAD + "- {key: '0123', tokens_per_minute: many}", [b"0123"]),
    ],
)
async def test_a_key_is_revoked_however_it_leaves_the_file(tmp_path, content, left):
    (path := tmp_path / "keys.yaml").write_text(FILE)
    known = ApiKeys(None, str(path))
    following = asyncio.create_task(known.follow_file(interval_s=0.01, settle_s=0.01))
    path.unlink() if content is None else path.write_text(content)
    async with asyncio.timeout(10):
        while digest_of(b"sk-secret") in known.by_digest:
            await asyncio.sleep(0.01)
    following.cancel()
    assert known.required and set(known.by_digest) == set(map(digest_of, left))
