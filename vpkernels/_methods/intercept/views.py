"""Finding which results of a call torch would have made views of its operands."""

from typing import Any

from ..._rules import (
    Call,
    Method,
    Replay,
    Role,
    Rule,
    Uncertain,
    leaves,
    like_of,
    link,
    map_leaves,
    shares_memory,
)


def linked(
    method: Method, call: Call, rule: Rule | None, result: Any, operands: list[Uncertain]
) -> Any:
    """The result, with each part that is a view joined to its parent."""
    plain = call._replace(func=rule.plain) if rule is not None and rule.plain else call
    parts, held = leaves(result), [operand.held() for operand in operands]
    likes = [like_of(part) for part in parts]
    may_alias = rule is not None and rule.is_view  # else only a view of the payload is a view
    if not may_alias and not any(shares_memory(a, b) for a in likes for b in held if b is not None):
        return result
    if any(own is not operand.like for own, operand in zip(held, operands, strict=True)):
        likes = leaves(plain.on(like_of))

    def replay(parent: Uncertain, index: int) -> Replay:
        return lambda t: leaves(plain.on(lambda x: t if x is parent else like_of(x)))[index]

    for index, (part, like) in enumerate(zip(parts, likes, strict=True)):
        for parent in operands if isinstance(part, Uncertain) and part.memory is None else ():
            if like is parent.like and part is result:
                return parent
            if part is not parent and shares_memory(like, parent.like):
                part.like = like
                link(method, part, parent, replay(parent, index))
                break
    return result


def unread_views(method: Method, call: Call, rule: Rule, operands: list[Uncertain]) -> list[Any]:
    """The result, if it is views of a value that has been written to. They are read when they are
    used: reading a whole buffer to take one step's view of it would make a loop quadratic."""
    if not rule.is_view or len(operands) != 1 or not call.args:
        return []
    if call.args[0] is not operands[0] or not operands[0].is_stale():
        return []
    parent, likes = operands[0], call.on(like_of)
    if not all(shares_memory(like, parent.like) for like in leaves(likes)):
        return []
    views = linked(
        method, call, rule, map_leaves(lambda t: method.context.value(None, t), likes), operands
    )
    for view in leaves(views):
        view.seen, view.role = -1, Role.WEIGHTS if parent.role is Role.WEIGHTS else None
    return [views]
