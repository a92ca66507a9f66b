"""Reward functions in TRL's form: `f(prompts, completions, completion_ids, **columns)` gives a number or None each."""

import asyncio
import inspect
import json
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any, TypeVar, cast

from torch import nn

from shardtune.configs.errors import UserError, listed, shortened
from shardtune.configs.plugins import failure_in, names_code
from shardtune.configs.scores import ALWAYS_GIVEN, TOTAL, RewardSettings, load_reward
from shardtune.data.dialogue.items import Turn
from shardtune.data.dialogue.questions import Question
from shardtune.data.pictures.marks import shown
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.replies.completions import Completion
from shardtune.trainers.replies.scores import SCORES, mean_of

T = TypeVar("T")
Values = list[float | None]
"""One for each completion. None is for one to which the function does not apply."""

_NEEDED = {"tool_call_accuracy": "is a call", "number_match": "has a number"}
_NEEDED |= dict.fromkeys(("mae", "not_a_number"), "is a number")


class RewardFailed(UserError):
    """A user's function has raised, or has returned what is no reward."""


@dataclass(frozen=True)
class Rewarded:
    by_name: dict[str, Values]
    totals: Values
    """The weighted sums. None where no function applies."""
    logged: dict[str, float]
    """The mean of what the functions gave to `log_metric` under each name."""


