"""Which nodes answer to a model's name, under a router that follows its nodes and under one with --model."""

import asyncio
import contextlib
import json
import shutil
from dataclasses import replace

import msgspec
import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.registry.records import Fingerprint, Member
from pdserve.common.settings import ClusterSettings, ModelSettings, RouterSettings
from pdserve.router.config import RouterConfig
from pdserve.router.nodes import catalog
from pdserve.router.nodes.versions import on_standby
from pdserve.router.streams.generation import UnavailableError
from pdserve.router.text.model import ServedModel
from tests.reference.checkpoints import write_tiny
from tests.router.rig import Node, request, running_rig, settle
from tests.support.members import record


@pytest.fixture
def folder(tmp_path):
    return write_tiny(tmp_path / "base")


class Routing:
    def __init__(self, rig):
        self.rig = rig
        self.catalog = catalog.Catalog(rig.fleet)

    def register(self, folder, weights="w", state="ready", **changes):
        """Makes a node's record from the folder as it is now. The router sees it at the next `publish`."""
        files = ModelFiles(folder, "")
        node_id = f"node-{len(self.rig.nodes)}"
        member = Member(
            *(node_id, "a", "h", None, 1, "sim", [], str(folder), "m", "", files.tokenizer_hash()),
            *(Fingerprint(weights, "c", "f", 16), 9999, 999, 1),
            config_file=files.config_hash(),
            prompt_files=files.prompt_files_hash(),
            started_at=len(self.rig.nodes),
        )
        self.rig.nodes[node_id] = Node()
        self.rig.nodes[node_id].state = state
        self.rig._members[node_id] = msgspec.structs.replace(member, **changes)
        return node_id

    async def publish(self):
        self.rig._member_views.put_nowait(dict(self.rig._members))
        for node_id in self.rig._members:
            await self.rig.give(node_id, "mixed")
        await self.rig.fleet.wait_until(lambda: all(view.detail != catalog.LOADING for view in self.rig.fleet.views))

    async def add(self, folder, weights="w", **changes):
        node_id = self.register(folder, weights, **changes)
        await self.publish()
        return node_id

    async def answering(self):
        """The nodes that a burst of new requests for the name m goes to."""
        asked = request()
        asked = replace(asked, origin=replace(asked.origin, model_key=self.catalog.choose("m").key))
        nodes = set()
        for _ in range(100):  # Idle nodes are chosen at random, and this many requests miss none of four.
            (stream,) = self.rig.dispatcher.start([asked])
            while stream.attempt is None:  # The dispatcher may leave it to a later turn of the loop.
                await asyncio.sleep(0)
            nodes.add(stream.attempt.link.view.member.id)
            stream.fail(UnavailableError("the test has seen enough"))
        await settle()
        return nodes

    def view(self, node_id):
        return self.rig.fleet.links[node_id].view

    def events(self, words):
        return [event.message for event in self.rig.fleet.events.recent if words in event.message]


@contextlib.asynccontextmanager
async def routing(given=None, *, commit="", **settings):
    async with running_rig() as rig:
        router = Routing(rig)
        if given:
            files, settings = ModelFiles(given, commit), ModelSettings(**{"model": str(given)} | settings)
            router.catalog.use(catalog.GivenModel.of(ServedModel.load(files, "m", settings), files, settings))
            yield router
        else:
            following = asyncio.create_task(router.catalog.follow_nodes(ModelSettings()))
            yield router
            following.cancel()


async def test_a_model_that_cannot_be_loaded_is_tried_once_for_all_of_its_nodes_until_it_can(folder, monkeypatch):
    tries, load = [], catalog._load

    def load_at_the_second_try(*arguments):
        tries.append([view.detail for view in rig.fleet.views])
        if len(tries) == 1:
            raise UserError("the hub is down")
        return load(*arguments)

    monkeypatch.setattr(catalog, "_load", load_at_the_second_try)
    async with running_rig() as rig:
        router = Routing(rig)
        nodes = [router.register(folder) for _ in range(3)]
        rig._member_views.put_nowait(dict(rig._members))
        for node_id in nodes:
            await rig.give(node_id, "mixed")
        following = asyncio.create_task(router.catalog.follow_nodes(ModelSettings(), retry_s=0))
        await rig.fleet.wait_until(lambda: router.catalog.choose("m"))
        following.cancel()
    assert tries == [[catalog.LOADING] * 3, ["the hub is down"] * 3]


async def test_the_model_of_a_record_is_looked_up_only_once_its_node_has_answered(folder, monkeypatch):
    asked, find_model = [], catalog.find_model
    monkeypatch.setattr(catalog, "find_model", lambda model, *a, **k: asked.append(model) or find_model(model, *a, **k))
    async with routing() as router:
        silent = await router.add(folder, "x", state=None, model="stranger/model")
        real = await router.add(folder)
        assert await router.answering() == {real}
        assert asked == [str(folder)]
        assert router.view(silent).state == "unreachable"


@pytest.mark.parametrize("given", [False, True])
async def test_a_node_that_comes_back_with_other_weights_never_mixes_and_is_announced(folder, given):
    async with routing(given and folder) as router:
        first, second = await router.add(folder), await router.add(folder)
        assert await router.answering() == {first, second}
        await router.rig.kill(second)
        altered = await router.add(folder, "altered")
        assert await router.answering() == {first}
        (event,) = router.events("gets no new requests")
        assert event.startswith(altered) and "other weights" in event
        reason = router.view(altered).detail if given else on_standby(router.rig.fleet.views)[altered]
        assert "which answers as 'm'" in reason
        assert not router.events("is now answered by")

        await router.rig.kill(first)
        assert await router.answering() == {altered}
        (event,) = router.events("'m' is now answered by")
        assert "other weights" in event


