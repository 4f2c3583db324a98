"""Bound metrics, against one process on all the data."""

import copy
import io
import pickle

import lightning as L
import pytest
import torch
import torchmetrics as tm
from harness import endings_of, error_of, exchanges, in_processes, isolated, on_ranks
from models import Model, new_trainer
from running import python
from torchmetrics import (
    audio,
    classification,
    clustering,
    image,
    nominal,
    regression,
    retrieval,
    segmentation,
    text,
    wrappers,
)

from fabric_pg import GroupClosedError, MismatchError, TorchCollective

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("either_transport")]

WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog"]


def sentence():
    return " ".join(WORDS[index] for index in torch.randint(len(WORDS), (6,)))


BATCHES = {
    "binary": lambda n: (torch.rand(n), torch.arange(n) % 2),
    "classes": lambda n: (torch.randn(n, 3).softmax(1), torch.randint(3, (n,))),
    "labels": lambda n: (torch.randint(3, (n,)), torch.randint(3, (n,))),
    "multilabel": lambda n: (torch.rand(n, 3), torch.randint(2, (n, 3))),
    "numbers": lambda n: (torch.rand(n), torch.rand(n)),
    "vectors": lambda n: (torch.rand(n, 3), torch.rand(n, 3)),
    "values": lambda n: (torch.rand(n),),
    "queries": lambda n: (torch.rand(n), torch.arange(n) % 2, torch.randint(3, (n,))),
    "images": lambda n: (torch.rand(n, 3, 16, 16), torch.rand(n, 3, 16, 16)),
    "masks": lambda n: (torch.randint(2, (n, 3, 4, 4)), torch.randint(2, (n, 3, 4, 4))),
    "sounds": lambda n: (torch.randn(n, 50), torch.randn(n, 50)),
    "sentences": lambda n: ([sentence() for _ in range(n)], [sentence() for _ in range(n)]),
    "references": lambda n: ([sentence() for _ in range(n)], [[sentence()] for _ in range(n)]),
    "tokens": lambda n: (torch.randn(n, 4, 5), torch.randint(5, (n, 4))),
}


class Homemade(tm.Metric):
    """The kinds of state that the library's own metrics lack."""

    full_state_update = True

    def __init__(self):
        super().__init__()
        self.add_state("offset", torch.tensor(10.0), "sum")
        self.add_state("grows", torch.tensor(0.0), "sum")
        self.add_state("large", torch.zeros(200, 200), "sum")
        self.add_state("becomes_large", torch.tensor(0.0), "sum")
        self.add_state("rows", torch.empty(0), "cat")
        self.add_state("product", torch.tensor(1.0), product)
        self.add_state("running", torch.tensor(0.0), "mean")
        self.add_state("ragged", [], None)

    def update(self, values):
        self.offset, self.grows, self.large = (
            self.offset + values.sum(),
            self.grows + values[:2],
            self.large + values[0],
        )
        self.becomes_large = self.becomes_large + values[0].expand(300, 300 if len(values) == 9 else 1)
        self.rows, self.product = torch.cat([self.rows, values]), self.product * values[0]
        self.running = self.running + (values.mean() - self.running) / self._update_count
        self.ragged.append((len(values), values))

    def compute(self):
        return {name: getattr(self, name) for name in self._defaults}


def product(stack):
    return stack.prod(0)


def four():
    kinds = (tm.Accuracy, tm.Precision, tm.Recall, tm.F1Score)
    return tm.MetricCollection([kind(task="multiclass", num_classes=3, average="macro") for kind in kinds])


