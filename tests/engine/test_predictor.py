"""The drafts of multi-token prediction against transformers' recorded logits. Wrong wiring shows in no text."""

import json

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.sampling import Sampling
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.sampling import scores
from pdserve.engine.models.config import read_config
from pdserve.engine.models.decoder import Decoder
from pdserve.engine.models.predictor_choice import choose_predictor
from pdserve.engine.step import ScheduledSequence, Scoring
from tests.engine.test_checking import forcing
from tests.reference.checkpoints import TINY, VOCAB, write_tiny
from tests.reference.drafts import DRAFTS, MTP, PREDICTING, PROMPTS, RECORD, write_predicting, write_predicting_paddle
from tests.support.backends import CPU, CUDA, EVERYWHERE, fill_with_nan, open_backend

REFERENCE = np.load(RECORD)
BLOCKS = 48


class Text:
    """A prompt and its recorded answer, in scattered blocks."""

    def __init__(self, name, case):
        self.number, self.length = list(PROMPTS).index(case), len(PROMPTS[case])
        self.tokens = PROMPTS[case] + REFERENCE[f"{name}.{case}.answer"].tolist()
        self.blocks = list(range(self.number, BLOCKS, len(PROMPTS)))[::-1]
        self.logits = REFERENCE[f"{name}.{case}"]

    def item(self, start, end, propose=DRAFTS, right=0, wrong=0):
        """It samples if it reaches the prompt's end. Its drafts are so many `right` ones, then `wrong` ones."""
        tokens = self.tokens[start : end + right]
        tokens += [(token + 1) % VOCAB for token in (self.tokens[end + right :] * wrong)[:wrong]]
        held = -(-(start + len(tokens)) // 16)
        if end < self.length:
            return ScheduledSequence(
                self.number, start, tokens, self.blocks[:held], following=self.tokens[end], table_id=self.number + 1
            )
        held = max(held, -(-(start + len(tokens) + propose - 1) // 16))
        drafts = right + wrong
        return ScheduledSequence(
            self.number,
            start,
            tokens,
            self.blocks[:held],
            Sampling(),
            drafts=drafts,
            propose=propose,
            table_id=self.number + 1,
        )


class Rig:
    """Forces the recorded answers on a backend, and gathers the logits of its drafts beside those expected."""

    def __init__(self, monkeypatch, name, folder, where=CPU, **settings):
        self.backend = open_backend(folder, where, **{"speculative_config": MTP, "max_num_seqs": 4, **settings})
        fill_with_nan(self.backend.pool, range(BLOCKS))
        self.texts, self._name = [Text(name, case) for case in PROMPTS], name
        self.projected, self._pairs, project = [], [], Decoder.logits

        def watched(*arguments):
            logits = project(*arguments)
            self.projected.append(np.array(logits.tolist(), np.float32))
            return logits

        monkeypatch.setattr(Decoder, "logits", watched)

    def start(self, *step):
        self.projected.clear()
        self.backend.forward(list(step))
        texts = [(self.texts[item.sequence].tokens, at) for item in step for at in item.sampled]
        return self.backend.sample({row: forcing(text[at]) for row, (text, at) in enumerate(texts) if at < len(text)})

    def run(self, *step):
        """Items that want more drafts must come before those that want fewer."""
        outcome, wanting = self.start(*step).result(), [item for item in step if item.propose]
        rounds = self.projected[len(self.projected) - max(item.propose for item in step) :]
        assert outcome.drafts.keys() == {item.sequence for item in wanting}
        for row, item in enumerate(wanting):
            text = self.texts[item.sequence]
            last = item.sampled[item.accepted(text.tokens[item.sampled.start :])]
            found = [logits[row] for logits in rounds[: item.propose]]
            assert outcome.drafts[item.sequence] == [logits.argmax() for logits in found]
            for logits, expected in zip(found, text.logits[last - text.length], strict=False):
                self._pairs.append((logits, expected))
                if logits.argmax() != expected.argmax():  # 16 bits may flip a near tie, and the rest then differs.
                    break

    def error(self):
        """Of the worst draft."""
        found, expected = np.array(self._pairs).transpose(1, 0, 2)
        return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()

    def assert_close(self):
        tolerance = 1e-4 if self.backend.dtype == "float32" else 1.5 * REFERENCE[f"{self._name}.bf16_error"]
        print(f"drafts on {self.backend.name}: relative error {self.error():.2g}, tolerance {tolerance:.2g}")
        assert self.error() <= tolerance

    def prefill(self, propose=DRAFTS):
        self.run(*(text.item(0, text.length, propose) for text in self.texts))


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
        rig.run(*(text.item(text.length + done, text.length + done + 1, propose) for text, propose in texts))
    rig.assert_close()


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", PREDICTING)
def test_drafts_match_transformers_after_right_and_wrong_ones(tmp_path, monkeypatch, name, where):
    rig = Rig(monkeypatch, name, write_predicting(tmp_path, name), where)
    rig.prefill()
    # Of each sequence: the drafts that it wants, and the right and wrong ones that it brings.
    cases = list(zip(rig.texts, [(3, 0, 3), (3, 1, 2), (2, 2, 1), (1, 2, 0)], strict=True))
    rig.run(*(text.item(text.length, text.length + 1, *case) for text, case in cases))
    rig.run(*(text.item(text.length + 1 + right, text.length + 2 + right) for text, (_, right, _) in cases))
    rig.assert_close()


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_draft_is_drawn_with_the_noise_of_its_position(tmp_path, monkeypatch, where):
    rig, sampling = Rig(monkeypatch, "glm4_moe", write_predicting(tmp_path, "glm4_moe"), where), Sampling(3.0, seed=5)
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
        step = [text.item(text.length + done, text.length + done + 1, propose) for text in rig.texts]
        for row, item in enumerate(step):
            item.tokens, item.feed = [0], row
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
@pytest.mark.parametrize("name", PREDICTING)
def test_the_layer_changes_no_logit_of_the_decoder_with_dummy_weights_too(tmp_path, name, where):
    write_tiny(tmp_path, name).joinpath("model.safetensors").unlink()
    plain, drafting = (
        open_backend(tmp_path, where, load_format="dummy", max_num_seqs=1, speculative_config=text)
        for text in (None, MTP)
    )
    step = [Text(name, "edge").item(0, 31)]
    expected = plain.logits(step)
    assert np.linalg.norm(drafting.logits(step) - expected) / np.linalg.norm(expected) < (
        1e-5 if where is CPU else 0.02
    )
    assert len(drafting.launch(step).result().drafts[step[0].sequence]) == DRAFTS
    assert drafting.pool.block_bytes * 3 == plain.pool.block_bytes * 4


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("settings", [{"quantization": "wint8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_quantized_drafts_stay_near_the_exact_ones(tmp_path, monkeypatch, settings, where):
    rig = Rig(monkeypatch, "glm4_moe", write_predicting(tmp_path, "glm4_moe"), where, **settings)
    rig.prefill()
    assert 1e-3 < rig.error() < 0.2


def test_the_fingerprint_covers_the_layer_and_the_weights_in_its_folder(tmp_path):
    config = read_config(TINY["ernie4_5_moe"])
    assert choose_predictor(config, EngineSettings(speculative_config='{"method": "ngram"}')) == config
    assert choose_predictor(config, EngineSettings(speculative_config=MTP)).digest() == config.digest()
    before = open_backend(write_predicting_paddle(tmp_path), speculative_config=MTP).weights
    path = tmp_path / "mtp" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-2] + bytes(2))
    after, plain = open_backend(tmp_path, speculative_config=MTP).weights, open_backend(tmp_path).weights
    assert len({before.predictor, after.predictor, plain.predictor}) == 3
    assert before.decoder == after.decoder == plain.decoder  # Drafts never change the text.


def without(part):
    return {"change": lambda tensors: {name: bits for name, bits in tensors.items() if part not in name}}


@pytest.mark.parametrize(
    ("name", "how", "model", "words"),
    [
        ("qwen3_moe", {}, None, "this model has none: only ernie4_5_moe and glm4_moe"),
        ("glm4_moe", {"num_nextn_predict_layers": 0}, None, "num_nextn_predict_layers is 0"),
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
