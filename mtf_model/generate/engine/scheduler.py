"""Takes requests, shares them among lanes, and gives the lanes their turns."""

import collections
import concurrent.futures
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from mtf_model.backends import hosts
from mtf_model.errors import UsageError
from mtf_model.generate.engine import drafting, warming
from mtf_model.generate.engine.lane import Lane
from mtf_model.generate.engine.programs import programs_of
from mtf_model.generate.engine.requests import Output, Request, RequestError, Update
from mtf_model.generate.engine.search import Search
from mtf_model.generate.engine.slots import Slots
from mtf_model.generate.engine.support import why_no_engine
from mtf_model.generate.sampling_params import MAX_LOG_PROBS
from mtf_model.loader import batching
from mtf_model.loader.batching import explaining_memory
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.models.decoding.beam import check_beams

# Up to this many sequences share a lane, since more lanes would only read the weights more often.
_SEQUENCES_WORTH_A_LANE = 16
# With fewer requests waiting, slots might stand empty before the next window is read.
_FEW_WAITING = 256

_Key = TypeVar("_Key")


def engine_for(
    model: LoadedModel, slots: int | None = None, draft: LoadedModel | None = None
) -> "Engine":
    """Returns a new engine. Its compiled programs are kept with the model, for later engines.

    Args:
        model: One for which `why_no_engine` gives None.
        slots: The most requests of one beam size that run at once. None leaves that to the engine.
        draft: A smaller model, whose guesses each step checks several at a time.
    """
    if reason := why_no_engine(model):
        raise UsageError(f"Continuous batching cannot be used, since {reason}.")
    return Engine(model, slots, draft and drafting.checked(model, draft))


def as_finished(
    model: LoadedModel, windows: Iterable[Mapping[_Key, Request]], draft: LoadedModel | None = None
) -> Iterator[dict[_Key, list[Output] | RequestError]]:
    """Yields the outputs of the requests that each step finishes, under the requests' keys.

    A window is read only when few requests still wait, so the windows need not fit in memory
    together. A request's own failure takes the place of its outputs, and any other is raised.
    """
    engine, keys = engine_for(model, draft=draft), dict[int, _Key]()
    unread = iter(windows)
    while True:
        done: dict[_Key, list[Output] | RequestError] = {}
        window = next(unread, None) if engine.waiting < _FEW_WAITING else {}
        if window:
            hosts.check_same_batch({str(key): each.inputs for key, each in window.items()})
            # With the longest first, neighbours have like lengths, and a lack of memory shows soon.
            for key, request in sorted(window.items(), key=lambda pair: -len(pair[1].inputs)):
                try:
                    keys[engine.submit(request)] = key
                except RequestError as error:
                    done[key] = error
        elif window is None and engine.is_idle:
            return
        for update in engine.step():
            if isinstance(update.error, RequestError):
                done[keys.pop(update.ticket)] = update.error
            elif update.error:
                raise update.error
            elif update.is_final:
                done[keys.pop(update.ticket)] = update.outputs
        if done:
            yield done