SWEEP = {
    "binary": [
        classification.BinaryAccuracy,
        classification.BinaryAUROC,
        lambda: classification.BinaryAUROC(compute_on_cpu=True),
        lambda: classification.BinaryAveragePrecision(thresholds=5),
        classification.BinaryPrecisionRecallCurve,
        classification.BinaryCalibrationError,
        classification.BinaryMatthewsCorrCoef,
        lambda: classification.BinaryPrecision() * 2 + classification.BinaryRecall(),
    ],
    "classes": [
        four,
        lambda: tm.MetricCollection([four().clone("a/"), tm.AUROC("multiclass", num_classes=3)], prefix="b/"),
        lambda: tm.ConfusionMatrix("multiclass", num_classes=3),
        lambda: tm.CohenKappa("multiclass", num_classes=3),
        lambda: tm.HingeLoss("multiclass", num_classes=3),
        lambda: wrappers.ClasswiseWrapper(tm.Accuracy("multiclass", num_classes=3, average=None)),
    ],
    "multilabel": [
        lambda: tm.ExactMatch("multilabel", num_labels=3),
        lambda: classification.MultilabelRankingLoss(3),
        lambda: tm.JaccardIndex("multilabel", num_labels=3),
    ],
    "labels": [
        clustering.MutualInfoScore,
        clustering.AdjustedRandScore,
        lambda: nominal.CramersV(3),
        lambda: nominal.TheilsU(3),
    ],
    "numbers": [
        regression.MeanSquaredError,
        regression.R2Score,
        regression.PearsonCorrCoef,
        regression.ConcordanceCorrCoef,
        regression.SpearmanCorrCoef,
        regression.KendallRankCorrCoef,
        regression.ExplainedVariance,
    ],
    "vectors": [
        regression.CosineSimilarity,
        lambda: regression.KLDivergence(reduction="none"),
        lambda: regression.PearsonCorrCoef(3),
        lambda: wrappers.MultioutputWrapper(regression.MeanAbsoluteError(), 3),
    ],
    "values": [tm.SumMetric, tm.MeanMetric, tm.MaxMetric, tm.MinMetric, tm.CatMetric, Homemade],
    "queries": [retrieval.RetrievalMAP, retrieval.RetrievalMRR, retrieval.RetrievalNormalizedDCG],
    "images": [
        lambda: image.PeakSignalNoiseRatio(data_range=1.0),
        lambda: image.StructuralSimilarityIndexMeasure(data_range=1.0),
        image.SpectralAngleMapper,
        image.RelativeAverageSpectralError,
    ],
    "masks": [
        lambda: segmentation.MeanIoU(3),
        lambda: segmentation.DiceScore(3),
        lambda: classification.BinaryStatScores(multidim_average="samplewise"),
    ],
    "sounds": [audio.SignalNoiseRatio, audio.ScaleInvariantSignalDistortionRatio],
    "sentences": [text.WordErrorRate, text.CharErrorRate, lambda: text.EditDistance(reduction="none")],
    "references": [
        lambda: text.BLEUScore(2),
        lambda: text.CHRFScore(return_sentence_level_score=True),
        text.ExtendedEditDistance,
    ],
    "tokens": [text.Perplexity],
}


def batches(kind, sizes_by_rank):
    torch.manual_seed(0)
    return [[BATCHES[kind](size) for size in sizes] for sizes in sizes_by_rank]


def fed(metric, own, by_forward=False):
    for batch in own:
        (metric if by_forward else metric.update)(*batch)
    return metric


@pytest.mark.sample("shm-binary-one busy", "shm-classes-uneven", "tcp-numbers-uneven")
@pytest.mark.parametrize("sizes", [[[], [6, 9, 7], [8], [9]], [[7], [], []]], ids=["uneven", "one busy"])
@pytest.mark.parametrize("kind", SWEEP)
def test_the_sweep_equals_one_process(kind, sizes):
    data = batches(kind, sizes)

    def work(collective):
        for index, make in enumerate(SWEEP[kind]):
            expected = fed(make(), [batch for batches in data for batch in batches])
            expected.sync_on_compute = False
            for part in expected.modules():
                part._to_sync = False
            metric = fed(collective.bind_metric(make()), data[collective.rank], by_forward=index % 2)
            for _ in range(2):
                torch.testing.assert_close(
                    metric.compute(), expected.compute(), msg=lambda text, it=metric: f"{it}: {text}"
                )
        return len(SWEEP[kind])

    assert on_ranks(work, len(sizes)) == [len(SWEEP[kind])] * len(sizes)


def test_wrappers_that_compute_in_forward_keep_it_local():
    def work(collective):
        tracker = collective.bind_metric(wrappers.MetricTracker(tm.SumMetric(), maximize=True))
        tracker.increment()
        metrics = [
            wrappers.MinMaxMetric(tm.MaxMetric()),
            wrappers.Running(tm.SumMetric(), 2),
            wrappers.BootStrapper(tm.MinMetric(), 3, sampling_strategy="multinomial"),
        ]
        metrics = [tracker, *map(collective.bind_metric, metrics)]
        for metric in metrics:
            for _ in range(1 + 2 * collective.rank):
                metric(torch.tensor([1.0 + collective.rank]))
        total, extremes, running, sampled = (metric.compute() for metric in metrics)
        return total.item(), extremes["raw"].item(), running.item(), sampled["mean"].item()

    assert on_ranks(work, 2) == [(7, 2, 5, 1)] * 2


@pytest.mark.both_transports
def test_a_collection_makes_one_exchange_and_follows_new_data():
    first, second = batches("classes", [[9], [9]])

    def work(collective):
        metrics = collective.bind_metric(four())
        count = exchanges(collective, fed(metrics, first if collective.rank else []).compute)
        metrics.add_metrics({"late": tm.MatthewsCorrCoef("multiclass", num_classes=3)})
        results = fed(metrics, [] if collective.rank else second).compute()
        return count, results["MulticlassRecall"], results["late"]

    recall = fed(four(), first + second).compute()["MulticlassRecall"]
    late = fed(tm.MatthewsCorrCoef("multiclass", num_classes=3), second).compute()
    torch.testing.assert_close(on_ranks(work, 2), [(1, recall, late)] * 2)


def test_it_syncs_over_its_own_group_and_so_do_its_copies():
    def work(collective):
        metric = collective["tp"].bind_metric(tm.MetricCollection([tm.SumMetric()]))
        torch.save(metric, file := io.BytesIO())
        file.seek(0)
        copies = [metric, metric.clone(), pickle.loads(pickle.dumps(metric)), torch.load(file, weights_only=False)]
        totals = [fed(it, [[collective.rank]]).compute()["SumMetric"].item() for it in copies]
        return totals, copy.deepcopy(metric["SumMetric"]).compute().item()

    assert on_ranks(work, 4, mesh={"dp": 2, "tp": 2}) == [([total] * 4, total) for total in (1, 1, 5, 5)]