async def test_a_lone_node_that_comes_back_with_another_template_is_announced(folder):
    async with routing() as router:
        await router.rig.kill(await router.add(folder))
        (folder / "chat_template.jinja").write_text("{{ 'new' }}")
        await router.add(folder)
        assert router.catalog.choose("m").chat_template.source == "{{ 'new' }}"
        assert "other templates or settings" in router.events("'m' is now answered by")[0]


async def test_a_rollout_under_one_name_moves_new_requests_over_once(folder, tmp_path):
    tuned = write_tiny(tmp_path / "tuned", seed=1)
    async with routing() as router:
        old = [await router.add(folder) for _ in range(4)]
        new, answering = [], []
        for node_id in old:
            await router.rig.kill(node_id)
            new.append(await router.add(tuned, "tuned"))
            answering.append(await router.answering())
        assert answering == [set(old[1:]), set(old[2:]), set(new[:3]), set(new)]
        assert len(router.events("is now answered by")) == 1


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
async def test_a_new_router_never_uses_the_odd_node_whichever_answers_first(folder, given, order, monkeypatch):
    async with routing(given and folder) as router:
        nodes = [router.register(folder, weights) for weights in ("altered", "w", "w")]
        for node_id in nodes:  # Their roles are there before their records, so all are seen at once.
            await router.rig.give(node_id, "mixed")
        with monkeypatch.context() as patch:
            patch.setattr(Node, "become", lambda *_: None)  # They connect, and say nothing yet.
            await router.publish()
        for index in order:
            router.rig.nodes[nodes[index]].become("ready")
            await router.publish()
        assert await router.answering() == set(nodes[1:])
        assert not router.events("is now answered by")


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
async def test_a_router_that_starts_after_the_files_changed_does_not_apply_them_to_old_nodes(folder, name):
    async with routing() as router:
        node_id = router.register(folder)
        (folder / name).write_text("{}")
        await router.publish()
        assert router.catalog.choose("m") is None
        assert "not those that the node started with" in router.view(node_id).detail


async def test_a_given_model_is_not_answered_by_another_size_or_checkpoint(folder, tmp_path):
    larger = write_tiny(tmp_path / "larger", num_hidden_layers=3)
    tuned = write_tiny(tmp_path / "tuned", seed=1)
    async with routing(folder) as router:
        other_size = await router.add(larger, "larger")
        other_checkpoint = await router.add(tuned, "tuned", served_model_name=str(tuned))
        assert router.rig.fleet.ready == []
        assert "config.json" in router.view(other_size).detail
        assert "--served-model-name m" in router.view(other_checkpoint).detail


async def test_a_copy_that_is_given_the_name_serves_unless_the_router_s_own_folder_differs(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()), indent=3))
    async with routing(folder) as router:
        impostors = {await router.add(copy, "tuned"), await router.add(copy, "tuned")}
        assert await router.answering() == impostors  # Nothing can tell yet.
        own, true_copy = await router.add(folder), await router.add(copy)
        assert await router.answering() == {own, true_copy}


@pytest.mark.parametrize(
    ("revision", "model", "commit", "serves"),
    [
        (None, "org/base", "a" * 40, True),
        (None, "org/base", "b" * 40, True),  # The main branch has moved between their starts.
        ("v1", "org/base", "b" * 40, False),
        ("v1", "Org/Base", "a" * 40, True),
        (None, "org/instruct", "c" * 40, False),
    ],
)
async def test_a_given_hub_model_goes_by_name_and_commit(folder, revision, model, commit, serves):
    async with routing(folder, commit="a" * 40, model="org/base", revision=revision) as router:
        await router.add(folder, model=model, revision=commit)
        assert bool(router.rig.fleet.ready) == serves


async def test_a_given_model_whose_template_is_not_the_nodes_says_so(folder):
    node_files = ModelFiles(folder, "").prompt_files_hash()
    (folder / "chat_template.jinja").write_text("{{ 'new' }}")
    async with routing(folder) as router:
        for _ in range(2):
            await router.add(folder, prompt_files=node_files)
        assert len(router.events("the router's chat templates")) == 1


def test_a_worker_that_starts_later_gets_the_files_as_they_were(folder, tmp_path):
    (template := tmp_path / "given.jinja").write_text("{{ 'first' }}")
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    settings = ModelSettings(str(folder), chat_template=str(template))
    config = RouterConfig(settings, RouterSettings(), ClusterSettings(), ModelFiles(folder, ""))
    shutil.rmtree(folder)
    template.write_text("{{ 'second' }}")
    sent = msgspec.json.encode(config, enc_hook=str)
    config = msgspec.json.decode(sent, type=RouterConfig, dec_hook=lambda kind, text: kind(text))
    model = ServedModel.load(config.files, "m", config.model)
    assert (model.chat_template.source, model.defaults.temperature) == ("{{ 'first' }}", 0.5)


async def test_a_router_follows_the_aliases_of_its_nodes(folder):
    async with routing() as router:
        await router.add(folder)
        await router.add(folder, served_model_aliases=("b", "m", "b"))
        for _ in range(3):
            await router.add(folder, "other", served_model_name="other")
        await router.rig.fleet.wait_until(lambda: len(router.rig.fleet.ready) == 5)
        model = router.catalog.choose("b")
        assert (model.name, model.aliases) == ("m", ("b",))
        assert router.catalog.choose("").name == "other"


def test_a_record_from_before_aliases_opens():
    stored = msgspec.to_builtins(record("node", "address"))
    del stored["served_model_aliases"]
    assert msgspec.json.decode(json.dumps(stored), type=Member) == record("node", "address")
