"""Mean@N and Pass@K, with standard errors over the problems."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from twogrpo import ranks
from twogrpo.budget import plan_budget
from twogrpo.config import EvalConfig
from twogrpo.errors import UnusableRow
from twogrpo.hardware import choose_device, choose_dtype
from twogrpo.memory import check_fits
from twogrpo.model import load_policy
from twogrpo.problems import fingerprint
from twogrpo.prompt_stream import EVALUATION, ROWS_TO_NAME, Draw
from twogrpo.rewards import Grader, literal_answer, normalize_label
from twogrpo.rewards.literal import LITERAL
from twogrpo.rollouts import GroupSampler, load_chat
from twogrpo.runs.display import Display
from twogrpo.runs.folder import RunFolder
from twogrpo.sampling import Sampling
from twogrpo.types import FULL_REWARD, Group, Problem

log = logging.getLogger("twogrpo")

GREEDY = Sampling(temperature=0)
MOST_LABELS = 50  # beyond this, answers are not classes


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The unbiased estimate of the chance that at least one of k samples is right."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _standard_error(values: list[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def evaluate(
    sampler: GroupSampler, problems: Sequence[Problem], config: EvalConfig
) -> tuple[dict[str, Any], list[Group]]:
    """A row that cannot be used, or a completion that no reward could judge, counts as wrong."""
    draws, samples, left_out = [], config.samples, 0
    for number, problem in enumerate(problems):
        try:
            draws.append(Draw(problem, sampler.encode(problem), (config.seed, EVALUATION, number)))
        except UnusableRow as error:
            left_out += 1
            if left_out <= ROWS_TO_NAME:
                log.warning("%s. It counts as wrong.", error)
    if left_out > ROWS_TO_NAME:
        log.warning("%s: %d rows in all cannot be used, and count as wrong.", problems[0].source, left_out)
    sampling = Sampling(temperature=config.temperature, top_k=config.top_k, top_p=config.top_p)
    groups, _ = sampler.sample(draws, samples, sampling)

    rewards = [[rollout.reward or 0.0 for rollout in group.rollouts] for group in groups] + [[0.0] * samples] * left_out
    means = [fmean(group) for group in rewards]
    right = [sum(reward >= FULL_REWARD for reward in group) for group in rewards]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    passes = {str(k): [pass_at_k(samples, count, k) for count in right] for k in ks}
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    scores = {
        "mean": fmean(means),
        "stderr": _standard_error(means),
        "pass_at_k": {k: fmean(values) for k, values in passes.items()},
        "pass_at_k_stderr": {k: _standard_error(values) for k, values in passes.items()},
        "problems": len(problems),
        "samples": samples,
        "left_out": left_out,
        "mean_tokens": sum(len(rollout.tokens) for rollout in rollouts) / max(1, len(rollouts)),
        "cut_off_share": sum(rollout.finish == "length" for rollout in rollouts) / max(1, len(rollouts)),
    }
    if all(literal_answer(problem, config.reward) for problem in problems):
        name = "exact" if "exact" in (*config.reward, problems[0].reward) else "json"
        is_greedy = config.temperature == 0
        scores |= _label_scores(name, problems, groups if is_greedy else sampler.sample(draws, 1, GREEDY)[0])
    return scores, groups


def _label_scores(reward: str, problems: Sequence[Problem], greedy: list[Group]) -> dict[str, Any]:
    """Greedy accuracy under that reward alone, by label too, beside that of always giving the commonest label."""
    earned = {id(group.problem): group.rollouts[0].scores[reward] or 0.0 for group in greedy}
    by_label: defaultdict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        by_label[normalize_label(problem.answer or "")].append(problem)
    labels = {str(own[0].answer): own for own in sorted(by_label.values(), key=len, reverse=True)}

    def accuracy(own: Sequence[Problem]) -> float:
        return fmean(earned.get(id(problem), 0.0) for problem in own)

    commonest = next(iter(labels))
    guessed = fmean(LITERAL[reward].score(problem.answer or "", commonest) or 0.0 for problem in problems)
    scores: dict[str, Any] = {"greedy": accuracy(problems), "commonest": {"label": commonest, "share": guessed}}
    if len(labels) <= MOST_LABELS:
        scores["labels"] = {label: {"problems": len(own), "accuracy": accuracy(own)} for label, own in labels.items()}
    return scores


def run_evaluation(
    config: EvalConfig, grader: Grader, held_out: dict[str, list[Problem]], folder: RunFolder | None
) -> list[dict[str, Any]]:
    device = choose_device(config.device)
    chat = load_chat(config, *held_out.values())
    ranks.check_same(list(map(fingerprint, held_out.values())), "data")
    check_fits(config, device, dtype := choose_dtype(config.dtype, device))
    policy = load_policy(config.model, device, dtype, train=False, trusted=config.trust_remote_code)
    budget = plan_budget(policy, config)
    sampler = GroupSampler(policy, chat, grader, budget, config)
    if folder:
        folder.clear()
    lines = []
    with Display() as display:
        sampler.on_progress = display.sampling
        for name, problems in held_out.items():
            display.evaluating(name)
            scores, groups = evaluate(sampler, problems, config)
            lines.append({"step": 0, "data": name, **scores})
            if folder:
                folder.log_evaluation(lines[-1], groups)
    return lines
