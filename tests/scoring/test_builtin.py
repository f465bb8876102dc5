import json

import pytest
from stage_runs import turn

from burnish.data.records import convert_record
from burnish.errors import SettingError, UserError
from burnish.scoring import builtin
from burnish.scoring.functions import Rollout
from burnish.scoring.scorer import Scorer
from burnish.scoring.settings import Reward

CALL = '{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}'
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def score(name, answer, solution=None, tokens=1, row=None, **args):
    row = row or {"prompt": [turn("user", "Well?")], "solution": solution}
    scorer = Scorer([Reward(name=name, args=args)], [row], None, 60, None)
    scorer.self_test(list)
    return scorer([Rollout(row, answer, [5] * tokens)])[0].total


@pytest.mark.parametrize(
    ("name", "answer", "solution", "expected"),
    [
        ("normalised_match", "The  EIFFEL tower!", "Eiffel Tower", 1),
        ("normalised_match", "1,000.", "1000", 1),
        ("normalised_match", "1.5", "15", 0),
        ("normalised_match", "-3", "3", 0),
        ("normalised_match", "1/2", "12", 0),
        ("normalised_match", "3-4", "34", 0),
        ("normalised_match", "1:30!", "1:30", 1),
        ("normalised_match", "", "A", 0),
        ("json_valid", " [1, 2] ", None, 1),
        ("json_valid", "Here: [1]", None, 0),
        ("think_format", "<think>hm</think>4", None, 1),
        ("think_format", "<think>hm", None, 0),
        ("math_match", "So 9 * 2 = 18.\n#### 18", "3 + 4 = <<3+4=7>>7, then\n#### 18", 1),
        ("math_match", r"So it is $\boxed{18}$, in 3 steps.", "7, then\n#### 18", 1),
        ("math_match", "#### 0.5", r"Halve 1: \boxed{\frac{1}{2}}", 1),
        ("math_match", r"\boxed{1000}", "#### 1,000", 1),
        ("math_match", "#### $18", "18", 1),
        ("math_match", "#### 18 dollars", 18, 1),
        ("math_match", "#### -3", "#### 3", 0),
        ("math_match", "#### Step 2\nAdd them: \\boxed{5}", "#### 5", 1),
        ("math_match", "18 is wrong.\n#### 17", "#### 18", 0),
        ("math_match", r"\boxed{18}? No, \boxed{17}", "#### 18", 0),
        ("math_match", r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", 1),
        ("math_match", "The answer is 18.", "#### 18", 1),
        ("math_match", r"\boxed{", "#### 18", 0),
        ("tool_call_match", f"Sure.\n<tool_call>\n{CALL}\n</tool_call>", f"[{CALL}]", 1),
        ("tool_call_match", '{"name": "weather", "parameters": {"days": 2.0, "city": "Oslo"}}', f"[{CALL}]", 1),
        (
            "tool_call_match",
            "<function=weather><parameter=city>\nOslo\n</parameter><parameter=days>2</parameter></function>",
            CALL,
            1,
        ),
        ("tool_call_match", CALL.replace("Oslo", "Rome"), CALL, 0),
        ("tool_call_match", CALL + CALL, CALL, 0),
        ("tool_call_match", f"<think>{CALL}</think>No.", CALL, 0),
    ],
)
def test_scores(name, answer, solution, expected):
    assert score(name, answer, solution) == expected


def test_calls_beside_text_in_a_demonstration_are_the_solution():
    answer = turn("assistant", "Let me look.") | {"tool_calls": [{"type": "function", "function": json.loads(CALL)}]}
    (row,) = convert_record({"messages": [turn("user", "Rain?"), answer]}, "prompts")
    assert [score("tool_call_match", text, row=row) for text in (CALL, "Let me look.")] == [1, 0]


def test_rewards_with_arguments(tmp_path):
    assert [score("regex", text, pattern=r"^\d+$") for text in ("12", "a12")] == [1, 0]
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    for schema in (SCHEMA, str(file)):
        assert [score("json_schema", text, schema=schema) for text in ('{"a": 1}', '{"a": "1"}', "{")] == [1, 0, 0]
    assert Reward(name="json_schema", args={"schema": "s.json"}).file_read == "s.json"
    assert [score("length_penalty", "", tokens=count, max_tokens=100) for count in (80, 90, 101)] == [0, -0.5, -1]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("regex", {"pattern": "("}),
        ("json_schema", {"schema": {"type": "thing"}}),
        ("length_penalty", {"max_tokens": 4, "ramp": 5}),
    ],
)
def test_wrong_arguments_are_refused_before_any_answer(name, args):
    with pytest.raises(SettingError, match=f"args do not suit {name}"):
        score(name, "", **args)
    with pytest.raises(ValueError, match=f"{name} needs `args.{next(iter(args))}`"):
        Reward(name=name)