class Rewards:
    def __init__(self, settings: RewardSettings, questions: Sequence[Question], has_turns: bool = False) -> None:
        """It loads the user's code, and refuses a function that could not score replies to `questions`."""
        self.entries = dict(zip(settings.reward_names, settings.reward_funcs, strict=True))
        self.weights, self.has_total = settings.reward_weights or [1.0] * len(self.entries), settings.sums_rewards
        own = {name: reference for name, reference in self.entries.items() if names_code(reference)}
        self.functions = {name: load_reward(reference) for name, reference in own.items()}
        records = [json.loads(question.columns or "{}") for question in questions]
        self.are_texts = not has_turns and all("prompt" in record for record in records)
        """As in TRL, records whose prompt is plain text give texts, unless replies have turns. Others give messages."""
        self.columns = list(dict.fromkeys(name for record in records for name in record if name != "prompt"))
        for name, reference in self.entries.items():
            if name in self.functions:
                self._check_function(self.functions[name], reference)
            elif all(SCORES[reference]([(each.reference, each.reference)]) is None for each in questions):
                wanted = _NEEDED.get(reference, "has words")
                raise UserError(
                    f"--reward_funcs {reference} has nothing to score: no reference {wanted}. "
                    "--columns completion=FIELD names the references."
                )

    def __call__(self, completions: Sequence[Completion], step: int = 0, total_steps: int = 0) -> Rewarded:
        """Each function is called once, and those that are async run side by side."""
        logged, results = defaultdict[str, list[float]](list), dict[str, Any]()
        with redirect_stdout(sys.stderr):  # standard output may be for a command's JSON
            for name, function in self.functions.items():
                arguments = self._arguments(completions, step, total_steps)
                arguments["log_metric"] = lambda name, value: logged[str(name)].append(float(value))
                with self._blaming(name):
                    result = function(**_taken_by(function, arguments))
                results[name] = start_async(result) if inspect.isawaitable(result) else result
            by_name = {
                name: self._checked(name, results[name], len(completions))
                if name in self.functions
                else [SCORES[reference]([(each.turn, each.question.reference)]) for each in completions]
                for name, reference in self.entries.items()
            }
        totals = [self._total(values) for values in zip(*by_name.values(), strict=True)]
        return Rewarded(by_name, totals, {name: fmean(values) for name, values in logged.items()})

    def scores(self, completions: Sequence[Completion], step: int = 0, total_steps: int = 0) -> dict[str, float]:
        """Each function's mean where it applies. A built-in score is taken over all completions, as BLEU must be."""
        rewarded, pairs = self(completions, step, total_steps), [(c.turn, c.question.reference) for c in completions]
        scores = {
            name: mean_of(rewarded.by_name[name]) if name in self.functions else SCORES[reference](pairs)
            for name, reference in self.entries.items()
        }
        scores |= {TOTAL: mean_of(rewarded.totals)} if self.has_total else {}
        scores |= {name: mean for name, mean in rewarded.logged.items() if name not in scores and math.isfinite(mean)}
        return {name: score for name, score in scores.items() if score is not None}

    def _check_function(self, function: Callable[..., Any], reference: str) -> None:
        if isinstance(function, nn.Module):
            raise UserError(f"--reward_funcs {reference} is a model. Call it in a function that returns its scores.")
        try:
            given = _taken_by(function, dict.fromkeys([*ALWAYS_GIVEN, *self.columns]))
            inspect.signature(function, follow_wrapped=False).bind(**given)
        except TypeError as error:
            raise UserError(
                f"--reward_funcs {reference} cannot be called: {error}. It is given prompts, completions, "
                f"completion_ids, references and the records' other columns: {listed(self.columns, 20) or 'none'}."
            ) from error

    def _arguments(self, completions: Sequence[Completion], step: int, total_steps: int) -> dict[str, Any]:
        """They are made anew for each function, which may change them."""
        from transformers import TrainerState  # slow to import

        questions = [completion.question for completion in completions]
        records = [json.loads(question.columns or "{}") for question in questions]
        if self.are_texts:
            prompts: list[Any] = [record["prompt"] for record in records]
            replies: list[Any] = [completion.text for completion in completions]
            references: list[Any] = [question.reference.text for question in questions]
        else:
            prompts = [list(map(_message, question.messages)) for question in questions]
            replies = [list(map(_message, (*c.earlier, c.turn._replace(text=c.text)))) for c in completions]
            references = [[_message(question.reference)] for question in questions]
        return {
            "references": [
                None if q.reference.is_blank else each for q, each in zip(questions, references, strict=True)
            ],
            **{name: [record.get(name) for record in records] for name in self.columns},
            "prompts": prompts,
            "completions": replies,
            "completion_ids": [list(completion.ids) for completion in completions],
            "trainer_state": TrainerState(global_step=step, max_steps=total_steps),
            "log_extra": lambda column, values: None,  # for a table that TRL keeps, and shardtune does not
        }

    def _checked(self, name: str, result: Any, count: int) -> Values:
        flag = f"--reward_funcs {self.entries[name]}"
        with self._blaming(name):
            result = result.result() if isinstance(result, Future) else result
            values = result.tolist() if hasattr(result, "tolist") else result  # numpy's and torch's
            values = list(values) if isinstance(values, Iterator) else values
        if not isinstance(values, list | tuple):
            raise RewardFailed(f"{flag} must return a list, with a number or None for each, not {shortened(result)}.")
        if len(values) != count:
            raise RewardFailed(f"{flag} returned {len(values):,} rewards for {count:,} completions.")
        for number, value in enumerate(values):
            if value is not None and not _is_finite(value):
                raise RewardFailed(
                    f"{flag} returned {shortened(repr(value))} for completions[{number}]. "
                    "Return a finite number, or None where it does not apply."
                )
        return [None if value is None else float(value) for value in values]

    def _total(self, values: Sequence[float | None]) -> float | None:
        terms = [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
        return sum(terms) if terms else None

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            reference = self.entries[name]
            raise RewardFailed(f"--reward_funcs {reference} raised {failure_in(reference, error)}.") from error


def on_main(ranks: Ranks, scoring: Callable[[], T]) -> T:
    """The main rank calls the reward functions, and all get what they give, or learn of their failure together."""
    scored, failure = None, None
    try:
        scored = scoring() if ranks.is_main else None
    except RewardFailed as error:
        failure = error
    if message := ranks.first(str(failure) if failure else None):
        raise failure or RewardFailed(message)
    return cast(T, ranks.from_main(lambda: scored))


def _taken_by(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return arguments if takes_all else {name: value for name, value in arguments.items() if name in parameters}


def _message(turn: Turn) -> dict[str, Any]:
    functions = ({"name": call.name, "arguments": json.loads(call.arguments)} for call in turn.calls)
    optional = {
        "name": turn.speaker if turn.role == "tool" else "",
        "reasoning_content": turn.reasoning,
        "tool_calls": [{"type": "function", "function": function} for function in functions],
    }
    return {"role": turn.role, "content": shown(turn.text)} | {name: value for name, value in optional.items() if value}


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def start_async(awaitable: Awaitable[Any]) -> Future[Any]:
    async def result() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # it would end the loop, and the result would never come
            raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from error

    return asyncio.run_coroutine_threadsafe(result(), _event_loop())


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a client's connections belong to a loop. A notebook's own thread has one running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
