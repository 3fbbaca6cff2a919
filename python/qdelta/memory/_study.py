"""The protocol of "How Linear Attention Remembers" (Lee, Park, Kim and Ko, arXiv 2609.33093)."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from torch.nn import Module
from tqdm.auto import tqdm

from qdelta._call import bad
from qdelta.memory import _hybrid, _layers, _lens
from qdelta.memory._arguments import Values, at_least, index
from qdelta.memory._batch import Answers, Batch, Row, joined
from qdelta.memory._conditions import Condition, Conditions, Trials
from qdelta.memory._findings import Carriers, Effect, Readout, Screen, TopHeads
from qdelta.memory._sources import Source, contexts_of
from qdelta.memory._statistics import Estimate, bootstrap

Heads = Sequence[tuple[int, int]]
Item = TypeVar("Item")

_QUIET_SECONDS = 2.0


def _progress(label: str, items: Sequence[Item], shown: bool) -> "tqdm[Item]":
    return tqdm(items, label, delay=_QUIET_SECONDS, disable=not shown)


def _rows(sources: Sequence[Source], with_others: bool = False) -> list[Row]:
    """Each source's own question, and then the others of each."""
    if not sources or not all(isinstance(source, Source) for source in sources):
        raise bad("sources", "one Source or more", "something else" if sources else "none")
    others = [Row(source, other) for source in sources for other in source.others]
    return [Row(source, source.question) for source in sources] + (others if with_others else [])


def _require_unseen(confirmation: Sequence[Source], screen: Screen) -> None:
    _rows(confirmation)
    if seen := contexts_of(confirmation) & screen.contexts:
        raise bad("confirmation", "no context of the development set", f"{len(seen)} of them")


def _best(screen: Screen, top: int) -> Heads:
    if at_least("top", top, 1) > len(screen.scores):
        raise bad("top", f"1 to {len(screen.scores)}", top)
    return screen.ranked()[:top]


