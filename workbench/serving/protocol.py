"""The bodies of requests. Each field is used or refused, and null stands for a field that is left out."""

import difflib
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from .errors import Refusal

Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Label = Annotated[str, Field(max_length=512)]
# Checking stops at the first wrong item, since a report on each would be many times as large as the body.
Ids = Annotated[list[int], Field(fail_fast=True)]
Names = Annotated[list[Annotated[str, Field(min_length=1, max_length=512)]], Field(max_length=64, fail_fast=True)]


class Body(BaseModel):
    """A JSON object with only the fields that are declared."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # OpenAI's fields for what this server cannot do, each with the values that ask for none of it.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(f"The body is not JSON: {error}.") from None
        if not isinstance(given, dict):
            raise Refusal("The body must be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # Of the forms that a field may take, the one that matched furthest is the one that was meant.
            faults = error.errors(include_input=False, include_url=False)
            field = faults[0]["loc"][0]
            fault = max((each for each in faults if each["loc"][0] == field), key=lambda each: len(each["loc"]))
            steps = [str(step) for step in fault["loc"] if "[" not in str(step) and step not in ("str", "int")]
            raise Refusal(f"`{'.'.join(steps)}` was refused: {fault['msg']}.", str(field)) from None

    @model_validator(mode="before")
    @classmethod
    def _without_unset_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if name in cls.unsupported:
                if value is not None and value not in cls.unsupported[name]:
                    raise Refusal(
                        f"This server does not support `{name}` as given. Leave it out.",
                        name,
                        code="unsupported_parameter",
                    )
            elif name not in cls.model_fields:
                near = difflib.get_close_matches(name[:100], cls.model_fields, 1)
                hint = f"Did you mean `{near[0]}`?" if near else f"The fields are {', '.join(cls.model_fields)}."
                raise Refusal(f"`{name[:100]}` is not a known field. {hint}", name[:100], code="unknown_parameter")
        return {name: value for name, value in given.items() if value is not None and name in cls.model_fields}


class StreamOptions(Body):
    unsupported = {"include_obfuscation": (False,)}

    include_usage: bool = False


class Generating(Body):
    """What completions and chat completions have in common."""

    model: str
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Fraction = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Names = []
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[str, Any], Field(max_length=1024)] = {}
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: Label | None = None
    # The rest are not OpenAI's.
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Fraction = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    ignore_eos: bool = False
    return_token_ids: bool = False
    edits: Annotated[list[Any], Field(max_length=64)] = []
    capture: Names = []
    layers: Annotated[Ids, Field(max_length=4096)] | None = None

    @field_validator("stop", "capture", "layers", "edits", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return given if isinstance(given, list) else [given]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.stream_options is not None and not self.stream:
            raise Refusal("`stream_options` needs `stream` to be true.", "stream_options")
        if self.layers is not None and not self.capture:
            raise Refusal("`layers` says where to capture, and `capture` names no variable.", "layers")
        return self

    @property
    def most(self) -> int | None:
        """The most new tokens, or None for as many as fit."""
        raise NotImplementedError

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each log-probability, or None for no log-probabilities."""
        raise NotImplementedError


class Completion(Generating):
    unsupported = {"suffix": ("",)}

    prompt: str | Ids | Annotated[list[str | Ids], Field(fail_fast=True)]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None

    @model_validator(mode="after")
    def _returns_every_text(self) -> Self:
        if self.best_of not in (None, self.n):
            raise Refusal(
                "This server returns every text that it samples, so `best_of` can only equal `n`.",
                "best_of",
                code="unsupported_parameter",
            )
        return self

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def most(self) -> int:
        return 16 if self.max_tokens is None else self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class Message(Body):
    unsupported = dict.fromkeys(("tool_calls", "annotations", "function_call", "refusal", "audio"), ([],))

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: Label | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        for part in given:
            is_text = isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text"
            if not (is_text and isinstance(part["text"], str)):
                raise Refusal('This server reads only parts of the form {"type": "text", "text": "..."}.', "messages")
        return "".join(part["text"] for part in given)

    def for_template(self) -> dict[str, str]:
        """Chat templates know the developer's turn by its older name."""
        return self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})


Messages = Annotated[list[Message], Field(min_length=1, max_length=10_000, fail_fast=True)]


class Chat(Generating):
    unsupported = {
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("audio", "prediction", "moderation", "web_search_options", "verbosity"), ()),
        **dict.fromkeys(("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), ()),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "reasoning_effort": (),
        "metadata": ({},),
        "store": (False,),
    }

    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    safety_identifier: Label | None = None

    @model_validator(mode="after")
    def _has_no_conflict(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if self.max_tokens not in (None, self.most):
            raise Refusal("`max_tokens` and `max_completion_tokens` differ. Give one of them.", "max_tokens")
        return self

    @property
    def most(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class Tokenize(Body):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise Refusal("Give either `prompt` or `messages`.", "prompt")
        if self.messages is not None and "add_special_tokens" in self.model_fields_set:
            raise Refusal("The chat template decides on the special tokens of `messages`.", "add_special_tokens")
        return self


class Detokenize(Body):
    model: str | None = None
    tokens: Annotated[Ids, Field(max_length=1_000_000)]
