"""Runs two steps of an exported script's own trainer on a fake GPU, as rank 0 of a fake process
group."""

import json
import os
import runpy
import struct
import sys
from pathlib import Path

os.environ |= {
    "DS_ACCELERATOR": "cuda",
    "HF_HUB_OFFLINE": "1",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}

import accelerate.utils.launch
import datasets
import deepspeed
import torch
import transformers
import trl
from accelerate.commands import launch
from deepspeed.runtime.zero import partitioned_param_coordinator
from fake_gpu import FakeGpu, install_gpu
from gpu_kernels import install_kernels
from live_bytes import on_real_tensors
from tiny_inputs import save_rows, save_tokenizer, text_of
from torch.testing._internal.distributed.fake_pg import FakeStore

# These load on first use, which is slow and would happen in each job's process.
PRELOADED = trl.SFTTrainer, trl.DPOTrainer, transformers.AutoModelForCausalLM


def save_hollow_tensor(name, shape, path):
    """Its elements are a hole in the file, and are never read."""
    size = 2 * shape.numel()
    text = json.dumps({name: {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}}).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)


def save_hollow_checkpoint(config, folder):
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    config = transformers.AutoConfig.for_model(**config)
    config.save_pretrained(folder)
    save_tokenizer(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    files = {}
    # One file for all weights might be more than the kernel agrees to map.
    for name, tensor in model.state_dict().items():
        if name not in model.all_tied_weights_keys:
            files[name] = f"{name}.safetensors"
            save_hollow_tensor(name, tensor.shape, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def save_data(workload, folder):
    """Two steps of samples. Each ends in a token that TRL adds."""
    length = workload["seq_len"]
    if workload.get("mean_len") and workload["packing"]:
        length = workload["mean_len"]
    samples = 2 * workload["global_batch"] * -(-workload["seq_len"] // length)
    row = {"text": text_of(length - 1)}
    if workload.get("reference_model"):
        answer = " " + text_of(length - 2)
        row = {"prompt": "a", "chosen": answer, "rejected": answer}
    return save_rows(folder / "data.jsonl", [row] * samples)


def enter_launch(words, devices):
    """Gives this process the arguments and the environment that accelerate gives rank 0."""
    arguments = launch.launch_command_parser().parse_args(words)
    accelerate.utils.launch.is_port_in_use = lambda _: False

    def enter(_):
        ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(devices)}
        environment.update(os.environ, **ranks)

    environment = {}
    launch._run_torchrun = enter
    launch._run_subprocess = lambda _, variables, *__: environment.update(variables)
    launch.launch_command(arguments)
    os.environ.update(environment)
    sys.argv = [arguments.training_script, *arguments.training_script_args]
    if "WORLD_SIZE" in environment:
        torch.distributed.init_process_group("fake", rank=0, world_size=devices, store=FakeStore())
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
        deepspeed.init_distributed("fake", dist_init_required=False)
        partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None


class Phases(transformers.TrainerCallback):
    """The live bytes before training, and in each phase of the last step."""

    def __init__(self, gpu, trainer):
        self.gpu, self.bytes = gpu, {}
        trainer.add_callback(self)
        trainer.compute_loss = self.ending("forward", trainer.compute_loss)
        # DeepSpeed's update is part of accelerate's backward.
        torch.Tensor.backward = self.ending("backward", torch.Tensor.backward)
        trainer.training_step = self.ending("update", trainer.training_step)

    def end(self, phase):
        self.bytes[f"{phase}_peak"] = max(self.gpu.peak, self.bytes.get(f"{phase}_peak", 0))
        self.bytes[f"{phase}_end"] = self.gpu.live
        self.gpu.reset_peak()

    def ending(self, phase, function):
        def run(*args, **kwargs):
            result = function(*args, **kwargs)
            self.end(phase)
            return result

        return run

    def on_train_begin(self, *_, **__):
        self.loading_peak = self.gpu.peak

    def on_step_begin(self, *_, **__):
        self.bytes = {"start": self.gpu.live}
        self.gpu.reset_peak()

    def on_step_end(self, *_, **__):
        self.end("update")
        self.bytes |= {"peak": max(self.bytes.values()), "loading_peak": self.loading_peak}


def count_bytes(exported, make_gpu=FakeGpu):
    """The second step has the optimizer's state from its start."""
    folder = Path(exported.path).parent
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    save_hollow_checkpoint(exported.config, folder / "checkpoint")
    workload = json.loads((folder / "plan.json").read_text())["workload"]
    words, _ = exported.run_script("accelerate", DATA=save_data(workload, folder))
    words += ["--model", str(folder / "checkpoint"), "--output_dir", str(folder / "trained")]
    words += ["--max_steps", "2", "--save_strategy", "no", "--dataloader_pin_memory", "false"]
    gpu = make_gpu()
    install_gpu()
    install_kernels(gpu)
    enter_launch(words[1:], exported.devices)
    transformers.utils.import_utils.is_fake_tensor = lambda _: False
    transformers.core_model_loading._materialize_copy = lambda stored, device, dtype: torch.empty(
        stored.get_shape(), device=device, dtype=dtype or torch.bfloat16
    )
    loading = transformers.modeling_utils
    loading.load_state_dict = on_real_tensors(loading.load_state_dict)
    script = runpy.run_path(str(exported.path))
    with gpu.counting():
        trainer = script["make_trainer"]()
        phases = Phases(gpu, trainer)
        trainer.train()
    assert trainer.state.global_step == 2
    if not trainer.is_deepspeed_enabled:
        updated = {id(p) for group in trainer.optimizer.param_groups for p in group["params"]}
        assert updated == {id(p) for p in trainer.model.parameters() if p.requires_grad}
    return phases.bytes
