import pytest
from tiny import make_budget, make_pair, make_tokenizer
from tokenizers import processors
from transformers import GenerationConfig

from twogrpo.config import EvalConfig
from twogrpo.model import Chat, StopStrings
from twogrpo.prompt_stream import Draw
from twogrpo.rewards import Grader
from twogrpo.rollouts import GroupSampler
from twogrpo.sampling import Sampling
from twogrpo.types import Problem, Rollout

QUESTION = [{"role": "user", "content": "hi"}]


def tokenizer_with_bos(template):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    special = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=special)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("template", [None, "{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"])
def test_exactly_one_bos(template):
    chat = Chat(tokenizer_with_bos(template))
    assert chat.decode(chat.encode(QUESTION), skip_special_tokens=False) == "<s>hi"


@pytest.mark.parametrize(
    ("messages", "use_template", "text"),
    [
        (QUESTION, True, "<|start|>uhi<|end|><|start|>a"),
        (QUESTION, False, "hi"),
        ([{"role": "user", "content": "<|start|>udone<|end|>"}], True, "<|start|>udone<|end|>"),
        ([*QUESTION, {"role": "assistant", "content": "So"}], True, "<|start|>uhi<|end|><|start|>aSo"),
    ],
)
def test_the_text_that_the_model_sees(messages, use_template, text):
    chat = Chat(make_tokenizer(), use_template)
    assert chat.decode(chat.encode(messages), skip_special_tokens=False) == text


def test_every_end_of_sequence_id_and_the_end_of_turn_stop():
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "<|pad|>"  # as in base models that ship a chat template
    assert Chat(tokenizer).stop_tokens(GenerationConfig(eos_token_id=[7, 8])) == {0, 2, 7, 8}


def test_rewards_see_the_thought_that_the_template_opened():
    from trl.rewards import think_format_reward

    chat = Chat(make_tokenizer())
    chat.tokenizer.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    problem = Problem(QUESTION, None, {}, "test", 1)
    with Grader([think_format_reward]) as grader:
        sampler = GroupSampler(
            make_pair("llama")[0], chat, grader, make_budget(), EvalConfig(model="", data="", max_new_tokens=50)
        )
        texts = ["Hm.</think>Four.<|end|>", "Hm, hm.<|end|>"]
        sampler.sampler.generate = lambda *_: enumerate(Rollout(chat.tokenizer.encode(t), [], "stop") for t in texts)
        (group,), _ = sampler.sample([Draw(problem, sampler.encode(problem), (0, 0, 0))], 2, Sampling())
    assert [rollout.reward for rollout in group.rollouts] == [1, 0]


@pytest.mark.parametrize(
    ("stop", "text", "seen"),
    [
        ("Question:", "42.\nQuestion: ", "42.\n"),
        ("\\n\\n", "42.\n\nSo", "42."),
        ("</answer>", "<answer>42</answer>.", "<answer>42</answer>"),
        ("\n```\n", "```python\npass\n```\n", "```python\npass\n```\n"),
    ],
)
def test_rewards_see_a_stop_string_only_if_it_closes_something(stop, text, seen):
    assert StopStrings(Chat(make_tokenizer()), [stop]).trim(text) == seen
