"""Read a request's JSON, and make replies."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json
from starlette.responses import Response

from jagrec.server.config import MOST_NESTING
from jagrec.support.errors import quoted, suggest

Body = TypeVar("Body", bound=BaseModel)


class Refusal(Exception):
    """A request that gets this status and message. Neither is logged."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    def reply(self) -> Response:
        return json_reply({"error": str(self)}, self.status, self.headers)


def busy(cause: str) -> Refusal:
    return Refusal(503, f"{cause} Try again in a second.", {"Retry-After": "1"})


def json_reply(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def validated(kind: type[Body], content: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        if first["type"] == "extra_forbidden":
            name = str(first["loc"][-1])
            raise Refusal(
                422, f"there is no field {quoted(name)}. {suggest(name, kind.model_fields)}"
            ) from None
        is_an_id = first["loc"][-1] == "str"  # The first of the types that an id may have.
        place = quoted(".".join(map(str, first["loc"][: -1 if is_an_id else None])))
        cause = "an id is a string or a number" if is_an_id else first["msg"].lower()
        raise Refusal(422, f"{place}: {cause}.") from None


def object_in(body: bytes) -> dict[str, Any]:
    """Parse JSON. Integers keep all their digits, since they may be ids."""
    too_deep = Refusal(400, f"the JSON is nested over {MOST_NESTING} deep, which is the limit.")
    try:
        found = from_json(body, cache_strings="keys")
    except ValueError as error:
        raise (
            too_deep
            if "recursion" in str(error)
            else Refusal(400, f"the body is not JSON: {error}.")
        ) from None
    if not isinstance(found, dict):
        raise Refusal(422, "the body has to be a JSON object.")
    level: list[Any] = [found]
    for _ in range(MOST_NESTING if body.count(b"[") + body.count(b"{") > MOST_NESTING else 0):
        values = (one.values() if type(one) is dict else one for one in level)
        level = [value for some in values for value in some if type(value) in (dict, list)]
        if not level:
            return found
    if level[0] is not found:
        raise too_deep
    return found
