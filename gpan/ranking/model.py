"""The base class of every neural recommender: a network, and the ranker behind it."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from gpan.core.config import RunConfig
from gpan.core.dataset import CPU, FEATURE_COLUMNS, DataReport, Dataset, Queries, S
from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import InputError
from gpan.core.model import ListScorer, Model, Scorer
from gpan.core.ranking import top_k
from gpan.core.reasons import Explainer
from gpan.core.scores import Scores, Shortlist
from gpan.events.moments import SETS
from gpan.ranking import carts, replay
from gpan.ranking.arrivals import new_item_offsets
from gpan.ranking.candidates import FROM_NETWORK, Sources
from gpan.ranking.content import Content, column_trust, content_prior, joint_vectors, kind_bonus
from gpan.ranking.counts import EVENTS, Counts
from gpan.ranking.events import Flags
from gpan.ranking.network import Embeddings, Network
from gpan.ranking.ranker import Ranker, fit_ranker
from gpan.ranking.reasons import explain
from gpan.ranking.replay import Past, Questions
from gpan.ranking.scoring import Ranking
from gpan.training.layers import SparseEmbedding
from gpan.training.trainer import OnStep, build_model, fit

NETWORK = "network.log_probability"
NETWORK_ALONE = {NETWORK: 1.0}
LIVE_PRIOR = {"popularity.share": 0.3, "trends.span_3": 0.3, "sequence.after_lately": 0.2}
FREQUENT_EVENTS, MIN_SHORTLIST = 5, 8192
"""The networks score twice as many items as have so many events, and at least so many."""
SIMULATED_SHARE, MAX_SIMULATED = 0.1, 2000
"""With an item table, the fit treats some known items as new, so that any log has examples of those."""


@dataclass(frozen=True)
class HeldOut:
    """Events that the network has not learned, and what was known without them."""

    questions: Questions
    histories: Queries
    """The events, by session or user. `earlier` has what each one's visitor did before."""
    past: Past
    embeddings: Embeddings
    popularity: Tensor
    """[items]: 0 for those that are to count as unknown."""
    season: float
    """Their `season_offset`."""
    asked_at: Tensor | None = None
    """Where each question is for the next event, and the log has times: that event's time."""


class _Storable(Protocol):
    def tensors(self) -> dict[str, Tensor]: ...


V = TypeVar("V", bound=_Storable)


