"""The private names of torch and Lightning that the package needs, and finding those that are missing.

What we replace is in the table of patches, and is not repeated here. A test fails for a private name in the source
that neither has.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fabric_pg._patches.table import Patch


def release_of(library: str) -> tuple[int, ...]:
    """(2, 17, 0) for '2.17.0a0+git1234'. Empty if the library is not imported, or its version has no number."""
    numbers = re.match(r"\d+(\.\d+)*", str(getattr(sys.modules.get(library), "__version__", "")))
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def _since_torch(*release: int) -> Callable[[], bool]:
    """By the version that the build has recorded, since overwriting `torch.__version__` adds no names."""
    return lambda: release_of("torch.version") >= release


def _has_nccl2() -> bool:
    """In its form of torch 2.16."""
    return dist.is_nccl_available() and _since_torch(2, 16)()


def _optional() -> bool:
    """For names that the code looks for, and can do without."""
    return False


class Names(NamedTuple):
    """Attributes of one module or class, with spaces between them. A class also stands for its instances."""

    holder: str
    attributes: str
    is_needed: Callable[[], bool] = lambda: True


_NATIVE = "torch._C._distributed_c10d"
_C10D = "torch.distributed.distributed_c10d"
_FABRIC = "lightning.fabric"
_TRAINER = "lightning.pytorch"
_LAUNCHER = "strategies.launchers.subprocess_script"

NAMES = (
    # Tensors, autograd, the dispatcher and the compiler.
    Names("torch", "_is_functional_tensor _utils._flatten_dense_tensors utils._pytree.tree_leaves"),
    Names("torch", "Tensor._is_zerotensor UntypedStorage._cdata _dynamo.eval_frame.skip_code"),
    Names("torch.autograd", "Variable._execution_engine.queue_callback forward_ad._current_level"),
    Names("torch.nn.Module", "_non_persistent_buffers_set"),
    Names("torch._inductor.codecache", "PyCodeCache.modules", _optional),
    Names("torch.autograd", "profiler._is_profiler_enabled"),
    Names("torch._C", "DisableTorchFunction _DisableAutocast _InferenceMode _is_torch_function_mode_enabled"),
    Names("torch._C", "_TorchDispatchModeKey.PROXY _get_dispatch_mode _len_torch_dispatch_stack _is_tracing"),
    Names("torch._C", "_current_autograd_node _current_graph_task_id _increment_version fork"),
    Names("torch._C", "_dynamo.eval_frame.set_eval_frame _functorch.is_functorch_wrapped_tensor"),
    Names("torch._C", "_dispatch_get_all_op_names _dispatch_keys _dispatch_keyset_full_after"),
    Names("torch._C", "_ExcludeDispatchKeyGuard _dispatch_tls_local_exclude_set"),
    Names("torch._C", "_cuda_getCurrentRawStream", torch.backends.cuda.is_built),
    Names("torch._C.DispatchKey", "BackendSelect CPU CUDA SparseCPU SparseCUDA"),
    Names("torch._C.DispatchKeySet", "highestPriorityTypeId raw_repr"),
    Names("torch.ops.c10d.allreduce_.default", "_handle.redispatch_boxed _schema"),
    Names("torch.ops._c10d_functional", "wait_tensor.default.redispatch"),
    # Process groups and their backends.
    Names(_C10D, "BackendConfig _get_default_store _update_default_pg"),
    Names(f"{_C10D}._world", "default_pg group_count pg_backend_config pg_coalesce_state pg_group_ranks pg_map"),
    Names(f"{_C10D}._world", "pg_names pg_to_tag tags_to_pg"),
    Names(f"{_C10D}._world", "comms pg_flight_recorder_hooks", _optional),
    Names("torch.distributed.utils", "_sync_module_states"),
    Names("torch.nn.Module", "_ddp_params_and_buffers_to_ignore", _optional),
    Names(_NATIVE, "_register_process_group _unregister_all_process_groups _unregister_process_group"),
    Names(_NATIVE, "AllreduceOptions _create_work_from_future Work.boxed Work.unbox"),
    Names(f"{_NATIVE}.ProcessGroup", "_device_types _get_backend _register_backend _set_default_backend"),
    Names(f"{_NATIVE}.ProcessGroup", "_end_coalescing _set_group_desc _set_group_name _start_coalescing unbox"),
    Names(f"{_NATIVE}.ProcessGroupGloo", "_get_sequence_number_for_group _set_default_timeout create_device options"),
    Names(f"{_NATIVE}.ProcessGroupGloo._Options", "_devices _threads _timeout"),
    Names(f"{_NATIVE}.ProcessGroupNCCL", "abort get_error", dist.is_nccl_available),
    Names(f"{_NATIVE}.ProcessGroupNCCL.Options", "_timeout global_ranks_in_group group_name", dist.is_nccl_available),
    Names(_NATIVE, "ProcessGroupNCCL.Options.lazy_init ProcessGroupNCCL2.comm_ptr", _has_nccl2),
    # FSDP 1.
    Names("torch.distributed.fsdp", "FullyShardedDataParallel._handle"),
    Names("torch.distributed.fsdp._common_utils", "HandleTrainingState.IDLE TrainingState.IDLE"),
    Names("torch.distributed.fsdp._flat_param.FlatParamHandle", "_prefetched _training_state reshard"),
    # For commits.
    Names(
        "torch.distributed.fsdp._flat_param.FlatParameter", "_local_shard _numels _params _shard_param_infos", _optional
    ),
    Names("torch.distributed", "_composable_state._module_state_mapping tensor.DTensor._local_tensor"),
    Names(
        "torch",
        "amp.GradScaler._per_optimizer_states utils.data.DataLoader._iterator nn.Module._buffers nn.Module._modules",
        _optional,
    ),
    Names("torch.nn.parallel", "DistributedDataParallel._remove_autograd_hooks"),
    Names("torch.nn.parallel.DistributedDataParallel", "_has_rebuilt_buckets"),
    Names(f"{_NATIVE}.Reducer", "_get_zeros_like_grad_buckets _rebuild_buckets"),
    Names(f"{_FABRIC}.wrappers", "_FabricDataLoader._dataloader _FabricDataLoader._num_iter_calls"),
    Names(f"{_FABRIC}.wrappers", "_FabricModule._forward_module _FabricOptimizer._optimizer"),
    Names(f"{_FABRIC}.utilities", "data._set_sampler_epoch distributed._DatasetSamplerWrapper._sampler"),
    Names(f"{_FABRIC}.loggers.CSVLogger", "_experiment _fs _version"),
    Names(f"{_TRAINER}.LightningModule", "_metric_attributes _param_requires_grad_state"),
    Names(
        f"{_TRAINER}.loops.fit_loop._FitLoop", "_combined_loader _data_fetcher _last_train_dl_reload_epoch _restarting"
    ),
    Names(f"{_TRAINER}.loops.training_epoch_loop._TrainingEpochLoop", "_is_training_done _results"),
    Names(f"{_TRAINER}.trainer.connectors.logger_connector.result._ResultMetric", "_defaults _forward_cache"),
    Names(_TRAINER, "callbacks.ModelCheckpoint._last_global_step_saved strategies.DDPStrategy._ddp_comm_state"),
    Names(_TRAINER, "loops.optimization.automatic._AutomaticOptimization._skip_backward"),
    Names(_TRAINER, "trainer.call._call_lightning_module_hook utilities.CombinedLoader._mode"),
    # For the first NaN, which is looked for only where that can be done.
    Names("torch", "_foreach_norm Tensor._values Tensor._version amp.GradScaler._scale", _optional),
    Names("torch.distributed.fsdp", "FullyShardedDataParallel._is_root", _optional),
    Names("torch.distributed.fsdp._flat_param.FlatParameter", "_fqns _is_padding_mask _numels_with_padding", _optional),
    Names("torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam", "_param_fqn", _optional),
    # Lightning.
    *(
        Names(f"{package}.{module}", attributes)
        for package in (_FABRIC, _TRAINER)
        for module, attributes in [
            ("strategies.launchers.multiprocessing", "_MultiProcessingLauncher"),
            ("strategies", "ModelParallelStrategy._tensor_parallel_size"),
            (_LAUNCHER, "_SubprocessScriptLauncher.procs"),
        ]
    ),
    Names(_FABRIC, f"fabric._do_nothing {_LAUNCHER}._ChildProcessObserver._child_processes"),
    Names(_TRAINER, "LightningModule._current_fx_name Trainer._active_loop trainer.call._interrupt"),
    Names(_TRAINER, "strategies.DDPStrategy._model_averaging_period", _optional),
    Names(_TRAINER, "loops.fit_loop._FitLoop._can_stop_early"),
    Names(f"{_TRAINER}.trainer.connectors", "logger_connector.result._ResultMetric._computed"),
    Names(f"{_TRAINER}.trainer.connectors", "signal_connector._SignalConnector.received_sigterm"),
    Names(f"{_TRAINER}.utilities.exceptions", "SIGTERMException _TunerExitException"),
)

_STRATEGIES = [f"{package}.strategies.DDPStrategy" for package in (_FABRIC, _TRAINER)]
# The modules and classes that the beginning of a patch's path stands for.
_HOLDERS = {
    "<connector module>": [f"{_FABRIC}.connector", f"{_TRAINER}.trainer.connectors.accelerator_connector"],
    "<DDP strategy module>": [f"{_TRAINER}.strategies.ddp"],
    "<launcher's observer thread>": [f"{_FABRIC}.{_LAUNCHER}._ChildProcessObserver"],
    "<module that uses it>": [f"{_FABRIC}.fabric", f"{_TRAINER}.trainer.connectors.data_connector"],
    "<checkpoint callback>": [f"{_TRAINER}.callbacks.ModelCheckpoint"],
    "<FSDP 1 module>": ["torch.distributed.fsdp._runtime_utils"],
    "<FSDP 2 module>": ["torch.distributed.fsdp._fully_shard._fsdp_param_group"],
    "<model-parallel strategy>": [f"{package}.strategies.ModelParallelStrategy" for package in (_FABRIC, _TRAINER)],
    "<wrappers module>": [f"{_FABRIC}.wrappers"],
    "<distributed module>": [f"{_FABRIC}.utilities.distributed"],
    "torch": ["torch"],
    "trainer._checkpoint_connector": [f"{_TRAINER}.trainer.connectors.checkpoint_connector._CheckpointConnector"],
    "<NCCL class>": [f"{_NATIVE}.ProcessGroupNCCL"],
    "<nccl2 class>": [f"{_NATIVE}.ProcessGroupNCCL2", f"{_NATIVE}.ProcessGroupNCCLLazy"],
    "<result module>": [f"{_TRAINER}.trainer.connectors.logger_connector.result"],
    "<strategy class>": _STRATEGIES,
    "<torch's native module>": [_NATIVE],
    "<Trainer package>": [_TRAINER],
    **{name: [f"{_NATIVE}.{name}"] for name in ("Backend", "ProcessGroup", "ProcessGroupGloo")},
    "dataloader": ["torch.utils.data.dataloader"],
    "distributed": ["torch.distributed"],
    "distributed_c10d": [_C10D],
    "fabric": [f"{_FABRIC}.Fabric"],
    "grad_scaler": ["torch.amp.grad_scaler"],
    "rank_zero": ["lightning_utilities.core.rank_zero"],
    "rank_zero_only": [f"{_FABRIC}.utilities.rank_zero.rank_zero_only"],
    "serialization": ["torch.serialization"],
    "sharded_grad_scaler": ["torch.distributed.fsdp.sharded_grad_scaler"],
    "strategy": _STRATEGIES,
    "strategy.cluster_environment": [f"{_FABRIC}.plugins.environments.ClusterEnvironment"],
    "strategy.precision_plugin": [f"{_TRAINER}.plugins.Precision"],
    "trainer": [f"{_TRAINER}.Trainer"],
    "trainer._data_connector": [f"{_TRAINER}.trainer.connectors.data_connector._DataConnector"],
    "trainer._logger_connector": [f"{_TRAINER}.trainer.connectors.logger_connector._LoggerConnector"],
    "trainer._signal_connector": [f"{_TRAINER}.trainer.connectors.signal_connector._SignalConnector"],
    "trainer.fit_loop": [f"{_TRAINER}.loops.fit_loop._FitLoop"],
    "trainer.fit_loop.epoch_loop": [f"{_TRAINER}.loops.training_epoch_loop._TrainingEpochLoop"],
}
# The patches that concern only one of their two holders.
_ONLY_IN = {
    **dict.fromkeys([Patch.FABRIC_CONNECTOR, Patch.ALL_REDUCE, Patch.SETUP_MODULE, Patch.BACKWARD], _FABRIC),
    **dict.fromkeys([Patch.TRAINER_CONNECTOR, Patch.REDUCE, Patch.SETUP_MODEL, Patch.PRECISION_BACKWARD], _TRAINER),
    **dict.fromkeys([Patch.ON_EXCEPTION, Patch.SETUP, Patch.DECISION, Patch.REMOVE_CHECKPOINT], _TRAINER),
    **dict.fromkeys([Patch.TRAINING_STEP, Patch.VALIDATION_STEP, Patch.OPTIMIZER_STATE], _TRAINER),
}
_NEEDED_IF: dict[Patch, Callable[[], bool]] = {
    Patch.SIGTERM_BROADCAST: lambda: release_of("lightning") >= (2, 5, 2),
    Patch.ADVANCE: lambda: release_of("lightning") < (2, 5, 2),
    Patch.NCCL2_CONSTRUCTOR: _has_nccl2,
    Patch.SIT_OUT_SPLIT: dist.is_nccl_available,
    **dict.fromkeys([Patch.NEXT_BATCH, Patch.WRITE_FILE, Patch.SCALE, Patch.SHARDED_SCALE], _optional),
    **dict.fromkeys([Patch.FSDP1_REDUCE, Patch.FSDP1_REDUCE_WHOLE, Patch.FSDP2_REDUCE], _optional),
    # An older torch may lack these, and with them that way to connect.
    **dict.fromkeys([Patch.SPLIT_BACKEND, Patch.SPLIT_GROUP], _since_torch(2, 16)),
}


def all_names() -> Iterator[tuple[str, bool]]:
    """Each full name, and whether it is needed with this build and version."""
    for names in NAMES:
        yield from ((f"{names.holder}.{attribute}", names.is_needed()) for attribute in names.attributes.split())
    for patch in Patch:
        if patch.library != "torchmetrics":
            is_needed = patch not in _NEEDED_IF or _NEEDED_IF[patch]()
            yield from ((name, is_needed) for name in _names_along(patch) if name.startswith(_ONLY_IN.get(patch, "")))


def _names_along(patch: Patch) -> Iterator[str]:
    path, holders = patch.root, _HOLDERS[patch.root]
    for step in patch.path.split(".")[1:]:
        path, names = f"{path}.{step}", [f"{holder}.{step}" for holder in holders]
        yield from names
        holders = _HOLDERS.get(path, names)


def find_missing() -> list[str]:
    """In the libraries that are imported. A missing module or class is named once, without its attributes."""
    names = (name for name, is_needed in all_names() if is_needed and name.partition(".")[0] in sys.modules)
    return sorted({missing for name in names if (missing := _missing_part(name))})


def _missing_part(name: str) -> str | None:
    path, *steps = name.split(".")
    found: Any = sys.modules[path]
    for step in steps:
        path = f"{path}.{step}"
        try:
            found = _attribute(found, step)
        except (AttributeError, ImportError):
            return path
    return None


def _attribute(holder: Any, name: str) -> Any:
    if hasattr(holder, name):
        return getattr(holder, name)
    if isinstance(holder, ModuleType):
        return importlib.import_module(f"{holder.__name__}.{name}")
    # Making a Trainer would have side effects. So an instance counts as having the names in its constructors' code.
    for base in getattr(holder, "__mro__", ()):
        if name in inspect.get_annotations(base):
            return None
        if inspect.isfunction(constructor := inspect.unwrap(base.__init__)) and name in constructor.__code__.co_names:
            return None
    raise AttributeError(name)
