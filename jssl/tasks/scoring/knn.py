"""The k-NN protocol: cosine neighbours of the CLS token vote, for several k."""

import logging

import numpy as np

from jssl.errors import require
from jssl.evals import knn
from jssl.evals.sets import Labelled
from jssl.task import Evaluation, Metrics
from jssl.tasks.scoring import results
from jssl.tasks.scoring.base import StepFreeTask
from jssl.tasks.scoring.config import KnnConfig

logger = logging.getLogger(__name__)


class KnnTask(StepFreeTask[KnnConfig]):
    Config = KnnConfig

    def score(self, run: Evaluation, table: str, train: Labelled, val: Labelled) -> Metrics:
        settings, tries = self.config.knn, self.tries(train)
        bank, queries = self.encode(run, train.only(np.unique(np.concatenate(tries)))), self.encode(run, val)
        for encoded in bank, queries:
            knn.normalize(encoded.x_ND)
        ks, skipped = sorted({knn.NEIGHBOURS, *settings.ks}), int(settings.skip_first_nn)
        scores, rows = [], []
        for number, indices in enumerate(tries, 1):
            own = bank.only(indices)
            require(own.total > skipped, f"{train.key} leaves no image to vote. Name a larger set.")
            logger.info("Searching %s images for the neighbours of %s.", f"{own.total:,}", f"{queries.total:,}")
            scores.append(knn.score(run, own, queries, ks, settings.temperature, skipped))
            for k, score in zip(ks, scores[-1], strict=True):
                rows.append(
                    {"try": number, "k": k, "neighbours": min(k, own.total - skipped), **results.by_name(score)}
                )
        results.write_table(run, table, rows)
        percentages = dict(zip(ks, np.stack(scores, 1), strict=True))
        metrics = results.over_tries(percentages[knn.NEIGHBOURS], "knn_{}")
        for k in settings.ks:
            metrics |= results.over_tries(percentages[k], f"knn_k{k}_{{}}")
        unreadable = bank.unreadable + queries.unreadable
        return metrics | {"knn_val_images": queries.total} | ({"knn_unreadable": unreadable} if unreadable else {})