def test_a_solution_without_a_result_is_an_error_and_no_zero():
    with pytest.raises(UserError, match="holds no result"):
        score("math_match", "4", "I do not know")


@pytest.mark.parametrize(
    ("name", "text", "solution", "score"),
    [
        ("exact_match", "<think>\nHm.\n</think>\n\nred", "red", 1),
        ("exact_match", "Hm.</think>red", "<think>Well.</think> red", 1),
        (
            "exact_match",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>red",
            "red",
            1,
        ),
        ("json_match", '[THINK]Hm.[/THINK]{"a": 1}', '{"a": 1}', 1),
        ("math_match", r"<think>Is it \boxed{8}?</think>The answer is 9.", "8", 0),
        ("math_match", r"<think>Is it \boxed{8}? Wait", "8", 0),
        ("math_match", r"<think>Hm.</think>9<think>Or \boxed{8}", "8", 0),
        ("math_match", r"<think>Is it \boxed{9}?</think>The answer is 8.", "8", 1),
        ("json_match", '{"tag": "</think>"}', '{"tag": "</think>"}', 1),
        ("exact_match", "Use <think> tags", "Use <think> tags", 1),
        ("tool_call_match", f"<tool_call>{CALL}</tool_call><tool_call>{{oops</tool_call>", CALL, 0),
        ("think_format", "Hm.\n</think>\nred", None, 1),
        ("think_format", "red<think>Hm.</think>", None, 0),
        ("tool_call_match", "<think>Nothing to call", "[]", 0),
    ],
)
def test_rewards_grade_the_reply_and_not_the_reasoning(name, text, solution, score):
    assert builtin.BUILTINS[name]([[{"role": "assistant", "content": text}]], solution=[solution]) == [score]


@pytest.mark.parametrize(("pattern", "score"), [(r"^\d$", 1), ("Hm|think|so", 0), ("^<think>.*</think>", 1)])
def test_a_pattern_sees_the_reasoning_only_if_it_names_its_tag(pattern, score):
    assert builtin.regex([[{"role": "assistant", "content": "<think>Hm.</think>9"}]], pattern=pattern) == [score]


@pytest.mark.parametrize(
    "text",
    [
        '[TOOL_CALLS]bus[ARGS]{"stop": "Mill"}',
        ' to=functions.bus<|channel|>commentary json<|message|>{"stop": "Mill"}',
        '<|channel|>commentary to=functions.bus <|constrain|>json<|message|>{"stop": "Mill"}',
        "<tool_call>bus<arg_key>stop</arg_key><arg_value>Mill</arg_value></tool_call>",
        '<|tool_call_begin|>functions.bus:0<|tool_call_argument_begin|>{"stop": "Mill"}<|tool_call_end|>',
        '<|tools_prefix|>[{"bus": {"stop": "Mill"}}]<|tools_suffix|>',
    ],
)
def test_tool_calls_are_read_in_a_models_own_form(text):
    wanted = [f'{{"name": "bus", "arguments": {{"stop": "{stop}"}}}}' for stop in ("Mill", "Quay")]
    assert builtin.tool_call_match([[{"role": "assistant", "content": text}]] * 2, wanted) == [1, 0]