class Study:
    """Measures a frozen model. Intervals are of 95%, from a bootstrap over sources.

    Args:
        model: in eval mode, from token ids [B, T] to logits [B, T, vocabulary], or to something
            with such `logits`.
        batch_size: questions in each run of the model.
        progress: show, on standard error, how far a sweep is once it has taken two seconds.
        seed: of the bootstrap, and of random controls.
        conditions: more of them, by name. Each takes a `Trial`, and returns the edits to make.
    """

    def __init__(
        self,
        model: Module,
        *,
        batch_size: int = 32,
        progress: bool = True,
        seed: int = 0,
        conditions: Mapping[str, Condition] | None = None,
    ) -> None:
        self._layers = _layers.layers(model)
        if model.training:
            raise bad("model", "one in eval mode", "one in training mode")
        self._model, self._progress, self._seed = model, progress, seed
        self._batch_size = at_least("batch_size", batch_size, 1)
        self._conditions = Conditions(conditions or {})

    def recall(self, sources: Sequence[Source]) -> Estimate:
        """How often the model gives the recipient's answer."""
        return self._recall(sources, self._progress)

    def screen(self, development: Sequence[Source], condition: str = "donor write") -> Screen:
        """Scores each head alone, by the mean of its margin less that of the clean run."""
        rows = _rows(development)
        self._conditions.checked([condition], development)
        heads = [(n, head) for n, layer in self._layers.items() for head in range(layer.heads)]
        clean, changed = self._sweep("screening", rows, [(condition, [head]) for head in heads])
        scores = [self._estimate(answers.margin - clean.margin) for answers in changed]
        return Screen(dict(zip(heads, scores, strict=True)), contexts_of(development))

    def confirm(
        self,
        confirmation: Sequence[Source],
        screen: Screen,
        top: int = 1,
        conditions: Sequence[str] | None = None,
    ) -> dict[str, Effect]:
        """`effects` of a screen's best heads, on sources that the screen has not seen."""
        _require_unseen(confirmation, screen)
        return self.effects(confirmation, _best(screen, top), conditions)

    def top_heads(
        self,
        confirmation: Sequence[Source],
        screen: Screen,
        counts: Iterable[int],
        condition: str = "donor write",
    ) -> dict[int, TopHeads]:
        """The joint effect of a screen's best heads, for each count of them and for all."""
        _require_unseen(confirmation, screen)
        self._conditions.checked([condition], confirmation)
        best = {count: _best(screen, count) for count in sorted({*counts, len(screen.scores)})}
        plans: list[tuple[str, Heads]] = [(condition, heads) for heads in best.values()]
        clean, changed = self._sweep("top heads", _rows(confirmation, with_others=True), plans)
        shifts = [(answers.margin - clean.margin)[: len(confirmation)] for answers in changed]
        return {
            count: TopHeads(
                self._effect(confirmation, clean, answers), self._estimate(shift, shifts[-1])
            )
            for count, answers, shift in zip(best, changed, shifts, strict=True)
        }

    def effects(
        self, sources: Sequence[Source], heads: Heads, conditions: Sequence[str] | None = None
    ) -> dict[str, Effect]:
        """Of "clean", and of each condition in all of `heads`, pairs of layer and head, at once."""
        rows = _rows(sources, with_others=True)
        names = self._conditions.checked(conditions, sources)
        for place in heads:
            if np.shape(place) != (2,):
                raise bad("heads", "pairs of layer and head", repr(place))
            layer = self._layers[_layers.require_layer(self._layers, place[0])]
            index("head", place[1], layer.heads)
        clean, changed = self._sweep("intervening", rows, [(name, heads) for name in names])
        named = zip(["clean", *names], [clean, *changed], strict=True)
        return {name: self._effect(sources, clean, answers) for name, answers in named}

    def load_and_distance(
        self,
        make_sources: Callable[[int, int], Sequence[Source]],
        loads: Iterable[int],
        distances: Iterable[int],
    ) -> dict[tuple[int, int], Estimate]:
        """Recall on `make_sources(load, distance)`, by load and distance."""
        cells = _progress("recall", list(itertools.product(loads, distances)), self._progress)
        return {cell: self._recall(make_sources(*cell), shown=False) for cell in cells}

    def logit_lens(self, sources: Sequence[Source]) -> list[Readout]:
        """For each block, the answer when its output goes straight to the final norm and head."""
        blocks = _lens.blocks(self._model, [layer.module for layer in self._layers.values()])
        batches, found = self._batches(_rows(sources)), []
        for block in _progress("logit lens", blocks, self._progress):
            with _lens.output_of(block, in_place_of=blocks[-1]):
                answers = joined(batch.ask()[0] for batch in batches)
            found.append(Readout(self._estimate(answers.right), self._estimate(answers.margin)))
        return found

    def carriers(
        self, sources: Sequence[Source], attention: Sequence[Module] | None = None
    ) -> Carriers:
        """Whether a hybrid's answer follows its recurrent states or its KV caches.

        `attention` names the attention modules, if they are not those of a known library.
        """
        recurrent = [layer.module for layer in self._layers.values()]
        if attention is None:
            attention = _hybrid.attention_layers(self._model, recurrent)
        if not attention:
            raise bad("model", "a hybrid, with attention layers", "none that is known as one")
        batches = _progress("swapping caches", self._batches(_rows(sources)), self._progress)
        parts = [_hybrid.swap_caches(batch, recurrent, attention) for batch in batches]
        clean, *swapped = map(joined, zip(*parts, strict=True))
        state, kv, both = (answers.margin - clean.margin for answers in swapped)
        shares = self._estimate(state, both), self._estimate(kv, both)
        return Carriers(self._estimate(state), self._estimate(kv), self._estimate(both), *shares)

    def _estimate(self, values: Values, per: Values | None = None) -> Estimate:
        return bootstrap(values, per, seed=self._seed)

    def _batches(self, rows: list[Row]) -> list[Batch]:
        starts = range(0, len(rows), self._batch_size)
        return [Batch(self._model, rows[start : start + self._batch_size]) for start in starts]

    def _recall(self, sources: Sequence[Source], shown: bool) -> Estimate:
        batches = _progress("recall", self._batches(_rows(sources)), shown)
        return self._estimate(joined(batch.ask()[0] for batch in batches).right)

    def _sweep(
        self, label: str, rows: list[Row], plans: list[tuple[str, Heads]]
    ) -> tuple[Answers, list[Answers]]:
        """The clean answers, and those under each pair of a condition and its heads."""
        batches, rng = self._batches(rows), np.random.default_rng(self._seed)
        layers = {layer: self._layers[layer].steps for _, heads in plans for layer, _ in heads}
        parts = []
        with _progress(label, range(len(batches) * len(plans)), self._progress) as progress:
            for batch in batches:
                trials = Trials(batch, layers, rng)
                parts.append([trials.clean])
                for name, heads in plans:
                    parts[-1].append(trials.under(self._conditions[name], heads))
                    progress.update()
        clean, *changed = map(joined, zip(*parts, strict=True))
        return clean, changed

    def _effect(self, sources: Sequence[Source], clean: Answers, changed: Answers) -> Effect:
        count = len(sources)
        owners = np.repeat(np.arange(count), [len(source.others) for source in sources])
        were_right, broken = (
            np.bincount(owners, flags[count:], count).astype(np.float64)
            for flags in (clean.right, clean.right * (1 - changed.right))
        )
        return Effect(
            recall=self._estimate(changed.right[:count]),
            edit_strength=self._estimate(changed.donated[:count]),
            margin_shift=self._estimate((changed.margin - clean.margin)[:count]),
            break_rate=self._estimate(broken, were_right),
        )
