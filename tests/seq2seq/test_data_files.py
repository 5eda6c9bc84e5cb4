"""Each file gives the right pairs, or a message that names its cause."""

import csv
import gzip
import io
import itertools
import json

import pytest

from transformer_kernels.errors import InputError
from transformer_kernels.seq2seq import text

PAIRS = [
    ('Say "yes", please.', "Dis « oui » ; merci."),
    ("Two\nlines.", "Deux\nlignes."),
    ("One, two.", "Un, deux."),
    ("Go on.", "Continue."),
]
PLAIN = [("A cat sleeps.", "Un chat dort."), ("Go on.", "Continue."), ("It rains.", "Il pleut.")]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def texts(pairs):
    return [(pair.source.text, pair.target.text) for pair in pairs]


def table(rows, **dialect):
    csv.writer(written := io.StringIO(), **dialect).writerows(rows)
    return written.getvalue()


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def json_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


def test_stray_blank_lines_never_shift_the_pairs(save):
    def with_blanks(places):
        lines = list("123")
        for place in sorted(places, reverse=True):
            lines.insert(place, "")
        return "\n".join(lines) + "\n"

    places = [p for n in range(3) for p in itertools.combinations_with_replacement(range(4), n)]
    read = 0
    for first, second in itertools.product(places, repeat=2):
        try:
            pairs = text.read_parallel(
                save("a", with_blanks(first)), save("b", with_blanks(second))
            )
        except InputError as error:
            assert "blank here" in str(error)
        else:
            assert texts(pairs) == [("1", "1"), ("2", "2"), ("3", "3")]
            read += 1
    assert read > len(places)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("1\n\n3\n4\n5\n6\n7\n", "1\n2\n3\n4\n5\n\n7\n\n", "a, line 2: blank here"),
        ("1\n\n2\n3\n4\n", "1\n2\n\n\n4\n", "a, line 2: blank here"),
        ("1\n2\n3\n", "1\n3\n\n", "a has 3 lines, but .*b has 2"),
    ],
)
def test_parallel_files_that_may_be_shifted_are_refused(save, source, target, message):
    with pytest.raises(InputError, match=message):
        text.read_parallel(save("a", source), save("b", target))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
def test_a_lone_cr_is_a_space(save, end):
    source, target = save("a", f"a\rb{end}c{end}"), save("b", f"x{end}y\rz{end}")
    assert texts(text.read_parallel(source, target)) == [("a b", "x"), ("c", "y z")]
    assert texts(text.read_pairs(save("c.csv", f"a\rb,x{end}"))) == [("a b", "x")]


@pytest.mark.parametrize(
    "top",
    [
        "English\tFrench\n",
        "en\tfr\n",
        "source_text\ttarget_text\n",
        "English words/sentences\tFrench words/sentences\n",
        "My phrases\t\n\nEnglish\tFrench\n",
    ],
)
def test_a_header_is_skipped_aloud(save, caplog, top):
    assert texts(text.read_pairs(save("a.tsv", top + tsv(PLAIN)))) == PLAIN
    assert "is a header" in caplog.text


def test_a_first_row_that_may_be_a_header_is_named(save, caplog):
    text.read_pairs(save("a.tsv", tsv(PLAIN)))
    assert not caplog.text
    path = save("b.tsv", "Suomi\tEesti\n" + tsv(PLAIN))
    assert len(text.read_pairs(path)) == 4
    assert "line 1: read 'Suomi', 'Eesti' as text" in caplog.text
    assert texts(text.read_pairs(path, ("suomi", "eesti"))) == PLAIN


def test_joined_files_repeat_their_header(save):
    assert (
        texts(text.read_pairs(save("a.tsv", 2 * tsv([("source", "target"), *PLAIN])))) == 2 * PLAIN
    )


