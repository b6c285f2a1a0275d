"""The MTP layer's drafts have the logits that were recorded from transformers. No text would show wrong wiring."""

import json
from array import array
from itertools import count, islice

import numpy as np
import pytest

from pdserve.common.arithmetic import ceil_div
from pdserve.common.errors import UserError
from pdserve.common.sampling import Sampling
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.sampling import scores
from pdserve.engine.models.config import read_config
from pdserve.engine.models.decoder import Decoder
from pdserve.engine.models.proposer_choice import choose_proposer
from pdserve.engine.step import ScheduledSequence, Scoring
from tests.engine.test_checking import forcing
from tests.reference.checkpoints import TINY, VOCAB, tiny_config, write_tiny
from tests.reference.drafts import (
    DRAFTS,
    MTP,
    PREDICTING,
    PROMPTS,
    RECORD,
    RECURRENT,
    write_predicting,
    write_predicting_paddle,
)
from tests.support.backends import CPU, CUDA, EVERYWHERE, fill_with_nan, open_backend

REFERENCE = np.load(RECORD)
BLOCKS = 48


class Text:
    """A prompt and its recorded answer, in scattered blocks."""

    def __init__(self, name, case, state_blocks=0):
        self.number = list(PROMPTS).index(case)
        self.prompt_len = len(PROMPTS[case])
        self.tokens = PROMPTS[case] + REFERENCE[f"{name}.{case}.answer"].tolist()
        self.blocks = list(range(self.number, BLOCKS, len(PROMPTS)))[::-1]
        self.draft_logits = REFERENCE[f"{name}.{case}"]
        self._state_blocks = state_blocks
        self._free_blocks = count(BLOCKS + self.number, len(PROMPTS))
        self._states = {0: b""}

    def item(self, start, end, propose=DRAFTS, right=0, wrong=0):
        """It samples if it reaches the prompt's end. It brings so many `right` drafts, followed by `wrong` ones."""
        tokens = self.tokens[start : end + right]
        # The wrong drafts may reach past the recorded answer, whose end is then repeated.
        recorded = (self.tokens[end + right :] * wrong)[:wrong]
        tokens += [(token + 1) % VOCAB for token in recorded]
        item = ScheduledSequence(self.number, start, tokens, blocks=[], table_id=self.number + 1)
        if end < self.prompt_len:
            item.following = self.tokens[end]
        else:
            item.sampling = Sampling()
            item.drafts = right + wrong
            item.propose = propose
        item.blocks = self.blocks[: ceil_div(item.end + max(0, item.propose - 1), 16)]
        if self._state_blocks:
            item.state_in = self._states[start]
            for position in range(item.end - item.drafts, item.end + 1):
                self._states[position] = array("i", islice(self._free_blocks, self._state_blocks)).tobytes()
                item.states_out.append(self._states[position])
        return item

    def decode(self, answer_tokens, propose=DRAFTS, right=0, wrong=0):
        """Returns the decode that follows so many tokens of the answer."""
        start = self.prompt_len + answer_tokens
        return self.item(start, start + 1, propose, right, wrong)


