"""What retrieval and places share: the model gives descriptors, and queries search a database."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from ..data.examples import Example, Examples
from ..data.inputs import Inputs
from ..data.patches import describe
from ..models.model import Model
from .recall import Recall, Relevance, measure_recall, queries_and_database
from .reranking import Reranker
from .score import Score
from .task import NotFiniteError, Task, without_copies

FEWEST_QUERIES = 4
WIDEST_WHITENING = 1024
# (rows to fit on, rows to run on) -> the outputs for the latter
Refit = Callable[[list[int], list[int]], Tensor]
# The rows to fit on, the rows to score, and the latter as examples with their roles.
Search = tuple[list[int], list[int], Examples]


class Descriptors(Task):
    """A model that gives one vector a photo. By itself, this is the task of data with no labels."""

    def for_data(self, examples: Examples) -> Self:
        return self

    def for_model(self, model: Model) -> Self:
        return self

    @property
    def class_names(self) -> None:
        return None

    def adapt(self, model: Model) -> None:
        if model.output_kind == "scores":
            model.reset_classifier(0)

    def targets(self, examples: Sequence[Example]) -> Tensor:
        return torch.zeros(len(examples), dtype=torch.long)

    def to_label(self, outputs: Tensor, examples: Sequence[Example]) -> list[dict[str, Any]]:
        return [example.record() for example in examples]


class Matching(Descriptors):
    ranks: Sequence[int] = (1, 5, 10)
    rerank = 0  # how many of the first matches `evaluate` orders again
    watched = "recall@1"

    def relevance(self, examples: Sequence[Example], brief: bool = False) -> Relevance:
        """Say what each query should find. With `brief`, ask for no whole ranking."""
        raise NotImplementedError

    def searches(self, examples: Examples) -> Iterator[Search]:
        """Yield the searches that take the place of folds."""
        raise NotImplementedError

    def score(self, outputs: Tensor, examples: Sequence[Example]) -> Recall:
        return measure_recall(outputs, examples, self.relevance(examples), self.ranks)

    def evaluate(self, model: Model, inputs: Inputs) -> tuple[Tensor, Score]:
        reranker = None
        if self.rerank:
            _, database = queries_and_database(inputs.examples)
            descriptors, patches, _ = describe(inputs, None, database)
            reranker = Reranker(self.rerank, patches, patches, inputs)
        else:
            descriptors = inputs.outputs(model, embed=True).values
        if len(broken := descriptors.isfinite().all(1).logical_not().nonzero()):
            raise NotFiniteError(
                f"the descriptor of {inputs.examples[int(broken[0])].path} is not finite"
            )
        examples = inputs.grouped(self.training).examples
        whole = self.relevance(examples)

        def score(relevance: Relevance) -> Recall:
            return measure_recall(descriptors, examples, relevance, self.ranks, reranker)

        def new(rows: Sequence[int]) -> list[int]:
            return [row for row in rows if not examples[row].copy_of]

        fresh = replace(whole, queries=new(whole.queries), left_out=new(whole.left_out))
        return descriptors, without_copies(score(whole), lambda: score(fresh))

    def measurable(self, examples: Examples) -> Tensor:
        """Return all True, or raise if a search of blank descriptors finds too few matches."""
        self.cross_validate(lambda _, rows: torch.zeros(len(rows), 1), examples)
        return torch.ones(len(examples), dtype=torch.bool)

    def cross_validate_gram(self, gram: Tensor, examples: Examples) -> Score:
        # Any vectors with these dot products rank alike, and these are at most n wide.
        vectors = torch.linalg.cholesky(gram.double() + 1e-4 * torch.eye(len(gram))).float()
        return self.cross_validate(lambda _, rows: vectors[rows], examples)

    def cross_validate(self, refit: Refit, examples: Examples) -> Score:
        """Join the searches' queries that have a match. The loss is 1 − MAP@R."""
        queries, losses, right = [], [], []
        for fitted, rows, scored in self.searches(examples):
            relevance = self.relevance(scored, brief=True)
            found = measure_recall(refit(fitted, rows), scored, relevance, (1,))
            answerable = relevance.positives.nonzero()[:, 0]
            queries += [found.examples[row] for row in answerable.tolist()]
            losses.append(found.losses[answerable])
            right.append(found.correct[answerable, 0])
        if len(queries) < FEWEST_QUERIES:
            raise ValueError(
                "too few of the photos that may be fitted on have a match among the others, so "
                'heads cannot be told apart; name one, as in "resnet18(stage=layer3)+netvlad"'
            )
        return Score("recall@1", queries, torch.cat(losses), torch.cat(right))

    def whitenings(self, width: int, rows: int) -> list[str]:
        """Return blocks for the search to try after a vector of `width`, fitted on `rows`."""
        # PCA is capped at 90% of the rows, since duplicates lower the rank. Full whitening did much
        # harm on small databases, so it gets half of its power.
        rank = min(width, WIDEST_WHITENING, max(1, rows * 9 // 10))
        return [f"whiten(dim={rank},power=0.25,shrinkage=0.1)"]

    def who_searches(self, examples: Examples) -> str:
        roles = examples.split(examples.splits[-1]).has_roles
        return "queries search the database" if roles else "each searches all the others"