class Engine:
    """Decodes requests as they come. One thread drives it, and it calls constraints only there.

    On one CPU device it keeps a lane for each core, since a step's operations are too small to
    share among cores. Elsewhere its decisions depend only on the calls that it gets, so several
    hosts that make the same calls run the same programs.
    """

    def __init__(
        self, model: LoadedModel, slots: int | None = None, draft: LoadedModel | None = None
    ) -> None:
        self._model, self._slots, self._draft = model, slots, draft
        self._programs = programs_of(model)
        self._most_lanes = 1 if draft else self._programs.lanes
        self._tickets = itertools.count()
        self._open: dict[int, Search] = {}
        self._over: list[Search] = []
        self._waiting: dict[int, collections.deque[Search]] = {}
        # By beam size and number.
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._turns: dict[tuple[int, int], concurrent.futures.Future[None]] = {}
        self._threads = concurrent.futures.ThreadPoolExecutor(self._most_lanes)

    @property
    def is_idle(self) -> bool:
        return not self._open and not self._lanes

    @property
    def running(self) -> int:
        """Another thread may read this, and `waiting`."""
        lanes = list(self._lanes.values())
        return sum(bool(search.paths) for lane in lanes for search in lane.running)

    @property
    def waiting(self) -> int:
        return len(self._open) - self.running

    def submit(self, request: Request) -> int:
        """Returns the ticket that the request's updates will have, or refuses it."""
        self._check(request)
        programs, limit = self._programs, request.decoding.limit
        prompt = request.inputs if programs.continues_prompts else request.inputs[:0]
        if programs.positions is not None:
            limit = min(limit, programs.positions - len(prompt))
        if self._draft:
            drafting.check_request(self._draft, request, len(prompt) + limit)
        search = Search(next(self._tickets), request, prompt, limit, programs.end_ids)
        self._open[search.ticket] = search
        search.begin()
        if search.paths:
            self._waiting.setdefault(search.width, collections.deque()).append(search)
        else:
            self._over.append(search)
        return search.ticket

    def cancel(self, ticket: int) -> None:
        """Drops a request, which gets no more updates. One that is over already is ignored."""
        if search := self._open.pop(ticket, None):
            search.paths = []
            if search in (waiting := self._waiting.get(search.width, collections.deque())):
                waiting.remove(search)

    def step(self) -> list[Update]:
        """Works until a lane has taken a step, and returns the news."""
        news, self._over = self._over, []
        prepared = []
        for key, quota in self._quotas().items():
            if key not in self._turns:
                try:
                    self._prepare(key, quota)
                    prepared.append(key)
                except Exception as error:
                    news += self._abandon(key, error)
        if not self._turns and (self._most_lanes == 1 or len(prepared) <= 1):
            for key in prepared:
                news += self._finish(key, None)
        else:
            self._turns.update({key: self._threads.submit(self._run, key) for key in prepared})
            done, _ = concurrent.futures.wait(self._turns.values(), None, "FIRST_COMPLETED")
            for key in [key for key, turn in self._turns.items() if turn in done]:
                news += self._finish(key, self._turns.pop(key))
        updates = [search.update() for search in news if search.ticket in self._open]
        for update in updates:
            if update.is_final:
                del self._open[update.ticket]
        return updates

    def warm_up(self, beam_size: int) -> None:
        """Compiles what requests of usual lengths need, if they have this beam size or none."""
        for width in sorted({1, beam_size}):
            most, _ = self._most(width)
            for requests in warming.trials(self._model, width, most):
                for request in requests:
                    self.submit(request)
                while not self.is_idle:
                    for update in self.step():
                        if update.error:
                            raise update.error
            warming.compile_the_largest(self._model, width, most)

    def _quotas(self) -> dict[tuple[int, int], int]:
        """Returns how many requests each lane that has work should run."""
        quotas = dict.fromkeys(self._lanes, 0)
        self._waiting = {width: queue for width, queue in self._waiting.items() if queue}
        for width, queue in self._waiting.items():
            held = sum(len(lane) for (each, _), lane in self._lanes.items() if each == width)
            demand, (most, lanes) = len(queue) + held, self._most(width)
            wanted = math.ceil(max(demand / most, demand * width / _SEQUENCES_WORTH_A_LANE))
            lanes = min(lanes, wanted, demand)
            quotas.update({(width, n): min(most, math.ceil(demand / lanes)) for n in range(lanes)})
        return quotas

    def _most(self, width: int) -> tuple[int, int]:
        """Returns the most requests in a lane, and the most lanes, for a beam size."""
        lanes, spec = self._most_lanes, self._model.spec
        if self._slots is None:
            return batching.most_slots(spec, width), lanes
        lanes = max(1, min(lanes, self._slots * width // _SEQUENCES_WORTH_A_LANE, self._slots))
        return self._slots // lanes + -self._slots % spec.plan.mesh.replicas, lanes

    def _prepare(self, key: tuple[int, int], quota: int) -> None:
        width = key[0]
        if key not in self._lanes:
            self._lanes[key] = self._new_lane(width)
        with explaining_memory(self._model.spec.plan, width):
            self._lanes[key].prepare(self._waiting.get(width, collections.deque()), quota)

    def _new_lane(self, width: int) -> Lane:
        model, (most, _) = self._model, self._most(width)
        saves_memory = self._slots is None and not batching.is_batch_size_given(model.spec)
        if self._draft is None:
            return Lane(Slots(model, most, width, width > 1), saves_memory)
        slots = Slots(model, most, 1 + drafting.GUESSES, has_beams=False)
        return Lane(slots, saves_memory, drafting.Drafter(self._draft, most).propose)

    def _run(self, key: tuple[int, int]) -> None:
        sharing = self._programs.resident.side_by_side(min(len(self._lanes), self._most_lanes))
        with explaining_memory(self._model.spec.plan, key[0]), sharing:
            self._lanes[key].run()

    def _finish(
        self, key: tuple[int, int], turn: concurrent.futures.Future[None] | None
    ) -> list[Search]:
        """Ends a lane's turn, which with no `turn` it runs first. Returns those that have news."""
        try:
            turn.result() if turn else self._run(key)
        except Exception as error:
            return self._abandon(key, error)
        news = self._lanes[key].finish()
        if not len(self._lanes[key]) and not self._waiting.get(key[0]):
            del self._lanes[key]
        return news

    def _abandon(self, key: tuple[int, int], error: Exception) -> list[Search]:
        """Fails all that a lane holds, since a failed call may have destroyed its state."""
        searches = self._lanes.pop(key).searches
        for search in searches:
            search.fail(error)
        return searches

    def _check(self, request: Request) -> None:
        spec, beams, wanted = self._model.spec, request.decoding.beam_size, request.log_probs
        if beams > 1:
            check_beams(spec.network, beams, self._programs.reads_ahead)
        if beams > 1 and request.streams:
            raise UsageError(
                f"beam_size={beams} cannot stream, since the best beam is known only at the end. "
                "Use beam_size=1."
            )
        if wanted is not None and not 0 <= wanted <= MAX_LOG_PROBS:
            raise UsageError(f"log_probs={wanted!r} must be from 0 to {MAX_LOG_PROBS}.")
        if len(request.inputs) > spec.plan.lengths.inputs:
            raise RequestError(
                f"An input has {len(request.inputs):,} tokens, and the most is "
                f"{spec.plan.lengths.inputs:,}. Shorten it, or raise sequence_length's inputs."
            )
