"""Questions to hosts. Like orders, they are a part of a host's state until it reports an answer.

The request that asked removes them. Those of one that died lapse, and go with the next.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import bindparam, delete, func, insert, select, update

from quantum.core import status
from quantum.core.context import Context
from quantum.core.journal import Interest
from quantum.db import changelog
from quantum.db.tables.questions import questions
from quantum.db.transaction import Entry
from quantum.errors import TooManyQuestions
from quantum.model.questions import Answer, Question

MOST_AT_ONCE = 8  # For one project. Each costs its hosts a device and some threads.
_MOST_BYTES = 65536

_c = questions.c
_LIVE = _c.expires_at > bindparam("now")
_UNANSWERED = _c.answered_at.is_(None)
_OPEN_ON = select(_c.question).where(_c.host == bindparam("host"), _UNANSWERED, _LIVE)
_OF = select(questions).where(_c.id == bindparam("id"))
_COUNT = select(func.count(_c.id.distinct())).where(_c.project_id == bindparam("project_id"))
_INSERT = insert(questions)
_ANSWER = update(questions).where(
    _c.id == bindparam("key"), _c.host == bindparam("name"), _UNANSWERED
)
_DROP = delete(questions).where(_c.id == bindparam("id"))
_DROP_LAPSED = delete(questions).where(~_LIVE)


class Heard(NamedTuple):
    answer: Answer
    asked_at: float
    answered_at: float


def topic(host: str) -> str:
    return f"questions:{host}"


def ask(ctx: Context, by_host: Mapping[str, Question]) -> None:
    project_id, now = ctx.caller.project_id, ctx.tx.seconds
    ctx.tx.lock("questions")
    ctx.tx.run(_DROP_LAPSED, now=now)
    if ctx.tx.scalar(_COUNT, project_id=project_id) >= MOST_AT_ONCE:
        raise TooManyQuestions(
            f"This project has {MOST_AT_ONCE} paths being walked. Ask again when one is done."
        )
    for host, question in by_host.items():
        times = {"asked_at": now, "expires_at": now + question.seconds}
        ctx.tx.run(
            _INSERT, id=question.id, host=host, project_id=project_id, question=question, **times
        )
        ctx.tx.entries.append(Entry(topic=topic(host)))


def open_on(ctx: Context, host: str) -> tuple[Question, ...]:
    rows = ctx.tx.all(_OPEN_ON, host=host, now=ctx.tx.seconds)
    return tuple(msgspec.convert(row.question, Question) for row in rows)


def take(ctx: Context, host: str, answers: Sequence[Answer]) -> None:
    """Only a host that was asked can answer, and only once."""
    for answer in answers:
        id, now = status.plain(answer.question_id), ctx.tx.seconds
        if len(msgspec.json.encode(answer)) > _MOST_BYTES:  # A refusal would stop all its reports.
            answer = Answer(question_id=id, error="its agent's answer was too long.")
        if ctx.tx.run(_ANSWER, key=id, name=host, answer=answer, answered_at=now).rowcount:
            ctx.tx.entries.append(Entry(topic=_answers_topic(id)))


def heard(ctx: Context, id: str) -> tuple[dict[str, Heard], Interest | None]:
    """The answers so far, by host, and what to wait for unless that is all of them."""
    rows = ctx.tx.all(_OF, id=id)
    found = {
        row.host: Heard(msgspec.convert(row.answer, Answer), row.asked_at, row.answered_at)
        for row in rows
        if row.answered_at
    }
    more = Interest(frozenset([_answers_topic(id)]), changelog.head(ctx.tx))
    return found, more if len(found) < len(rows) else None


def drop(ctx: Context, id: str) -> None:
    ctx.tx.lock("questions")
    ctx.tx.run(_DROP, id=id)


def _answers_topic(id: str) -> str:
    return f"answers:{id}"