def test_torchmetrics_own_switches_keep_their_meaning():
    def work(collective):
        local, each_step, by_hand = (
            collective.bind_metric(tm.SumMetric(**options))
            for options in ({"sync_on_compute": False}, {"dist_sync_on_step": True}, {})
        )
        values = [local(1.0), local.compute(), each_step(1.0), each_step.compute(), by_hand(1.0)]
        with by_hand.sync_context():
            values.append(by_hand.sum_value)
        return [value.item() for value in (*values, by_hand.sum_value)]

    assert on_ranks(work, 2) == [[1, 1, 2, 2, 1, 2, 1]] * 2


def test_a_state_from_a_checkpoint_counts():
    def work(collective):
        metric = collective.bind_metric(tm.SumMetric())
        metric.persistent(True)
        metric.load_state_dict({"sum_value": torch.tensor(1.0 + collective.rank)})
        return metric.compute().item()

    assert on_ranks(work, 2) == [3, 3]


def test_compute_groups_that_match_by_chance_on_one_rank_are_a_mismatch():
    def work(collective):
        metrics = tm.MetricCollection({f"{it:.0%}": classification.BinaryAccuracy(it) for it in (0.5, 0.7)})
        fed(
            collective.bind_metric(metrics), [[torch.tensor([[0.6, 0.9][collective.rank]]), torch.tensor([1])]]
        ).compute()

    for ending in endings_of(work, 2):
        assert type(ending.error) is MismatchError
        assert "compute_groups=False" in str(ending.error)


def test_a_large_state_of_a_compute_group_is_reduced_once():
    def work(collective):
        kinds = (tm.ConfusionMatrix, tm.CohenKappa, tm.MatthewsCorrCoef)
        metrics = collective.bind_metric(tm.MetricCollection([kind("multiclass", num_classes=100) for kind in kinds]))
        return exchanges(collective, fed(metrics, [[torch.arange(9), torch.arange(9)]]).compute)

    assert on_ranks(work, 2) == [2, 2]


def test_in_a_job_without_a_collective_a_loaded_metric_syncs_as_an_unbound_one():
    (saved,) = on_ranks(lambda collective: pickle.dumps(collective.bind_metric(tm.SumMetric())), 1)

    def work(rank):
        torch.distributed.init_process_group("gloo")
        return fed(pickle.loads(saved), [[10.0**rank]]).compute().item()

    assert in_processes(work, 2) == [11, 11]


def test_different_metrics_are_a_mismatch():
    endings = endings_of(lambda it: it.bind_metric(tm.MaxMetric() if it.rank else tm.SumMetric()).compute(), 2)
    assert [type(ending.error) for ending in endings] == [MismatchError] * 2
    assert "MaxMetric(max_value)" in str(endings[0].error)


def test_where_no_job_runs_a_loaded_metric_computes_locally(tmp_path):
    def work(collective):
        metric = fed(collective.bind_metric(tm.SumMetric()), [[1.0]])
        (tmp_path / f"{collective.rank}.pickle").write_bytes(saved := pickle.dumps(metric))
        collective.teardown()
        return pickle.loads(saved).compute().item(), type(error_of(metric.compute)[0]), b"fabric_pg._" in saved

    assert on_ranks(work, 2) == [(1, GroupClosedError, False)] * 2
    program = "import pickle; print('total', pickle.load(open('1.pickle', 'rb')).compute().item())"
    assert "total 1.0" in python("-c", program, cwd=tmp_path)[1]


class Logs(Model):
    def __init__(self, group):
        super().__init__()
        self.total = group.bind_metric(tm.SumMetric())

    def test_step(self, batch):
        self.total.update(10**self.global_rank)
        self.log("total", self.total)
        for name, group in (("handle", self.trainer.collective["dp"]), ("name", "dp")):
            self.log(
                name, float(self.global_rank), sync_dist=True, sync_dist_group=group, batch_size=1 + self.global_rank
            )


def test_logging_in_a_trainer(tmp_path):
    def work(rank):
        plugin = TorchCollective(mesh={"dp": 2, "tp": 2})
        trainer = new_trainer(4, plugin=plugin)
        (logged,) = trainer.test(Logs(plugin["dp"]), verbose=False)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return logged

    means = [(101, 6 / 4), (1010, 14 / 6)] * 2
    expected = [pytest.approx({"total": total, "handle": mean, "name": mean}) for total, mean in means]
    assert in_processes(work, 4) == expected
    assert "state_dict" in torch.load(tmp_path / "last.ckpt", weights_only=True)


@isolated
def test_one_device():
    fabric = L.Fabric(accelerator="cpu", devices=1, plugins=[TorchCollective()])
    assert fed(fabric.collective.bind_metric(tm.SumMetric()), [[2.0]]).compute() == 2
    assert fabric.collective.stack(torch.ones(2)).shape == (1, 2)
