"""The table of patches. A patch whose target is missing raises, and names it.

A path begins with the object that the caller passes, and ends with the attribute that is replaced. Patches on
instances last as long as the instance. The others say how long they last.
"""

import contextlib
import enum
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


class Patch(enum.Enum):
    """One attribute that we replace: its library, its path, and why."""

    # Lightning's classes and modules, for the life of the process.
    FABRIC_CONNECTOR = "lightning", "<connector module>._Connector.__init__", (
        "`plugins` refuses types that it does not know. On the class, from the first collective on. Without one in "
        "`plugins` it does nothing."
    )  # fmt: skip
    TRAINER_CONNECTOR = (
        "lightning",
        "<connector module>._AcceleratorConnector.__init__",
        "Lets a Trainer's `plugins` take a collective. On the class, like Fabric's.",
    )

    LAYER_SYNC = "lightning", "<Trainer package>.plugins.LayerSync.register", (
        "Called at import. LightningCLI checks `plugins` by its type hints, and this class takes virtual subclasses."
    )  # fmt: skip
    LOG_STEP = "lightning", "<result module>._ResultCollection.update_metrics", (
        "On the class, from the first run on several ranks on. Adds the key of `self.log` to what the check compares."
    )  # fmt: skip
    LOG_EPOCH = "lightning", "<result module>._ResultCollection._get_cache", (
        "The same at the end of an epoch. Also keeps the mean of the ranks' counts from being rounded down."
    )  # fmt: skip
    RANK_ZERO_LOG = "lightning", "rank_zero.log", "Put back at import: `lightning` takes it from `pytorch_lightning`."

    # One Fabric or Trainer and its strategy. `_lightning/attach.py` says which function replaces each.
    LAUNCH = "lightning", "fabric._wrap_with_setup", "Sees a launched function begin and end."
    RUN = "lightning", "trainer._run", "Sees `fit`, `test` and the like begin and end."
    ON_EXCEPTION = "lightning", "strategy.on_exception", "Sees exceptions that a Trainer raises before `_run`."
    SETUP_ENVIRONMENT = "lightning", "strategy.setup_environment", "Opens the job with the default process group."
    BARRIER = "lightning", "strategy.barrier", "Does nothing in the `on_exception` hooks of a failed job."
    BROADCAST = "lightning", "strategy.broadcast", "Returns on its source in the `on_exception` hooks of a failed job."
    DECISION = (
        "lightning",
        "strategy.reduce_boolean_decision",
        "Decides locally in the `on_exception` hooks of a failed job.",
    )
    ALL_GATHER = "lightning", "strategy.all_gather", "Raises the job's failure, and takes a named group."
    ALL_REDUCE = "lightning", "strategy.all_reduce", "Raises the job's failure, and takes a named group. For Fabric."
    REDUCE = "lightning", "strategy.reduce", "Raises the job's failure, and takes a named group. For a Trainer."
    SETUP_MODULE = "lightning", "strategy.setup_module", "Applies `data_parallel`, and compares the replicas."
    SETUP_MODEL = "lightning", "strategy._setup_model", "A Trainer's counterpart of `setup_module`."
    SETUP = "lightning", "strategy.setup", "Keeps evaluation from overwriting shards under `data_parallel`."
    BACKWARD = "lightning", "strategy.backward", "Notes its line, and on request confirms its gradients."
    PRECISION_BACKWARD = "lightning", "strategy.precision_plugin.backward", "A Trainer's counterpart of `backward`."
    OPTIMIZER_STEP = "lightning", "strategy.optimizer_step", "Counts it. On request, keeps an aborted call's data out."
    SAVE_CHECKPOINT = "lightning", "strategy.save_checkpoint", "Keeps an aborted NCCL call's data out of a file."
    REMOVE_CHECKPOINT = "lightning", "strategy.remove_checkpoint", "Keeps the old file if the new one was refused."
    TRAINING_STEP = "lightning", "strategy.training_step", "To save on an exception. Keeps a copy of the buffers."
    VALIDATION_STEP = "lightning", "strategy.validation_step", "To save on an exception. Its calls spare the weights."
    TRAINER_SAVE = "lightning", "trainer.save_checkpoint", "To save on an exception. Gathers no model that is in doubt."
    SAVE_ON_EXCEPTION = "lightning", "<checkpoint callback>.on_exception", (
        "Does nothing if the model is in doubt. It would point `last.ckpt` at a file that was never written."
    )  # fmt: skip
    LOOP_ITERATION = "lightning", "trainer._logger_connector._first_loop_iter", (
        "To save after a failure. `callback_metrics` then gives the last step's values, and syncs nothing."
    )  # fmt: skip
    RANK_ZERO_FIRST = "lightning", "fabric.rank_zero_first", "Swaps in a barrier that an abort can interrupt."
    PREPARE_DATA = "lightning", "trainer._data_connector.prepare_data", "Swaps in an interruptible barrier."
    PRINT = "lightning", "fabric.print", "Local rank 0, which prints, may be lost in a recovery."

    # A Trainer's SIGTERM, in `_lightning/sigterm.py`.
    REGISTER_SIGNALS = "lightning", "trainer._signal_connector.register_signal_handlers", (
        "Starts the stop agreement, and keeps `stop_signals` ahead of Lightning's handlers."
    )  # fmt: skip
    HAS_HANDLER = "lightning", "trainer._signal_connector._has_already_handler", (
        "Lightning would leave out its SLURM requeueing because of our handler."
    )  # fmt: skip
    SIGTERM_NOTIFIER = "lightning", "trainer._signal_connector._sigterm_notifier_fn", (
        "Lightning's broadcasts from the signal handler, and hangs when all ranks get the signal."
    )  # fmt: skip
    SIGTERM_BROADCAST = "lightning", "trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor", (
        "From 2.5.2 on. The broadcast before each step becomes a CPU barrier that no other call can match."
    )  # fmt: skip
    ADVANCE = "lightning", "trainer.fit_loop.epoch_loop.advance", "Before 2.5.2. Stops all ranks before the same step."
    EPOCH_END = "lightning", "trainer.fit_loop.on_advance_end", "Stops all ranks at the end of the same epoch."

    # A Trainer's progress, in `_lightning/progress.py`.
    EPOCH = "lightning", "trainer.fit_loop.advance", "Compares the replicas at the end of each epoch."
    BEFORE_FETCH = "lightning", "trainer.fit_loop.epoch_loop._on_before_fetch", "Times the wait for a batch."
    AFTER_FETCH = "lightning", "trainer.fit_loop.epoch_loop._on_after_fetch", "The end of that wait."

    # During a fit with `max_restarts`, in `_lightning/restarting_fit.py`.
    ATTEMPT = "lightning", "trainer._data_connector.prepare_data", "Chooses what to restart from, before any hook runs."
    RESTORE_MODULES = "lightning", "trainer._checkpoint_connector._restore_modules_and_callbacks", (
        "Loads the commit or the newest checkpoint, where Lightning would load `ckpt_path`."
    )  # fmt: skip
    RUN_STAGE = "lightning", "trainer._run_stage", "Recovers, and runs the training loop again."
    SANITY_CHECK = "lightning", "trainer._run_sanity_check", "Left out after a restart."
    FIT_LOOP = "lightning", "trainer.fit_loop.run", "Tells the training from the trials of a tuner."
    TRAIN_START = "lightning", "trainer.fit_loop.on_run_start", "Its hooks are left out if the loop simply goes on."
    EPOCH_START = "lightning", "trainer.fit_loop.on_advance_start", "The same for the epoch that goes on."
    FIRST_BATCH = (
        "lightning",
        "trainer.fit_loop.epoch_loop.on_run_start",
        "Restores or commits before an epoch's batches.",
    )
    BATCH_END = "lightning", "trainer.fit_loop.epoch_loop.on_advance_end", "Commits between two batches."
    PROCESS_LOADER = "lightning", "strategy.process_dataloader", "Deals the same global batches over fewer ranks."
    MODULE_STATE = "lightning", "trainer._checkpoint_connector._get_lightning_module_state_dict", (
        "During a commit, which gathers no shards."
    )  # fmt: skip
    OPTIMIZER_STATE = "lightning", "strategy.optimizer_state", "The same for the optimizers."
    LOADED_CHECKPOINT = "lightning", "trainer._checkpoint_connector._loaded_checkpoint", (
        "During a restore, for the hooks that load a checkpoint."
    )  # fmt: skip

    # For the position of a loader, in `_lightning/*loaders.py`. On the classes, from the first run on.
    LOADER_ITERATION = "lightning", "<wrappers module>._FabricDataLoader.__iter__", (
        "Counts the batches, and goes on from a restored position."
    )  # fmt: skip
    SAMPLER_ORDER = "lightning", "<distributed module>._DatasetSamplerWrapper.reset", (
        "Notes the generators from which a sampler draws its order, to draw the same again."
    )  # fmt: skip
    TENSOR_BACKWARD = "torch", "torch.Tensor.backward", (
        "From the first batch on that does not divide evenly among the ranks that are left. Weights its loss."
    )  # fmt: skip

    # Launch, `data_parallel` and recovery.
    OBSERVER = (
        "lightning",
        "<launcher's observer thread>._run",
        "The `ddp` launcher would kill all ranks in the middle of their clean-up.",
    )
    GLOBAL_RANK = "lightning", "strategy.cluster_environment.global_rank", (
        "After a recovery. Under SLURM and torchrun the setter does nothing."
    )  # fmt: skip
    WORLD_SIZE = "lightning", "strategy.cluster_environment.world_size", "After a recovery, there may be fewer ranks."
    VALIDATE_SETTINGS = "lightning", "strategy.cluster_environment.validate_settings", (
        "After a recovery, there are fewer ranks than devices."
    )  # fmt: skip
    RANK_ZERO_ONLY = "lightning", "rank_zero_only.rank", "After a recovery, another process may be rank 0."
    SAMPLER_ARGUMENTS = "lightning", "<strategy class>.distributed_sampler_kwargs", (
        "Shards by `data_parallel` or by the survivors. On the class, because it is a property, for as long as a "
        "strategy needs it. Other instances get the original's value."
    )  # fmt: skip
    DATA_PARALLEL_SIZE = "lightning", "<model-parallel strategy>._data_parallel_size", (
        "After a recovery, the mesh may have fewer rows."
    )  # fmt: skip
    DEVICE_MESH = "lightning", "<model-parallel strategy>._device_mesh", "After a Fabric's recovery, a new one."
    DDP_ARGUMENTS = "lightning", "strategy._ddp_kwargs", "During set-up. Adds the process group of `data_parallel`."
    SYNC_MODULE_STATES = (
        "lightning",
        "<DDP strategy module>._sync_module_states",
        "During `setup`. Broadcasts along `data_parallel`.",
    )
    INFINITE_BARRIER = (
        "lightning",
        "<module that uses it>._InfiniteBarrier",
        "During `rank_zero_first` and `prepare_data`.",
    )

    RENDEZVOUS = "torch", "distributed_c10d.rendezvous", (
        "During Lightning's `setup_environment`. Starts the heartbeat before any backend connects."
    )  # fmt: skip
    INIT_PROCESS_GROUP = "torch", "distributed.init_process_group", (
        "During Lightning's `setup_environment`. A spare waits in it, and the other ranks get a smaller world."
    )  # fmt: skip
    GLOO_CONSTRUCTOR = "torch", "ProcessGroupGloo.__init__", (
        "On the class, while a collective owns the default group. torch ignores a Gloo group's options, so "
        "this is the only way to choose its address."
    )  # fmt: skip

    # While a collective answers for the NCCL groups of the process. `_c10d/nccl_connect.py` has the replacements.
    EAGER_CONNECT = "torch", "Backend.eager_connect_single_device", "Connects on a thread that can be given up."
    SPLIT_BACKEND = "torch", "Backend.split", "The same for `new_group` in `nccl2`."
    NCCL2_CONSTRUCTOR = "torch", "<nccl2 class>.__init__", "The same for a backend that is given its device."
    SPLIT_GROUP = "torch", "ProcessGroup.split_group", "The same for `split_group`, once all members have come."
    SIT_OUT_SPLIT = "torch", "<NCCL class>.perform_nocolor_split", "Waits with the GIL only once all ranks have come."
    BATCH_MESSAGES = "torch", "distributed.batch_isend_irecv", "A group's first batch connects on a thread."
    OPEN_FILE = "torch", "serialization._open_zipfile_writer", (
        "From the first run on GPUs on. `torch.save` writes no data of an aborted NCCL call."
    )  # fmt: skip

    # While a job of several ranks is open. `_insight/probes.py` has the replacements, and does without any that fails.
    NEXT_BATCH = (
        "torch",
        "dataloader._BaseDataLoaderIter.__next__",
        "Times the wait for a batch, and sees an epoch end.",
    )
    WRITE_FILE = "torch", "serialization._save", "Times `torch.save`, which makes no rank a straggler."
    SCALE = "torch", "grad_scaler.GradScaler.scale", "The overflows that a gradient scaler provokes are no first NaN."
    SHARDED_SCALE = "torch", "sharded_grad_scaler.ShardedGradScaler.scale", "The same for FSDP's scaler."
    FSDP1_REDUCE = "torch", "<FSDP 1 module>._reduce_grad", "Looks for a NaN before the reduction spreads it."
    FSDP1_REDUCE_WHOLE = "torch", "<FSDP 1 module>._reduce_grad_no_shard", "The same for a model that is not sharded."
    FSDP2_REDUCE = "torch", "<FSDP 2 module>.foreach_reduce", "The same for FSDP 2."

    ALLREDUCE = "torch", "<torch's native module>.ProcessGroup.allreduce", (
        "On the class, with the door. A blocking call on one plain tensor goes to the door without the dispatcher."
    )  # fmt: skip
    WORK_WAIT = "torch", "<torch's native module>.Work.wait", (
        "On the class, with the door. A wait for a call that we make can be interrupted, and raises the job's failure."
    )  # fmt: skip
    WORK_FUTURE = "torch", "<torch's native module>.Work.get_future", (
        "On the class, with the door. Its callbacks run on a thread of their own."
    )  # fmt: skip

    METRIC_SYNC_DIST = "torchmetrics", "Metric._sync_dist", (
        "On the class, from the first run on several ranks on. Adds the metric to what the check compares."
    )  # fmt: skip

    # One bound metric, in `_metrics/binding.py`.
    METRIC_SYNC = "torchmetrics", "metric.sync", "`dist_sync_fn` runs once for each tensor, so uneven states hang."
    METRIC_FORWARD = "torchmetrics", "metric.forward", "Keeps a wrapper's value for one batch local."
    METRIC_CACHE = "torchmetrics", "metric.compute_with_cache", "A cached value would leave the other ranks waiting."
    COLLECTION_COMPUTE = "torchmetrics", "collection.compute", "Fetches the states of all its metrics in one call."

    def __init__(self, library: str, path: str, reason: str) -> None:
        self.library, self.path, self.reason = library, path, reason
        self.root, *self._steps, self.attribute = path.split(".")

    def target(self, root: Any) -> Any:
        """The object whose attribute is replaced."""
        target = look_up(self.library, root, *self._steps)
        # `hasattr` would run a property.
        if not hasattr(type(target), self.attribute):
            look_up(self.library, target, self.attribute)
        return target

    def install(self, root: Any, replacement: Any) -> None:
        setattr(self.target(root), self.attribute, replacement)

    @contextlib.contextmanager
    def installed(self, root: Any, replacement: Any) -> Iterator[None]:
        target = self.target(root)
        original = vars(target).get(self.attribute)
        setattr(target, self.attribute, replacement)
        try:
            yield
        finally:
            if original is None:
                delattr(target, self.attribute)
            else:
                setattr(target, self.attribute, original)


def look_up(library: str, root: Any, *names: str) -> Any:
    """Follow private attributes of another library. Raises `RuntimeError` if this version of it lacks one."""
    for name in names:
        if not hasattr(root, name):
            owner = root.__name__ if isinstance(root, type | ModuleType) else type(root).__name__
            raise unsupported(library, f"{owner}.{name}")
        root = getattr(root, name)
    return root


def unsupported(library: str, missing: str) -> RuntimeError:
    version = getattr(sys.modules.get(library), "__version__", "")
    return RuntimeError(
        f"fabric_pg cannot attach to {library} {version}, which has no `{missing}`. "
        f"Upgrade fabric-pg, or install a version of {library} that it supports."
    )