class Stored(nn.Module, Generic[V]):
    """Puts a value whose shapes depend on the data into a model's state. It stays on the CPU."""

    def __init__(self, of_tensors: Callable[[Mapping[str, Tensor]], V]) -> None:
        super().__init__()
        self._of_tensors = of_tensors
        self.value: V | None = None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.value is not None:
            destination.update({prefix + name: tensor for name, tensor in self.value.tensors().items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *_: Any) -> None:
        if own := {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}:
            self.value = self._of_tensors(own)


class RankedModel(Model[S]):
    """A subclass supplies `embeddings`, and says which events are counted and which are held out.

    With its `switch` off and no item table there is no ranker, and the network's scores are the model's.
    Its `members` are models of the same task, whose networks give the ranker further candidates and signals.
    """

    calibrated = ("ranker.", "live_ranker.", "cart_ranker.", "arrivals", "kind_bonus")
    prior: ClassVar[Mapping[str, float]]
    """The weights of the signals before any fit."""
    switch: ClassVar[str]
    """The `model.*` key that turns the counts on."""
    uses_shortlist = True
    popularity: Tensor
    arrivals: Tensor | None
    """With an item table, what the fit found of new items; see `new_item_offsets`."""
    kind_bonus: Tensor

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.uses_counts = bool(getattr(config.model, self.switch))
        self.uses_content = bool(sizes.get(FEATURE_COLUMNS))
        self.counts = Stored(Counts.of_tensors)
        self._members = nn.ModuleList()
        self.ranker = Stored(Ranker.of_tensors)
        self.live_ranker = Stored(Ranker.of_tensors)
        self.cart_ranker = Stored(Ranker.of_tensors)
        self.baskets = Stored(Counts.of_tensors)
        self.register_buffer("arrivals", torch.zeros(4) if self.uses_content else None)
        self.register_buffer("kind_bonus", torch.zeros(sizes[FEATURE_COLUMNS]) if self.uses_content else None)

    @abstractmethod
    def embeddings(self) -> Embeddings:
        """The network with its present weights."""

    @abstractmethod
    def past(self, train: S) -> Past:
        """All of the training events."""

    @abstractmethod
    def held_out(self, train: S) -> HeldOut:
        """The training events that get no gradient step."""

    @property
    def has_ranker(self) -> bool:
        return self.uses_counts or self.uses_content

    @property
    def catalogue_size(self) -> int:
        return len(self.item_features) if self.uses_content and self.item_features else self.sizes["items"]

    @property
    def members(self) -> list["RankedModel[S]"]:
        return cast(list[RankedModel[S]], list(self._members))

    def add_member(self, member: Model[S]) -> None:
        """Models of a task that have a ranker hold out the same examples, so one fit is fair to them all."""
        if not (self.has_ranker and isinstance(member, RankedModel) and member.has_ranker):
            raise InputError(
                f"To be combined, {self.config.name} and {member.config.name} both need a ranker."
            )
        for module in member.requires_grad_(False).modules():  # out of this model's optimiser, and out of DDP
            if isinstance(module, SparseEmbedding):
                module.sparse = False
        self._members.append(member)

    def pretrain(
        self, train: S, context: DistributedContext, on_step: OnStep | None, only: Tensor | None
    ) -> float:
        """Train each member, as a model of its own would be, or in an update fine-tune it."""
        started = time.perf_counter()
        report = DataReport(self.task.name, "", "", len(train), {}, self.sizes["items"], {})
        data = Dataset(train, None, None, {}, self.sizes, report, self.item_features)
        for member in self.members:
            trainable = build_model(type(member), member.config, self.sizes)
            trainable.is_member = True
            trainable.load_state_dict(member.state_dict())
            own = None if only is None else self.task.update_indices(member, train, only.unique())
            for _ in fit(trainable, data, context, on_step=on_step, only=own):
                pass
            member.load_state_dict(trainable.state_dict())
        return time.perf_counter() - started

    def take_networks(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        """Take the weights of trained models: one of its own config, then one for each member."""
        own, *others = states
        self.load_state_dict(own, strict=False)
        for member, state in zip(self.members, others, strict=True):
            member.load_state_dict({name: state[name] for name in member.state_dict()})

    def fit_counts(self, train: S) -> None:
        for member in self.members:
            member.fit_statistics(train)
        if self.uses_counts:
            past = self.past(train.to(CPU))
            self.counts.value = past.counts(self.sizes["items"], len(train))
            baskets = carts.counted_apart(past, carts.has_orders(past.histories))
            self.baskets.value = baskets.counts(self.sizes["items"], len(train)) if baskets else None

    def fit_ranker(self, train: S) -> None:
        """Fit the ranker on the held-out events, scored with what was known without them."""
        held_out, rng = self.held_out(train), np.random.default_rng(self.config.seed)
        is_old = held_out.popularity.cpu().numpy() > 0
        share = min(SIMULATED_SHARE, MAX_SIMULATED / len(is_old)) * self.uses_content
        simulated = is_old & (rng.random(len(is_old)) < share)
        known = is_old & ~simulated
        counts = held_out.past.counts(len(known), len(train), known) if self.uses_counts else None
        prior = {**(self.prior if self.uses_counts else NETWORK_ALONE), **content_prior(self.item_features)}
        shares = [NETWORK, *(f"{NETWORK}_{number + 1}" for number in range(len(self.members)))]
        prior |= dict.fromkeys(shares, prior[NETWORK] / len(shares))
        networks = [held_out.embeddings, *(member.held_out(train).embeddings for member in self.members)]
        ranker, popularity = Ranker.of_prior(prior), held_out.popularity.cpu() * torch.from_numpy(known)
        ranking = self._ranking(
            self._networks(networks, popularity, known), counts, ranker, popularity, known
        )
        asked = (
            (ranking, questions) for questions in replay.varied(held_out.questions, rng, SETS in self.sizes)
        )
        fitted = self._fitted(asked if known.any() else (), ranker, simulated, rng)
        self.ranker.value = fitted.without(replay.SIMULATED)
        if self.arrivals is not None and self.item_features:
            self.kind_bonus.copy_(torch.from_numpy(kind_bonus(fitted, self.item_features)))
            pool, arrived = self.catalogue_size - is_old.sum(), (~is_old).sum()
            self.arrivals.copy_(
                torch.tensor([fitted.slope(replay.SIMULATED), pool, arrived, held_out.season])
            )
        if self.is_trial or not self.uses_counts:
            return
        if held_out.asked_at is not None and len(held_out.asked_at):
            self.live_ranker.value = self._fit_live_ranker(
                train, held_out, networks, Ranker.of_prior(prior | LIVE_PRIOR), rng
            )
        if known.any():
            self.cart_ranker.value = self._fit_cart_ranker(train, held_out, ranking, simulated, rng)

    def _fit_cart_ranker(
        self, train: S, held_out: HeldOut, ranking: Ranking, simulated: Flags, rng: np.random.Generator
    ) -> Ranker | None:
        """Ask for the other half of each held-out basket."""
        by_moment = carts.has_orders(self.past(train.to(CPU)).histories)
        asked = carts.baskets_of(held_out.histories, by_moment)
        if len(asked) < carts.MIN_BASKETS:
            return None
        past = carts.counted_apart(held_out.past, by_moment)
        baskets = past.counts(len(simulated), len(train), ranking.sources.known) if past else None
        pairs = {"baskets.walk" if baskets else "nearby.walk": 1.0}
        prior = Ranker.of_prior(carts.CART_PRIOR | pairs | content_prior(self.item_features))
        questions = [(ranking.for_carts(prior, baskets), carts.halves(asked, rng))]
        return self._fitted(questions, prior, simulated, rng).without(replay.SIMULATED)

    def _fit_live_ranker(
        self,
        train: S,
        held_out: HeldOut,
        networks: Sequence[Embeddings],
        prior: Ranker,
        rng: np.random.Generator,
    ) -> Ranker:
        """Replay the end of the log. The network is taken not to know the items that arrive during it."""
        assert held_out.asked_at is not None
        asked_at, past = held_out.asked_at.numpy(), self.past(train.to(CPU))
        since = int(np.quantile(asked_at, 0.02, method="lower"))  # a few sessions began long before
        counts = past.before(since).counts(self.sizes["items"], len(train))
        known = (counts.items.whole(len(counts))[:, EVENTS] > 0) & (held_out.popularity.cpu().numpy() > 0)
        scored = self._networks(networks, held_out.popularity, known)
        frozen = self._ranking(scored, counts, prior, held_out.popularity, known)
        steps = replay.in_order_of_time(counts, past, asked_at, since, replay.delay_for(asked_at, since))
        asked = (
            (ranking, questions)
            for ranking, rows in ((frozen.following(counts), rows) for counts, rows in steps)
            for questions in replay.varied(held_out.questions[rows], rng, SETS in self.sizes)
        )
        return self._fitted(asked if known.any() else (), prior, known[:0], rng).without(replay.SIMULATED)

    def _fitted(
        self,
        asked: Iterable[tuple[Ranking, Questions]],
        prior: Ranker,
        simulated: Flags,
        rng: np.random.Generator,
    ) -> Ranker:
        lists = replay.examples(asked, np.append(simulated, False), rng)
        return fit_ranker(lists, prior, [replay.SIMULATED], self.config.seed) if lists else prior

    def drop_ranker(self) -> None:
        self.ranker.value = None

    @torch.no_grad()
    def scorer(self) -> ListScorer:
        return self.ranking() if self.ranker.value else self.network_scorer()

    def cart_scorer(self) -> ListScorer:
        """Without a head for carts, it is the usual ranker that leans away from best sellers."""
        if not self.ranker.value:
            return self.scorer()
        ranking = self.ranking()
        ranking = replace(ranking, discounts=carts.popularity_discount(ranking.sources.shares))
        return ranking.for_carts(self.cart_ranker.value or ranking.ranker, self.baskets.value)

    @torch.no_grad()
    def network_scorer(self) -> Scorer:
        """The network's own scores, with no ranker."""
        network = Network(self.embeddings(), self._shortlist(self.popularity, self.sizes["items"]))

        def score(queries: Queries) -> Iterator[Scores]:
            known = queries.to(CPU).known(self.sizes["items"])
            rows, is_empty = network.chunk_rows, torch.from_numpy(known.is_empty)
            for chunk, empty in zip(network.chunks(known, rows), is_empty.split(rows), strict=False):
                if empty.any():
                    chunk.scores.dense[empty.to(self.popularity.device)] = self.popularity[
                        network.shortlist.items
                    ]
                yield chunk.scores

        return score

    @torch.no_grad()
    def ranking(self) -> Ranking:
        """The ranker with all that it draws on."""
        ranker = self.ranker.value or Ranker.of_prior(NETWORK_ALONE)
        known, offsets = np.ones(self.sizes["items"], bool), None
        if self.arrivals is not None and self.item_features:
            offsets = new_item_offsets(self.arrivals.tolist(), len(known), self.item_features)
        kept = {} if self.kept is None else self.kept
        if "networks" not in kept:
            embeddings = [model.embeddings() for model in (self, *self.members)]
            kept["networks"] = self._networks(embeddings, self.popularity, known)
        ranking = self._ranking(kept["networks"], self.counts.value, ranker, self.popularity, known)
        return replace(ranking, offsets=offsets)

    def live(self, frozen: Ranking, counts: Counts) -> Ranking:
        """Its `ranking`, for `counts` that follow the events as they happen."""
        if not self.live_ranker.value:
            return frozen.following(counts, is_live=False)
        return replace(frozen, ranker=self.live_ranker.value).following(counts)

    def explainer(self) -> Explainer:
        return partial(explain, self.ranking())

    def item_vectors(self) -> Tensor:
        vectors = self.embeddings().items  # only their directions count
        if not (self.uses_content and self.item_features and self.ranker.value):
            return vectors
        return joint_vectors(vectors, self.item_features, self.ranker.value, self.kind_bonus.cpu().numpy())

    def _networks(self, embeddings: Sequence[Embeddings], popularity: Tensor, known: Flags) -> list[Network]:
        of_known = popularity.cpu().masked_fill(torch.from_numpy(~known), -1)
        shortlist = self._shortlist(of_known.to(self.popularity), known.sum())
        return [Network(own, shortlist) for own in embeddings]

    def _ranking(
        self,
        networks: Sequence[Network],
        counts: Counts | None,
        ranker: Ranker,
        popularity: Tensor,
        known: Flags,
    ) -> Ranking:
        spare, content = (0, self.catalogue_size + 1 - len(known)), None
        known, shares = np.pad(known, spare), np.pad(popularity.cpu().numpy(), spare)
        if self.uses_content and self.item_features:
            kept, trust = {} if self.kept is None else self.kept, column_trust(ranker, self.item_features)
            content = kept["content"] = Content(self.item_features, known, trust, kept.get("content"))
        leaders = np.sort(top_k(torch.from_numpy(shares[None]), FROM_NETWORK)[1][0].numpy())
        sources = Sources(networks, counts, content, known, int(known.sum()), shares, leaders)
        return Ranking(sources, ranker, self.window, not self.exclude_seen, self.repeats_unknown)

    def _shortlist(self, popularity: Tensor, size: int) -> Shortlist:
        """The items that the network scores for every query. The counts bring in others as they matter."""
        events = self.item_counts() if self.uses_counts and self.uses_shortlist else None
        if events is not None:
            size = min(size, max(MIN_SHORTLIST, 2 * int((events > FREQUENT_EVENTS - 0.5).sum())))
        return Shortlist.of(popularity, size)
