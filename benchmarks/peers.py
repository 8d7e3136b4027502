"""Runs one workload on one trainer or sampler, in a process of its own, and prints a JSON line."""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from benchmarks import shapes, synthetic
from benchmarks.workloads import LEARNING_RATE, WORKLOADS, Workload, hash_reward, questions, scripted_lengths

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
CUDA_CONTEXT_BYTES = 0.8e9  # a process holds about this much outside torch's allocator

Steps = Iterator[dict[str, Any]]


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate(dtype: torch.dtype) -> float:
    """The best FLOP/s of a large product."""
    size, repeats = (8192, 10) if DEVICE.type == "cuda" else (2048, 2)
    a, b = torch.randn(2, size, size, device=DEVICE, dtype=dtype)
    rates = []
    for _ in range(5):
        start = now()
        for _ in range(repeats):
            torch.mm(a, b)
        rates.append(2 * size**3 * repeats / (now() - start))
    return max(rates)


def load_tokenizer(workload: Workload) -> Any:
    if workload.model in synthetic.SHAPES:
        return synthetic.make_tokenizer(synthetic.SHAPES[workload.model][1])
    return AutoTokenizer.from_pretrained(workload.model)


def load_model(workload: Workload, dtype: torch.dtype) -> Any:
    if workload.model in synthetic.SHAPES:
        return synthetic.make_model(workload.model, DEVICE, dtype)
    loader = AutoModelForImageTextToText if workload.text == "shapes" else AutoModelForCausalLM
    return loader.from_pretrained(workload.model, dtype=dtype)


def images(workload: Workload, count: int) -> list[list[Any]]:
    """For each prompt. No two are alike."""
    return [[row["image"]] for row in shapes.rows(count, seed=0)] if workload.text == "shapes" else [[]] * count


def make_trainer(
    workload: Workload, prompts: list[Any], tokenizer: Any, dtype: torch.dtype, lora_rank: int | None
) -> Any:
    """twogrpo with its default settings."""
    from twogrpo.config import TrainConfig
    from twogrpo.defaults import resolve
    from twogrpo.model import Chat, Lora
    from twogrpo.model.load import prepare_policy
    from twogrpo.rewards import Grader
    from twogrpo.trainer import Trainer
    from twogrpo.types import Problem

    settings: dict[str, Any] = {
        "group_size": workload.group_size,
        "prompts_per_step": workload.prompts,
        "max_new_tokens": workload.new_tokens,
        "lr": LEARNING_RATE,
    }
    rows = enumerate(zip(prompts, images(workload, len(prompts)), strict=True), 1)
    problems = [Problem(prompt, None, {}, "benchmark", row, images=tuple(own)) for row, (prompt, own) in rows]
    config = resolve(TrainConfig(model=workload.model, data="", **settings), problems, DEVICE.type == "cuda")
    lora = Lora(lora_rank, config.lora_alpha) if lora_rank else None
    policy = prepare_policy(load_model(workload, dtype if lora else torch.float32), DEVICE, dtype, lora)
    chat = Chat.load(workload.model) if policy.sees else Chat(tokenizer)
    trainer = Trainer(config, policy, chat, Grader([hash_reward]), problems)
    if workload.mean_length:
        trainer.sampler.sampler = _Scripted(trainer.sampler.sampler, workload)
    return trainer


class _Scripted:
    def __init__(self, sampler: Any, workload: Workload) -> None:
        self.sampler, self.workload = sampler, workload

    def generate(self, requests: Sequence[Any], sampling: Any) -> Any:
        lengths = scripted_lengths(self.workload, len(requests))
        scripted = [replace(request, limit=length) for request, length in zip(requests, lengths, strict=True)]
        return self.sampler.generate(scripted, replace(sampling, stop_tokens=frozenset()))


def run_twogrpo(workload: Workload, prompts: list[Any], tokenizer: Any, dtype: torch.dtype, options: Any) -> Steps:
    trainer = make_trainer(workload, prompts, tokenizer, dtype, options.lora_rank)
    model = trainer.policy.model
    head = model.get_output_embeddings().weight.numel()
    body = sum(p.numel() for p in trainer.policy.decoder.layers.parameters() if p.ndim == 2)
    for _ in range(options.steps):
        metrics, _ = trainer.step()
        # Products with weights only: attention and recomputed activations are not credited.
        flops = (4 if options.lora_rank else 6) * (body * metrics["learned_tokens"] + head * metrics["scored_tokens"])
        yield metrics | {"learn_flops": flops}