@pytest.mark.parametrize("header", [[], [("Source", "Target")]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")]
)
def test_what_spreadsheets_save(save, name, delimiter, quoting, header):
    content = "\ufeff" + table([*header, *PAIRS, ("", "")], delimiter=delimiter, quoting=quoting)
    assert texts(text.read_pairs(save(name, content))) == PAIRS
    assert texts(text.read_pairs(save(name + ".gz", gzip.compress(content.encode())))) == PAIRS


def test_tsv_of_excel_and_of_r(save):
    excel = '"One, two."\tUn deux.\nGo on.\tContinue.\n'
    assert texts(text.read_pairs(save("a.tsv", excel))) == [("One, two.", "Un deux."), PLAIN[1]]
    numbered = [(number, *pair) for number, pair in enumerate(PAIRS)]
    content = table(numbered, delimiter="\t", quoting=csv.QUOTE_NONNUMERIC)
    assert texts(text.read_pairs(save("b.tsv", content))) == PAIRS


@pytest.mark.parametrize(
    "rows",
    [
        [('"Stop."', "Halte."), ("Go.", "Va.")],
        [('"Stop," he said.', "Halte."), ("Go.", "Va.")],
        [('"It opens.', "Il ouvre."), ('It closes."', "Il ferme.")],
        [("It opens.", '"Il ouvre.'), ("It closes.", 'Il ferme."')],
    ],
)
def test_quotations_in_plain_tsv_stay(save, rows):
    assert texts(text.read_pairs(save("a.tsv", tsv(rows)))) == rows


@pytest.mark.parametrize(
    "layout",
    ["{s}\t{t}\tCC-BY 2.0 #{n}", "{n}\t{s}\t{n}7\t{t}", "doc-{n}\teng\t{s}\t{t}", "{s}\t{t}\t\t"],
)
def test_further_columns_with_no_header(save, layout):
    rows = [layout.format(n=n, s=s, t=t) for n, (s, t) in enumerate(PLAIN)]
    assert texts(text.read_pairs(save("a.tsv", "\n".join(rows)))) == PLAIN


def test_columns_by_number(save):
    path = save("a.tsv", tsv((t, "A note.", s) for s, t in PLAIN))
    assert texts(text.read_pairs(path, ("3", "1"))) == PLAIN


def test_a_cell_may_be_a_long_document(save):
    rows = [("word " * 50_000, "Short.")]
    assert texts(text.read_pairs(save("a.csv", table(rows)))) == rows


@pytest.mark.parametrize("write", [json_lines, json.dumps, lambda x: json.dumps(x, indent=2)])
@pytest.mark.parametrize(
    ("item", "fields"),
    [
        (lambda s, t: {"target": t, "source": s}, ("source", "target")),
        (lambda s, t: {"id": "a", "translation": {"en": s, "fr": t}}, ("source", "target")),
        (lambda s, t: {"translation": {"fr": t, "en": s}}, ("en", "fr")),
        (lambda s, t: {"a": {"text": s}, "b": {"text": t}}, ("a.text", "b.text")),
    ],
)
def test_json(save, write, item, fields):
    content = write([item(*pair) for pair in PAIRS])
    for name in ("a.json", "pipe"):
        assert texts(text.read_pairs(save(name, content), fields)) == PAIRS


def test_parallel_files_may_be_compressed(save):
    source, target = save("a.gz", gzip.compress(b"1\n2\n")), save("b", "x\ny\n")
    assert texts(text.read_parallel(source, target)) == [("1", "x"), ("2", "y")]


def test_blank_references_are_dropped(save):
    (pair,) = text.read_pairs(save("a.jsonl", '{"source": "a", "target": ["", "b", " "]}'))
    assert (pair.target.text, pair.references) == ("b", ("b",))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'a,b\n"c,d\ne,f\n', "line 2: a quoted cell is not closed"),
        ("a.csv", 'a,"b\nb"\nc,d\ne,f,g\n', "line 4: expected 2 fields, found 3"),
        ("a.csv", "Hello, you;Salut\n", "either ',' or ';'"),
        ("a.csv", "English,French,German\na,b,c\n", "line 1: choose among 'English'"),
        ("a.csv", "id,French\n1,Oui.\n", "choose among 'id', 'French'"),
        ("a.csv", "source,target,target\na,b,c\n", "several columns are named 'target'"),
        ("a.tsv", b"\xef\xbb\xbfa\tb\n\xe9\tc", "line 2: not UTF-8"),
        ("a.tsv.gz", gzip.compress(b"a\tb")[:-4], "not a whole gzip file"),
        ("a.xlsx", b"PK\x03\x04\xff", "save the sheet as CSV"),
        ("a.json", '[{"source": "a", "target": "b"}, 7]', "item 2: expected a JSON object"),
        ("a.json", '{"source": ["a", "b"], "target": ["c", "d"]}', "one object of lists"),
        ("a.jsonl", '{"a": "x", "b": "y", "c": "z"}', "choose among 'a', 'b', 'c'"),
        ("a.jsonl", '\n{"source": "a"\n{"source": "b"}\n', "line 2: not JSON"),
    ],
)
def test_refusals_name_the_cause(save, name, content, message):
    with pytest.raises(InputError, match=message):
        text.read_pairs(save(name, content))


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.txt", "One, two.\n\nThree.\n", None),
        ("a.jsonl", '{"source": "One, two.", "target": "x"}\n\n{"source": "Three."}\n', None),
        ("pipe", '{"text": "One, two."}\n\n{"text": "Three."}\n', None),
        ("a.json", '[{"x": {"en": "One, two."}}, {"en": ""}, {"en": "Three."}]\n\n', "en"),
        ("a.csv", 'id,source\n1,"One, two."\n2,\n3,Three.\n', None),
        ("a.csv", 'Text\n"One, two."\n\nThree.\n', "text"),
        ("a.tsv", "One, two.\tUn, deux.\n\nThree.\tTrois.\n", None),
    ],
)
def test_sources_keep_their_places(save, name, content, field):
    lines = text.read_sources(save(name, content), field)
    assert [line.text for line in lines] == ["One, two.", "", "Three."]


def test_a_table_of_one_column_loses_nothing(save):
    lines = ["One; two.", "Three.", "source", "Four, five."]
    found = text.read_sources(save("a.csv", table([line] for line in lines)))
    assert [line.text for line in found] == lines


def test_json_is_not_taken_for_parallel_text(save):
    path = save("a.jsonl", '{"source": "a", "target": "b"}')
    with pytest.raises(InputError, match="give it as --data"):
        text.read_parallel(path, path)


def test_the_language_to_translate_from_is_not_guessed(save):
    with pytest.raises(InputError, match=r"choose among .* with --field"):
        text.read_sources(save("a.jsonl", '{"translation": {"de": "Ja.", "en": "Yes."}}'))
