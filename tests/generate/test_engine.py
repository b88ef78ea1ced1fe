"""Continuous batching gives each request what the loop in the graph gives it alone."""

import dataclasses

import gin
import mesh_tensorflow as mtf
import numpy as np
import pytest
import toy
from jax._src.array import ArrayImpl
from test_fast_decoding import untrained_on_ids

from mtf_model import MtfModel, UsageError
from mtf_model.generate import buckets, engine, model_runner, scheduler
from mtf_model.generate.decoding import choose_decoding
from mtf_model.generate.engine import Engine
from mtf_model.generate.request import Request
from mtf_model.models.decoding.output_rules import OutputRules

TOKENS, LENGTHS = 12, {"inputs": 40, "targets": 36}
PROMPTS = [np.random.default_rng(n).integers(2, TOKENS, 1 + 7 * n % 38).tolist() for n in range(9)]
WAYS = [
    {},
    {"temperature": 1.5, "top_k": 5, "seed": 1},
    {"temperature": 1.0, "top_p": 0.9, "seed": 2},
    {"beam_size": 3, "n_best": 2, "alpha": 1.5},
    {"beam_size": 3, "n_best": 2, "length_penalty": 2.0, "repetition_penalty": 1.5},
]
LM = ["utils.run.model_type = 'lm'", "Unitransformer.shared_embedding_and_softmax_weights = False"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Untrained models, whose outputs have all lengths."""
    made = {}

    def folder_of(kind, layers=2):
        if (kind, layers) not in made:
            bindings = [f"num_layers = {layers}", "d_kv = 16", *(LM if kind == "lm" else ())]
            made[kind, layers] = untrained_on_ids(tmp_path_factory.mktemp(kind), TOKENS, bindings)
        return made[kind, layers]

    return folder_of


def loaded(folder, **options):
    return MtfModel(folder, sequence_length=LENGTHS, **options)._workspace.loader.one(-1)


@pytest.fixture(scope="module")
def model(folders):
    return loaded(folders("bitransformer"))


def requests(model, way=None, **fields):
    params, end = choose_decoding(model.spec, **way or {}), [1]
    end *= not model.spec.network.continues_prompts
    return [
        Request(np.array(prompt + end, np.int32), params, (place,), **fields)
        for place, prompt in enumerate(PROMPTS)
    ]


def run_all(model, asked, draft=None):
    found = {}
    for done in engine.as_finished(model, [dict(enumerate(asked))], draft):
        found.update(done)
    return [found[place] for place in range(len(asked))]


def drained(decoder):
    updates = []
    while not decoder.is_idle:
        updates += decoder.step()
    return updates


def texts(outputs):
    """Returns ids as `generate` does for this vocabulary."""
    return [
        each.ids[:-1] if each.finish == "end" else np.trim_zeros(each.ids, "b") for each in outputs
    ]


@pytest.mark.parametrize(
    ("kind", "mesh_shape"),
    [("bitransformer", None), toy.long("lm", "batch:2,model:2"), toy.long("lm", None)],
)
def test_unlike_requests_in_few_slots_match_the_estimator(kind, mesh_shape, folders, monkeypatch):
    # The cache starts small, and has to grow.
    monkeypatch.setattr(scheduler, "_FEW_BYTES", 0)
    monkeypatch.setattr(scheduler, "_EXPECTED_TOKENS", 1)
    model = loaded(folders(kind), mesh_shape=mesh_shape)
    decoder, request_ids = Engine(model, slots=4), {}
    for place in range(len(PROMPTS)):
        for number, way in enumerate(WAYS):
            request_ids[decoder.add_request(requests(model, way)[place])] = (number, place)
    found = {request_ids[update.request_id]: update.outputs for update in drained(decoder)}

    reference = MtfModel(folders(kind), runtime="estimator", sequence_length=LENGTHS)
    for number, way in enumerate(WAYS):
        for place, expected in enumerate(reference.generate(PROMPTS, **way)):
            outputs = found[number, place]
            if "n_best" in way:
                assert texts(outputs) == [each.text for each in expected]
                scores = [each.score for each in expected]
                assert [each.score for each in outputs] == pytest.approx(scores, abs=1e-3)
            else:
                assert texts(outputs) == [expected]
    assert {outputs[0].finish for outputs in found.values()} == {"end", "length"}


def test_a_batch_that_shrinks_keeps_its_sequences(model, folders, monkeypatch):
    expected = run_all(model, requests(model, WAYS[1]))
    monkeypatch.setattr(buckets, "SECONDS_TO_COMPILE", 0.0)
    monkeypatch.setattr(model_runner, "_READS_IN_A_MOVE", 0)
    eager = loaded(folders("bitransformer"))
    decoder, sizes = Engine(eager), set()
    request_ids = [decoder.add_request(request) for request in requests(eager, WAYS[1])]
    found = {}
    while not decoder.is_idle:
        found.update({update.request_id: update.outputs for update in decoder.step()})
        sizes.update(each._runner.shape.slots for each in decoder._scheduler._batches.values())
    assert [found[request_id] for request_id in request_ids] == expected
    assert len(sizes) > 1


def test_a_shape_worth_compiling_is_kept_though_no_batch_moves_to_it(folders, monkeypatch):
    monkeypatch.setattr(buckets, "SECONDS_TO_COMPILE", 0.0)
    monkeypatch.setattr(model_runner, "_READS_IN_A_MOVE", 10**9)
    settled = loaded(folders("bitransformer"))
    decoder, used = Engine(settled), set()
    for request in requests(settled, WAYS[1]):
        decoder.add_request(request)
    while not decoder.is_idle:
        decoder.step()
        used.update(each._runner.shape for each in decoder._scheduler._batches.values())
    offered = decoder._compiled.steps(1, False)._compiled
    assert min(shape.slots for shape in offered) < min(shape.slots for shape in used)


def test_log_probabilities_are_the_models_own_whatever_edits_them(model, folders):
    asked = requests(
        model, {**WAYS[1], "repetition_penalty": 1.7}, log_probs=3, logits_processor=Without(0)
    )
    outputs = [only for (only,) in run_all(model, asked)]
    ended = [(p, o) for p, o in zip(PROMPTS, outputs, strict=True) if o.finish == "end"]
    scorer = MtfModel(folders("bitransformer"), sequence_length=LENGTHS)
    scores, _ = scorer.score([p for p, _ in ended], [o.ids[:-1] for _, o in ended])
    assert len(ended) > 2
    np.testing.assert_allclose([sum(o.log_probs) for _, o in ended], scores, 0, 1e-3)
    np.testing.assert_allclose([o.score for _, o in ended], scores, 0, 1e-3)
    for output in outputs:
        for token, log_prob, top in zip(output.ids, output.log_probs, output.top, strict=True):
            *_, (_, least) = top
            assert len(dict(top)) == 3
            assert dict(top).get(token, min(log_prob, least)) == pytest.approx(log_prob)


def test_a_penalty_picks_what_its_formula_does(model):
    """A penalty so large leaves a seen token a logit of about 0, or a hugely negative one."""
    plain = run_all(model, requests(model))
    huge = dataclasses.replace(
        choose_decoding(model.spec), rules=OutputRules(repetition_penalty=1e6)
    )
    asked = requests(model, log_probs=TOKENS)
    penalized = run_all(model, [dataclasses.replace(each, params=huge) for each in asked])
    assert texts(o for (o,) in plain) != texts(o for (o,) in penalized)
    for (output,) in penalized:
        for place, (token, top) in enumerate(zip(output.ids, output.top, strict=True)):
            seen = {0, *output.ids[:place]}
            assert token in seen or token == next(each for each, _ in top if each not in seen)


@dataclasses.dataclass(frozen=True)
class Without:
    """Bars one token, stops after `stop`, and fails after `breaks_in` tokens."""

    barred: int
    stop: int | None = None
    breaks_in: int = -1
    is_finished: bool = False
    bars_tokens = True

    def allowed(self):
        if self.breaks_in == 0:
            raise ZeroDivisionError("Broken")
        return np.arange(TOKENS) != self.barred

    def after(self, token):
        return Without(self.barred, self.stop, self.breaks_in - 1, token == self.stop)


class Nothing:
    is_finished, bars_tokens = False, True

    def allowed(self):
        return np.zeros(2, bool)


@pytest.mark.parametrize("way", [WAYS[1], WAYS[3]], ids=["sampled", "beams"])
def test_a_logits_processor_binds_and_fails_only_its_own_request(way, model):
    plain = requests(model, way)
    expected = run_all(model, plain)
    common = (
        int(np.bincount(np.concatenate([o.ids for each in expected for o in each]))[2:].argmax())
        + 2
    )
    processors = [Without(common), Without(1, stop=common), Without(1, breaks_in=2), Nothing()]
    decoder = Engine(model)
    for request in plain:
        for logits_processor in (None, *processors):
            decoder.add_request(dataclasses.replace(request, logits_processor=logits_processor))
    updates = sorted(drained(decoder), key=lambda update: update.request_id)
    free, barred, stopped, broken, empty = (updates[n::5] for n in range(5))
    assert [texts(u.outputs) for u in free] == [texts(outputs) for outputs in expected]
    assert not any(common in output.ids for u in barred for output in u.outputs)
    stops = [o.ids for u in stopped for o in u.outputs if o.finish == "stop"]
    assert stops
    assert all(ids.index(common) == len(ids) - 1 for ids in stops)
    assert {type(u.error) for u in broken} == {ZeroDivisionError}
    assert {str(u.error)[:34] for u in empty} == {"No token is allowed after 0 tokens"}


def test_streams_grow_by_a_token_and_a_cancelled_request_frees_its_slot(model):
    endless = requests(model, logits_processor=Without(1), streams=True)[:3]
    decoder = Engine(model, slots=1)
    first, second, third = map(decoder.add_request, endless)
    assert [(u.request_id, len(u.outputs[0].ids)) for u in decoder.step()] == [(first, 1)]
    assert (decoder.running, decoder.waiting) == (1, 2)
    decoder.abort_request(first)
    decoder.abort_request(second)
    updates = drained(decoder)
    (whole,) = run_all(model, endless[2:])[0]
    assert {u.request_id for u in updates} == {third}
    assert [u.outputs[0].ids for u in updates] == [whole.ids[: n + 1] for n in range(36)]
    assert [u.is_final for u in updates] == [False] * 35 + [True]


def test_batches_that_step_alone_lose_no_output_to_a_cancel_or_a_failure(model, monkeypatch):
    monkeypatch.setattr(model_runner.compiled_model_of(model), "max_batches", 2)
    monkeypatch.setattr(scheduler, "_SEQUENCES_WORTH_A_BATCH", 1)
    asked = requests(model, WAYS[1]) * 3
    expected = [run_all(model, [request])[0] for request in asked[: len(PROMPTS)]] * 3

    def updates_with(slots, cancelled=()):
        decoder = Engine(model, slots)
        request_ids, updates = [*map(decoder.add_request, asked)], decoder.step()
        for place in cancelled:
            decoder.abort_request(request_ids[place])
        return sorted([*updates, *drained(decoder)], key=lambda update: update.request_id)

    assert [u.outputs for u in updates_with(8, cancelled=[26])] == expected[:26]

    def failing(self, logits, normalizers, sample=scheduler.Sampler.sample):
        if any(group.length == 12 for group in self.groups.values()):
            raise ZeroDivisionError
        sample(self, logits, normalizers)

    monkeypatch.setattr(scheduler.Sampler, "sample", failing)
    finished = [outputs if len(outputs[0].ids) <= 12 else [] for outputs in expected]
    assert any(finished)
    assert not all(finished)
    assert [u.outputs for u in updates_with(32)] == finished


def test_a_cancelled_request_does_not_stop_another_clients_admission(model):
    request = requests(model, logits_processor=Without(1), streams=True)[0]
    decoder = Engine(model)
    first = decoder.add_request(request, owner="one")
    decoder.step()
    decoder.abort_request(first)
    second = decoder.add_request(request, owner="another")
    assert {(u.request_id, u.error) for u in drained(decoder)} == {(second, None)}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bitransformer", toy.long("lm")])
def test_a_draft_changes_the_number_of_steps_and_no_output(kind, folders):
    model, poor = loaded(folders(kind)), loaded(folders(kind, layers=1))
    asked = [
        *requests(model),
        *requests(model, {**WAYS[1], "repetition_penalty": 1.3}),
        *requests(model, WAYS[2], logits_processor=Without(1, stop=5), log_probs=0),
    ]
    expected = [only for (only,) in run_all(model, asked)]
    for draft in (poor, model):
        found = [only for (only,) in run_all(model, asked, draft)]
        assert [(o.ids, o.finish) for o in found] == [(o.ids, o.finish) for o in expected]
        assert [o.score for o in found[-9:]] == pytest.approx(
            [o.score for o in expected[-9:]], 1e-4
        )

    decoder = Engine(model, draft=model)
    decoder.add_request(requests(model, WAYS[2], logits_processor=Without(1), streams=True)[0])
    assert [len(u.outputs[0].ids) for u in drained(decoder)] == [*range(5, 36, 5), 36]
    with pytest.raises(UsageError, match="draft cannot apply with beam_size=3"):
        decoder.add_request(requests(model, WAYS[3])[0])


@gin.configurable
class EncoderMean(mtf.transformer.transformer.TransformerLayer):
    def call(self, context, x, losses=None):
        return x + mtf.reduce_max(context.encoder_output, reduced_dim=context.encoder_length_dim)


def test_what_the_engine_cannot_do_is_named(model, folders, tmp_path):
    untrained_on_ids(tmp_path, TOKENS, ["decoder/make_layer_stack.layers = [@EncoderMean]"])
    assert "reads the encoder's output" in engine.why_no_engine(loaded(tmp_path))
    assert len(MtfModel(tmp_path).generate(PROMPTS[:2])) == 2
    with pytest.raises(UsageError, match="since runtime='estimator'"):
        Engine(loaded(folders("bitransformer"), runtime="estimator"))
    with pytest.raises(UsageError, match="draft has model_type='lm'"):
        Engine(model, draft=loaded(folders("lm")))

    decoder, (request, *_) = Engine(model), requests(model, WAYS[3])
    for change, message in [
        ({"streams": True}, "beam_size=3 cannot stream"),
        ({"log_probs": 21}, "log_probs=21 must be from 0 to 20"),
        ({"inputs": np.ones(41, np.int32)}, "41 tokens, and the most is 40"),
    ]:
        with pytest.raises(UsageError, match=message):
            decoder.add_request(dataclasses.replace(request, **change))
    assert decoder.is_idle


def test_on_a_mesh_a_step_is_given_before_the_last_ones_tokens_are_fetched(trained, monkeypatch):
    events, fetch, step = [], ArrayImpl._value.fget, model_runner.ModelRunner.step
    model, prompts = MtfModel(trained(), mesh_shape="batch:2"), toy.INPUTS[-4:]
    assert model.generate(prompts) == MtfModel(trained()).generate(prompts)

    def stepping(runner, feed, sample):
        step(runner, feed, lambda *logits: events.append("step") or sample(*logits))

    monkeypatch.setattr(ArrayImpl, "_value", property(lambda x: events.append("fetch") or fetch(x)))
    monkeypatch.setattr(model_runner.ModelRunner, "step", stepping)
    model.generate(prompts)
    assert events[:4] == ["step", "step", "step", "fetch"]
    assert events.count("fetch") <= events.count("step")