def run_trl(workload: Workload, prompts: list[Any], tokenizer: Any, dtype: torch.dtype, options: Any) -> Steps:
    """Its fastest settings: weights in the compute precision, no checkpointing, and one sampling batch."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    rollouts, steps = workload.prompts * workload.group_size, []
    marks: dict[str, float] = {}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        marks.update(sampled=now(), tokens=sum(map(len, completion_ids)))
        return hash_reward(completion_ids)

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks["start"] = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times = {"seconds": now() - marks["start"], "sample_seconds": marks["sampled"] - marks["start"]}
            steps.append(times | {"completion_tokens": marks["tokens"]})

    model, data = load_model(workload, dtype), {"prompt": prompts}
    if workload.text == "shapes":
        from twogrpo.model import Chat

        data["images"], ours = images(workload, len(prompts)), Chat.load(workload.model).images
        assert ours
        tokenizer = ours.processor  # so that both see the same pixels
        for part in (model.model.vision_model, model.model.connector):
            part.requires_grad_(options.trl_trains_tower)
    if workload.mean_length:
        _script_generate(model, scripted_lengths(workload, rollouts), tokenizer.eos_token_id)
    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output_dir=output,
            num_generations=workload.group_size,
            max_completion_length=workload.new_tokens,
            per_device_train_batch_size=options.trl_micro_batch,
            gradient_accumulation_steps=rollouts // options.trl_micro_batch,
            max_steps=options.steps,
            learning_rate=LEARNING_RATE,
            gradient_checkpointing=False,
            bf16=dtype == torch.bfloat16,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model, reward, config, Dataset.from_dict(data), processing_class=tokenizer, callbacks=[Clock()]
        ).train()
    yield from steps


def _script_generate(model: Any, lengths: list[int], stop: int) -> None:
    generate, ends = model.generate, torch.tensor(lengths, device=DEVICE)

    def scripted(**inputs: Any) -> Any:
        def stop_on_cue(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            logits[:, stop] = torch.where(ends == tokens.shape[1] + 1 - inputs["input_ids"].shape[1], 1e4, -1e4)
            return logits

        return generate(**inputs, logits_processor=[stop_on_cue])

    model.generate = scripted


def run_vllm(workload: Workload, prompts: list[Any], tokenizer: Any, dtype: torch.dtype, options: Any) -> Steps:
    """Sampling only, with the log-probabilities that training needs."""
    from vllm import LLM, SamplingParams

    engine = LLM(workload.model, dtype=str(dtype).removeprefix("torch."), max_model_len=1024, max_num_seqs=256)
    sampling = SamplingParams(n=workload.group_size, max_tokens=workload.new_tokens, logprobs=0, detokenize=False)
    for first in range(0, len(prompts), workload.prompts):
        engine.reset_prefix_cache()  # as after a weight update
        start = now()
        results = engine.chat(prompts[first : first + workload.prompts], sampling, use_tqdm=False)
        seconds, tokens = now() - start, sum(len(out.token_ids) for result in results for out in result.outputs)
        yield {"sample_seconds": seconds, "seconds": seconds, "completion_tokens": tokens}


PEERS = {"twogrpo": run_twogrpo, "trl": run_trl, "vllm": run_vllm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--gsm8k", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--prompts", type=int)
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--memory-gb", type=float, help="act as if the GPU had only this much")
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    parser.add_argument("--trl-trains-tower", action="store_true")
    options = parser.parse_args()
    workload, dtype = WORKLOADS[options.workload], getattr(torch, options.dtype)
    workload = replace(workload, model=options.model or workload.model, prompts=options.prompts or workload.prompts)
    if options.memory_gb:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, (options.memory_gb * 1e9 - CUDA_CONTEXT_BYTES) / total))

    tokenizer = load_tokenizer(workload)
    prompts = questions(workload, options.steps, tokenizer, options.gsm8k)
    start = now()
    steps = list(PEERS[options.peer](workload, prompts, tokenizer, dtype, options))
    setup = now() - start - sum(step["seconds"] for step in steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024.0  # in Linux's unit
    if DEVICE.type == "cuda":
        peak = torch.cuda.max_memory_reserved() + CUDA_CONTEXT_BYTES
        torch.cuda.empty_cache()
    if options.peer == "vllm":
        peak = 0  # unknown: its engine is another process
    rate = matmul_rate(dtype) if options.peer == "twogrpo" else None
    print(json.dumps({"steps": steps, "setup_seconds": setup, "peak_bytes": peak, "matmul_rate": rate}))


if __name__ == "__main__":
    main()
