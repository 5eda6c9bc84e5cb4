import csv
import json

import numpy as np
import pytest

from transformer_kernels.errors import InputError
from transformer_kernels.seq2seq import text

pytest.importorskip("tokenizers")

from transformer_kernels.seq2seq.batches import WordNoise, epoch_order, split_by_tokens
from transformer_kernels.seq2seq.vocabulary import EOS_ID, Vocabulary

PAIRS = [("a\u2028cat", 'un "chat"'), ("猫\x85がいる", "قطة\x0c"), ("$x$ </s>", "<pad> 🐈")]


def texts(pairs):
    return [(pair.source.text, pair.target.text) for pair in pairs]


def save(path, lines, start="", end="\n", last="\n"):
    path.write_bytes((start + end.join(lines) + last).encode())
    return path


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"start": "\ufeff"},
        {"end": "\r\n"},
        {"end": "\r"},
        {"end": "\n \n"},
        {"last": ""},
        {"last": "\n\n\n"},
    ],
)
def test_files_as_people_save_them(tmp_path, form):
    sources, targets = zip(*PAIRS, strict=True)
    clean, odd = save(tmp_path / "a", sources), save(tmp_path / "b", targets, **form)
    assert texts(text.read_parallel(clean, odd)) == PAIRS
    assert texts(text.read_pairs(save(tmp_path / "c.tsv", map("\t".join, PAIRS), **form))) == PAIRS
    records = [json.dumps({"en": s, "fr": t}, ensure_ascii=False) for s, t in PAIRS]
    assert (
        texts(text.read_pairs(save(tmp_path / "d.jsonl", records, **form), ("en", "fr"))) == PAIRS
    )


def test_named_columns_and_lists(tmp_path):
    table = save(tmp_path / "a.tsv", ["id\tFR\ten", "1\tun\tone"])
    assert texts(text.read_pairs(table, ("en", "fr"))) == [("one", "un")]
    (pair,) = text.read_pairs(
        save(tmp_path / "b.jsonl", ['{"source": ["a", "b"], "target": ["c", "d"]}'])
    )
    assert (pair.source.text, pair.target.text, pair.references) == ("a b", "c", ("c", "d"))


def test_a_missing_translation_is_left_out_aloud(tmp_path, caplog):
    pairs = text.read_parallel(save(tmp_path / "a", "123"), save(tmp_path / "b", ["x", "", "z"]))
    assert texts(pairs) == [("1", "x"), ("3", "z")]
    assert "a, line 2" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "é\tb".encode("latin-1"), "a.tsv, line 1: not UTF-8"),
        ("a.tsv", "a\tb".encode("utf-16"), "a.tsv, line 1: not UTF-8"),
        ("a.tsv", "a\tb".encode("utf-16-le"), "a.tsv: not UTF-8"),
        ("a.tsv", b"a\tb\n\nc", "a.tsv, line 3: expected 2 tab-separated fields, found 1"),
        ("a.tsv", b"a\tb\na\tb\tc\na\tb", "line 2: expected 2 tab-separated fields, found 3"),
        ("a.tsv", b"\n", "no pairs"),
        ("a.jsonl", b'{"source": "a"}', "a.jsonl, line 1: no field 'target'; it has 'source'"),
        ("a.jsonl", b'{"source": "a", "target": null}', "field 'target' is not text"),
        ("a.jsonl", b"[", "a.jsonl, line 1: not JSON"),
    ],
)
def test_the_message_names_the_file_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        text.read_pairs(tmp_path / name)


def test_files_that_do_not_line_up(tmp_path):
    with pytest.raises(InputError, match=r"a has 3 lines, but .*b has 2"):
        text.read_parallel(save(tmp_path / "a", "123"), save(tmp_path / "b", "12"))
    with pytest.raises(InputError, match="a, line 1: blank here"):
        text.read_parallel(
            save(tmp_path / "a", ["", "1", "2"]), save(tmp_path / "b", ["1", "2", ""])
        )


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.learn(["one two three"] * 3, 300)


def test_any_text_round_trips_as_text(vocabulary):
    lines = [side for pair in PAIRS for side in pair]
    for line, ids in zip(lines, vocabulary.encode(text.as_lines(lines), 99, False), strict=True):
        assert min(ids[:-1]) > EOS_ID
        assert vocabulary.decode(ids) == text.clean(line)


def test_a_long_line_is_refused_or_cut_on_request(vocabulary):
    lines = text.as_lines(["one two three", "one " * 10**6])
    with pytest.raises(InputError, match="line 2: longer than the model's limit of 4"):
        vocabulary.encode(lines, 4, truncate=False)
    assert vocabulary.decode(vocabulary.encode(lines, 4, truncate=True)[1]) == "one one one"


def test_word_noise_takes_whole_words(vocabulary):
    (ids,) = vocabulary.encode(text.as_lines(["xyz " * 1000]), 9999, False)
    random = np.random.default_rng(0)
    kept = vocabulary.decode(WordNoise(vocabulary.word_starts(), 0.3, 0)(ids, random)).split()
    assert set(kept) == {"xyz"}
    assert len(kept) == pytest.approx(700, abs=50)
    replaced = vocabulary.decode(WordNoise(vocabulary.word_starts(), 0, 0.3)(ids, random)).split()
    assert replaced.count("xyz") == pytest.approx(700, abs=50)
    assert "three" in replaced


def test_batches_and_the_curriculum():
    lengths = [5, 1, 9, 3, 2]
    order = epoch_order(lengths, np.random.default_rng(0), sortedness=1.0)
    assert split_by_tokens(order, lengths, 6) == [[1, 4, 3], [0], [2]]


@pytest.mark.parametrize("difficulty", text.COPY_TASKS)
def test_copy_pairs_differ_only_by_digits(difficulty):
    pairs = texts(text.noisy_copy_pairs(50, difficulty))
    assert all(
        [w for w in source.split() if not w.isdigit()] == target.split() for source, target in pairs
    )
    assert any(source != target for source, target in pairs)


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL, None])
def test_quotes_in_tsv_are_text_unless_a_program_added_them(tmp_path, quoting):
    rows = [('Say "yes", please', "Dis « oui »"), ('"Stop."', "Halte"), ("Go", "Va")]
    with (path := tmp_path / "pairs.tsv").open("w", encoding="utf-8", newline="") as file:
        if quoting is None:
            file.writelines("\t".join(row) + "\n" for row in rows)
        else:
            csv.writer(file, "excel-tab", quoting=quoting).writerows(rows)
    assert [(pair.source.text, pair.target.text) for pair in text.read_pairs(path)] == rows
