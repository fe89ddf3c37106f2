"""Calibration files as people save them."""

import json

import pytest
import torch

from tcgen_ops import Calibrated, quantize_model
from tcgen_ops.quantize.calibration import text
from tests.tiny import tiny_model, tiny_tokenizer

LINES = ["Première ligne", "第二行\u2028still the second", "{not a template} {{ 1 + 1 }}"]


def save(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_marks_and_line_ends_change_nothing(tmp_path, newline, encoding):
    assert text.read_documents(save(tmp_path / "a.txt", newline.join(LINES), encoding)) == ["\n".join(LINES)]
    records = (newline * 2).join(json.dumps({"text": line, "id": 1}, ensure_ascii=False) for line in LINES)
    assert text.read_documents(save(tmp_path / "a.JSONL", records + newline + " ", encoding)) == LINES


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_an_export_of_datasets_has_a_record_a_line_and_may_have_nulls(tmp_path, name):
    assert text.read_documents(save(tmp_path / name, '{"text":"a"}\n{"text":null}\n{"text":"b"}\n')) == ["a", "b"]


def test_a_text_in_place_of_a_path_or_a_list_is_explained():
    with pytest.raises(FileNotFoundError, match="as a list"):
        text.read_documents("Words, and no file's name. " * 40)
    with pytest.raises(TypeError, match="not a mapping"):
        text.read_documents({"text": LINES})


def test_chats_go_through_the_template(tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    sharegpt = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]
    records = [{"messages": chat}, chat, {"conversations": sharegpt}]
    assert text.read_documents(save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))) == [chat] * 3
    assert text.read_documents(save(tmp_path / "a.json", json.dumps(records, indent=1))) == [chat] * 3
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    (ids,) = text.windows([chat], tokenizer, 64, 1, spread=False)
    assert "".join(tokenizer.convert_ids_to_tokens(ids)) == "[user]hi[assistant]yo"


@pytest.mark.parametrize("size", [200, 100_000])
def test_windows_come_from_all_over_the_text_or_from_its_start(size):
    tokenizer, document = tiny_tokenizer(), "".join(letter * size for letter in "abcd")
    for spread, expected in ((True, "abcd"), (False, "aaaa")):
        rows = text.windows([document], tokenizer, 20, 4, spread)
        assert torch.equal(rows, torch.tensor(tokenizer.convert_tokens_to_ids(list(expected)))[:, None].expand(4, 20))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", r"a\.txt is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n\r\n", r"a\.txt is empty"),
        ("a.jsonl", b'\n{"text": ""}\n', r"a\.jsonl is empty"),
        ("a.txt", b"short", "too short to calibrate on: it has 5 tokens, and at least 64"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'"fine"\n{"text": ', r"a\.jsonl, line 2 is not JSON"),
        ("a.jsonl", b'{"prompt": 1}', 'line 1: expected a string, {"text"'),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        quantize_model(tiny_model(), method=Calibrated(tokenizer=tiny_tokenizer()), calibration=tmp_path / name)
