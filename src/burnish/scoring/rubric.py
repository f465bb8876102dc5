"""Score a completion by a rubric: a judge says of each criterion whether the completion meets it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from burnish.scoring.builtin import solution_text
from burnish.scoring.functions import Rollout
from burnish.scoring.judges import transcript
from burnish.scoring.responses import Response
from burnish.scoring.settings import Reward

YES, NO = "Yes", "No"
# Returns, for each question, how sure the judge is that the answer is yes, from 0 to 1. None is no verdict.
Grade = Callable[[list[str]], list[float | None]]

# The criterion comes last, so that the questions about one completion share all that comes before it.
# Verdicts are cached by this text, so changing it has every completion graded again.
_QUESTION = """Grade an answer to this conversation.

<conversation>
{conversation}
</conversation>
{reference}
<answer>
{answer}
</answer>

Criterion: {criterion}

Does the answer meet this criterion? Reply with only Yes or No."""
_REFERENCE = "\n<reference_answer>\n{}\n</reference_answer>\n"
# A first "no" must stand apart or start a clause: "No errors, so it is met" and "No-one could fault it" say yes.
_VERDICT = re.compile(
    r"\A\W*(yes|no)(?!-\w| */| or\b)(?= *[^\w ]|\Z| +(?:it|the|this|that|they|there|because|since|as|not)\b)"
    r"|(?:[^\w /] *|\bis )(yes|no)\W*\Z",
    re.IGNORECASE,
)


class RubricReward:
    """A reward whose score is the weighted share of a rubric's criteria that a completion meets."""

    timeouts = 0

    def __init__(self, reward: Reward, grade: Grade) -> None:
        self.reward = reward
        self.grade = grade

    def __call__(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]:
        """Return each rollout's score, or None for one that lacks a verdict on any criterion."""
        weights = [criterion.weight for criterion in self.reward.rubric]
        verdicts = iter(self.grade([question for rollout in rollouts for question in self._questions(rollout)]))
        scores: list[float | None] = []
        for _ in rollouts:
            parts = [weight * verdict for weight in weights if (verdict := next(verdicts)) is not None]
            scores.append(sum(parts) / sum(weights) if len(parts) == len(weights) else None)
        return scores

    def _questions(self, rollout: Rollout) -> list[str]:
        reference = rollout.row.get(self.reward.reference) if self.reward.reference else None
        parts = {
            "conversation": transcript(rollout.row["prompt"]),
            "reference": "" if reference in (None, "") else _REFERENCE.format(solution_text(reference)),
            "answer": rollout.response.reply,
        }
        return [_QUESTION.format(**parts, criterion=line.criterion) for line in self.reward.rubric]


def read_yes(reply: str) -> float | None:
    """Return 1 for a reply that starts or ends with yes, 0 for no, and None if it does neither or both."""
    text = Response.of_text(reply).reply
    words = _VERDICT.findall(text)
    verdicts = {(first or last).lower() == "yes" for first, last in words}
    return float(verdicts.pop()) if len(verdicts) == 1 else None
