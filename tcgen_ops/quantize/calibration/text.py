"""The user's text, as windows of tokens."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Document = str | list[dict[str, Any]]
"""Plain text, or the messages of a chat."""
Text = str | os.PathLike[str] | Sequence[Any]
"""A file's path; or a list of what a line of a JSON Lines file may hold."""

_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations")
_TWO_RECORDS = re.compile(r"\s*\{.*\}\s*\n\s*\{")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# No tokenizer needs more than this on average, so no more is tokenized for each token wanted.
_MAX_CHARACTERS_PER_TOKEN = 16


def describe(text: Text) -> str:
    return str(text) if isinstance(text, str | os.PathLike) else "the text"


def read_documents(text: Text) -> list[Document]:
    if isinstance(text, Mapping):
        raise TypeError("the text must be a file's path or a list of texts or chats, not a mapping")
    if isinstance(text, str | os.PathLike):
        documents = _read_file(Path(text).expanduser())
    else:
        documents = [_document(record, f"item {number}") for number, record in enumerate(text)]
    documents = [document for document in documents if (document.strip() if isinstance(document, str) else document)]
    if not documents:
        raise ValueError(f"{describe(text)} is empty")
    return documents


def _read_file(path: Path) -> list[Document]:
    """A file named `.jsonl` or `.ndjson` has a record a line, `.json` that or a list; any other is plain text."""
    if not os.path.exists(path):
        raise FileNotFoundError(f"there is no file {str(path)[:200]!r}; in Python, give texts themselves as a list")
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return [content]
    # `datasets` writes a record a line under either name.
    if path.suffix.lower() == ".json" and content.strip() and not _TWO_RECORDS.match(content):
        parsed = _parse(content, str(path))
        records = parsed if isinstance(parsed, list) else [parsed]
        return [_document(record, f"{path}, item {number}") for number, record in enumerate(records)]
    lines = {f"{path}, line {n}": line for n, line in enumerate(content.split("\n"), 1) if line.strip()}
    return [_document(_parse(line, where), where) for where, line in lines.items()]


def _parse(content: str, where: str) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where} is not JSON: {error}") from None


def _document(record: Any, where: str) -> Document:
    if isinstance(record, dict) and "role" in record:
        record = [record]
    elif isinstance(record, dict):
        known = [record[key] for key in _CHAT_KEYS + _TEXT_KEYS if key in record]
        record = next((value for value in known if value is not None), "") if known else None
    if isinstance(record, str):
        return record
    if isinstance(record, list) and all(
        isinstance(m, dict) and ("role" in m or {"from", "value"} <= set(m)) for m in record
    ):
        return [
            m if "role" in m else {"role": _SHAREGPT_ROLES.get(m["from"], m["from"]), "content": m["value"]}
            for m in record
        ]
    raise ValueError(
        f'{where}: expected a string, {{"text": ...}} or {{"messages": [{{"role": ..., "content": ...}}]}}'
    )


def _render(document: Document, tokenizer: Any) -> str:
    if isinstance(document, str):
        return document
    if not tokenizer.chat_template:
        return "\n\n".join(str(message.get("content") or "") for message in document)
    try:
        return tokenizer.apply_chat_template(document, tokenize=False)
    except Exception as error:  # Templates raise whatever they like.
        raise ValueError(f"the model's chat template refuses a conversation in the text: {error}") from error


def window_length(config: Any, wanted: int) -> int:
    return min(wanted, getattr(config.get_text_config(), "max_position_embeddings", None) or wanted)


def windows(documents: list[Document], tokenizer: Any, length: int, count: int, spread: bool) -> Tensor:
    """At most `count` rows of `length` tokens: the first ones, or with `spread` from all over the text.

    A text shorter than one row gives one short row.
    """
    if len(documents) > count * length:  # Each has a token at least.
        documents = documents[:: len(documents) // (count * length)] if spread else documents[: count * length]
    joined = (tokenizer.eos_token or "\n\n").join(_render(document, tokenizer) for document in documents)
    share = length * _MAX_CHARACTERS_PER_TOKEN
    if len(joined) > count * share:
        starts = [index * (len(joined) // count if spread else share) for index in range(count)]
        joined = "".join(joined[start : start + share] for start in starts)
    ids = torch.tensor(tokenizer(joined, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.long)
    lead = leading_tokens(tokenizer)
    rows = ids[None] if len(ids) < length else ids.unfold(0, length - len(lead), length - len(lead))
    rows = rows[torch.arange(count) * len(rows) // count] if spread and len(rows) > count else rows[:count]
    return torch.cat([lead.expand(len(rows), -1), rows], 1)


def leading_tokens(tokenizer: Any) -> Tensor:
    """The token that must begin every text, for the models that have one."""
    return torch.tensor([token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]).long()