class Rig:
    """Forces the recorded answers on a backend, and collects the logits of its drafts beside the expected ones."""

    def __init__(self, monkeypatch, name, folder, where=CPU, **settings):
        defaults = {"speculative_config": MTP, "max_num_seqs": 4, "num_gpu_blocks_override": 4 * BLOCKS}
        self.backend = open_backend(folder, where, **defaults | settings)
        fill_with_nan(self.backend.pool, range(self.backend.capacity.num_blocks))
        self.texts = [Text(name, case, self.backend.capacity.shape.state_blocks) for case in PROMPTS]
        self.projected = []  # The results of the latest step's calls of `Decoder.logits`.
        self._name = name
        self._found_and_expected = []
        project = Decoder.logits

        def project_and_keep(*arguments):
            logits = project(*arguments)
            self.projected.append(np.array(logits.tolist(), np.float32))
            return logits

        monkeypatch.setattr(Decoder, "logits", project_and_keep)

    def start(self, *step):
        self.projected.clear()
        self.backend.forward(list(step))
        samples = [(self.texts[item.sequence].tokens, position) for item in step for position in item.sampled]
        edits = {
            number: forcing(tokens[position])
            for number, (tokens, position) in enumerate(samples)
            if position < len(tokens)
        }
        return self.backend.sample(edits)

    def run(self, *step):
        """Sequences that want more drafts must come before those that want fewer."""
        output = self.start(*step).result()
        proposing = [item for item in step if item.propose]
        max_depth = max(item.propose for item in step)
        logits_by_depth = self.projected[len(self.projected) - max_depth :]
        assert output.drafts.keys() == {item.sequence for item in proposing}
        for row, item in enumerate(proposing):
            text = self.texts[item.sequence]
            last_position = item.sampled[item.accepted(text.tokens[item.sampled.start :])]
            found = [logits[row] for logits in logits_by_depth[: item.propose]]
            assert output.drafts[item.sequence] == [logits.argmax() for logits in found]
            for logits, expected in zip(found, text.draft_logits[last_position - text.prompt_len], strict=False):
                self._found_and_expected.append((logits, expected))
                if logits.argmax() != expected.argmax():  # 16 bits may flip a near tie, and the rest then differs.
                    break

    def error(self):
        """Returns the relative error of the worst draft."""
        found, expected = np.array(self._found_and_expected).transpose(1, 0, 2)
        return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()

    def assert_close(self):
        tolerance = 1e-4 if self.backend.dtype == "float32" else 1.5 * REFERENCE[f"{self._name}.bf16_error"]
        print(f"drafts on {self.backend.name}: relative error {self.error():.2g}, tolerance {tolerance:.2g}")
        assert self.error() <= tolerance

    def prefill(self, propose=DRAFTS):
        self.run(*(text.item(0, text.prompt_len, propose) for text in self.texts))


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", PREDICTING)
def test_drafts_match_transformers_after_chunks_and_decodes(tmp_path, monkeypatch, name, where):
    rig = Rig(monkeypatch, name, write_predicting(tmp_path, name), where)
    one, edge, long, fork = rig.texts
    rig.run(long.item(0, 1), edge.item(0, 30), fork.item(0, 16))
    rig.run(one.item(0, 1), edge.item(30, 31), long.item(1, 99))
    scored = fork.item(16, 51)
    scored.scoring = Scoring(scored.tokens[1:], 1)
    rig.run(long.item(99, 100), scored)
    for done, wanted in enumerate([(3, 3, 2, 1), (0, 0, 0, 0), (3, 1, 0, 0), (3, 3, 3, 3)]):
        texts = zip(rig.texts, wanted, strict=True)
        rig.run(*(text.decode(done, propose) for text, propose in texts))
    rig.assert_close()


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", PREDICTING)
def test_drafts_match_transformers_after_right_and_wrong_ones(tmp_path, monkeypatch, name, where):
    rig = Rig(monkeypatch, name, write_predicting(tmp_path, name), where)
    rig.prefill()
    # Each sequence has the number of drafts that it wants, and the numbers of right and wrong ones that it brings.
    cases = list(zip(rig.texts, [(3, 0, 3), (3, 1, 2), (2, 2, 1), (1, 2, 0)], strict=True))
    rig.run(*(text.decode(0, *case) for text, case in cases))
    rig.run(*(text.decode(1 + right) for text, (_, right, _) in cases))
    rig.assert_close()


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_draft_is_drawn_with_the_noise_of_its_position(tmp_path, monkeypatch, where):
    rig = Rig(monkeypatch, "glm4_moe", write_predicting(tmp_path, "glm4_moe"), where)
    sampling = Sampling(3.0, seed=5)
    edge = rig.texts[1]
    rig.run(edge.item(0, 31, 0))
    item = edge.item(31, 32, right=1, wrong=1)
    item.sampling = sampling
    drafts = rig.start(item).result().drafts[item.sequence]
    for position, draft, (logits,) in zip(range(34, 37), drafts, rig.projected[-DRAFTS:], strict=True):
        scored = scores(logits, sampling, position)
        assert scored.max() - scored[draft] < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}], ids=str)
def test_steps_that_are_fed_on_the_device_keep_the_layer_s_kv(tmp_path, monkeypatch, settings):
    rig = Rig(monkeypatch, "glm4_moe", write_predicting(tmp_path, "glm4_moe"), CUDA, **settings)
    rig.prefill(0)
    for done, (launch, propose) in enumerate([(rig.start, 0), (rig.start, 0), (rig.run, DRAFTS)]):
        step = [text.decode(done, propose) for text in rig.texts]
        for row, item in enumerate(step):
            item.tokens = [0]
            item.feed = row
        launch(*step)
    rig.assert_close()


