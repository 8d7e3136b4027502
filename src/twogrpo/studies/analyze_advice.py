"""From an analysis's figures to what to do. The thresholds are rules of thumb."""

from typing import Any

RESAMPLE_ABOVE = 0.75  # of pairs tied; the paper's runs without resampling have about 0.7
HOPELESS_ABOVE = 0.95  # resampling's 8 draws then fill less than 40% of a batch
WORTH_A_GROUP = 2 / 3  # of the pairs' noise; a larger group also sends more rollouts through the learner
FEW_PROMPTS = 30


def recommend(results: dict[str, Any]) -> dict[str, Any]:
    """`method` is a value for `train --method`, or None where training would have too little to learn from."""
    tied, rate = results["group_sizes"][0]["tied_share"]["overall"], results["success_rate"]["value"]
    reasons = [f"{rate:.1%} of the answers are right, and {tied['value']:.1%} of pairs tie, which teaches nothing."]
    sizes = results["gradients"]["group_sizes"] if results["gradients"] else []
    measured = [row for row in sizes[1:] if sizes[0]["noise"]["high"] and row["noise_against_pairs"]["high"]]
    quieter = [(row["group_size"], row["noise_against_pairs"]) for row in measured]
    quieter = [(size, noise) for size, noise in quieter if noise["high"] < 1 and noise["value"] <= WORTH_A_GROUP]
    method = None
    if tied["value"] > HOPELESS_ABOVE:
        verdict, headline = _hopeless(results)
    elif quieter:
        size, noise = quieter[0]
        verdict, method, headline = "larger_groups", str(size), f"Use groups of {size}, without resampling."
        reasons.append(f"For the same rollouts, their gradient has {noise['value']:.0%} of the noise of pairs.")
    elif tied["value"] > RESAMPLE_ABOVE:
        verdict, method, headline = "resample", "2+rs", "Use two rollouts a prompt, with resampling."
        reasons.append(f"A full batch of pairs that disagree takes {1 / (1 - tied['value']):.1f} times the prompts.")
    else:
        verdict, method, headline = "pairs", "2", "Two rollouts a prompt are enough, without resampling."

    if method and not quieter:
        reasons.append(
            "No larger group gives a clearly less noisy gradient for the same rollouts."
            if measured
            else "This rests on the ties alone: there were too few gradients to compare group sizes by their noise."
        )
    cut_off, unjudged = results["cut_off_share"], results["unjudged_share"]
    close = any(tied["low"] <= limit < tied["high"] for limit in (RESAMPLE_ABOVE, HOPELESS_ABOVE))
    cautions = {
        f"It is a close call: the tied share may be {tied['low']:.0%} to {tied['high']:.0%}. Raise --prompts.": close,
        f"With only {results['prompts']} prompts, the intervals are too narrow.": results["prompts"] < FEW_PROMPTS,
        f"{cut_off:.0%} of the answers hit the token limit: consider a higher --max-new-tokens.": cut_off > 0.25,
        f"No reward function could judge {unjudged:.0%} of the answers.": unjudged > 0.05,
        "No answer earned a reward of 1, so training would learn from partial rewards alone.": method and not rate,
    }
    reasons += [caution for caution, applies in cautions.items() if applies]
    return {"verdict": verdict, "method": method, "headline": headline, "reasons": reasons}


def _hopeless(results: dict[str, Any]) -> tuple[str, str]:
    rate = results["success_rate"]["value"]
    if rate > 0.9:
        return "too_easy", "This data is too easy for this model. Find harder problems."
    if rate < 0.1 and results["unjudged_share"] < 0.5:
        return (
            "too_hard",
            "This data is too hard for this model. Check the reward, then try easier data or a larger model.",
        )
    return "no_contrast", "A prompt's rollouts hardly ever differ in reward. Check the reward, or raise --temperature."