@pytest.mark.parametrize("place", ["inside", "usual", "relative", "absolute"])
def test_paddle_s_layout_gives_the_same_drafts_wherever_the_layer_is(tmp_path, monkeypatch, place):
    keys = json.loads(MTP) | {"model": {"relative": "other", "absolute": str(tmp_path / "other")}.get(place)}
    write_predicting_paddle(tmp_path, {"inside": None, "usual": "mtp"}.get(place, "other"))
    rig = Rig(monkeypatch, "ernie4_5_moe", tmp_path, speculative_config=json.dumps(keys))
    rig.prefill()
    rig.assert_close()


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", [name for name in PREDICTING if name not in RECURRENT])
def test_the_layer_changes_no_logit_of_the_decoder_with_dummy_weights_too(tmp_path, name, where):
    write_tiny(tmp_path, name).joinpath("model.safetensors").unlink()
    plain, drafting = (
        open_backend(tmp_path, where, load_format="dummy", max_num_seqs=1, speculative_config=text)
        for text in (None, MTP)
    )
    step = [Text(name, "edge").item(0, 31)]
    expected = plain.logits(step)
    tolerance = 1e-5 if where is CPU else 0.02
    assert np.linalg.norm(drafting.logits(step) - expected) / np.linalg.norm(expected) < tolerance
    assert len(drafting.launch(step).result().drafts[step[0].sequence]) == DRAFTS
    num_layers = tiny_config(name)["num_hidden_layers"]
    assert drafting.pool.block_bytes * num_layers == plain.pool.block_bytes * (num_layers + 1)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("settings", [{"quantization": "wint8"}, {"kv_cache_dtype": "fp8"}], ids=str)
# The second model is 1.6 times as sensitive to rounding, by what BF16 costs transformers on it.
@pytest.mark.parametrize(("name", "max_error"), [("glm4_moe", 0.2), ("glm4_moe_lite", 0.32)])
def test_quantized_drafts_stay_near_the_exact_ones(tmp_path, monkeypatch, name, max_error, settings, where):
    rig = Rig(monkeypatch, name, write_predicting(tmp_path, name), where, **settings)
    rig.prefill()
    assert 1e-3 < rig.error() < max_error


def test_the_fingerprint_covers_the_layer_and_the_weights_in_its_folder(tmp_path):
    config = read_config(TINY["ernie4_5_moe"])
    assert choose_proposer(config, EngineSettings(speculative_config='{"method": "ngram"}')) == config
    assert choose_proposer(config, EngineSettings(speculative_config=MTP)).digest() == config.digest()
    before = open_backend(write_predicting_paddle(tmp_path), speculative_config=MTP).weights
    path = tmp_path / "mtp" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-2] + bytes(2))
    after = open_backend(tmp_path, speculative_config=MTP).weights
    plain = open_backend(tmp_path).weights
    assert len({before.predictor, after.predictor, plain.predictor}) == 3
    assert before.decoder == after.decoder == plain.decoder  # Drafts never change the text.


def without(part):
    return {"change": lambda tensors: {name: bits for name, bits in tensors.items() if part not in name}}


@pytest.mark.parametrize(
    ("name", "how", "model", "words"),
    [
        ("qwen3_moe", {}, None, "this model has none: only .*ernie4_5_moe, glm4_moe"),
        ("glm4_moe", {"num_nextn_predict_layers": 0}, None, "counts no such layer"),
        ("glm4_moe", without("layers.3."), None, "no tensor model.layers.3.enorm.weight"),
        ("ernie4_5_moe", without("mtp_"), None, "no tensor model.mtp_emb_norm.0.weight.*key model"),
        ("ernie4_5_moe", without("linear_proj"), None, "no tensor model.mtp_linear_proj.0.weight"),
        ("ernie4_5_moe", {}, "some/name", "'some/name' is not a folder"),
        ("ernie4_5_moe", {}, "..", "neither model.safetensors"),
    ],
)
def test_a_model_without_the_layer_is_refused(tmp_path, name, how, model, words):
    with pytest.raises(UserError, match=words):
        open_backend(
            write_tiny(tmp_path, name, **how), speculative_config=json.dumps({"method": "mtp", "model": model})
        )
