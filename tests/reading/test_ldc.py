import gzip
import io
import tarfile

import pytest

from kh_jax.errors import UserError
from kh_jax.reading.locations import find_sources
from kh_jax.reading.record import Record
from kh_jax.reading.rows import BadRow, ReadOptions, Tally
from kh_jax.reading.sources import read_records


def read(file, content):
    file.write_bytes(content)
    tally = Tally()
    return list(read_records(find_sources([str(file)]), ReadOptions(), tally, need_headline=True)), tally


PLAIN = b"""<DOC id="NYT_ENG_20010203.0001" type="story" >
<HEADLINE>
SMITH &AMP; SONS SELLS
ITS MILL
</HEADLINE>
<DATELINE>
LEEDS
</DATELINE>
<TEXT>
<P>
Smith &amp; Sons sold its
mill on Friday.
</P>
<P>
Staff & unions agreed.
</P>
</TEXT>
</DOC>
<DOC id="NYT_ENG_20010203.0002" type="advis">
<TEXT>
Editors: a list follows.
</TEXT>
</DOC>
<DOC id="NYT_ENG_20010203.0003" type="story">
<TEXT>
<P>
This one has no headline.
</P>
</TEXT>
</DOC>
<DOC id="NYT_ENG_20010203.0004" type="story">
<TEXT>
Cut sh"""


def test_plain_gigaword(tmp_path):
    (record, bad), tally = read(tmp_path / "nyt_eng_200102.gz", gzip.compress(PLAIN))
    article = "Smith & Sons sold its mill on Friday.\n\nStaff & unions agreed."
    assert record == Record("NYT_ENG_20010203.0001", article, "SMITH & SONS SELLS ITS MILL")
    assert bad.where.endswith("line 31")
    assert (tally.rows, tally.dropped) == (4, {"Gigaword document is not a story": 1, "no headline": 1})


def test_annotated_gigaword_gives_the_leaves_of_its_trees(tmp_path):
    document = """<DOC id="NYT_ENG_20010203.000{}" type="story">
<HEADLINE>
( (S (NP (NNP Mill)) (VP (VBZ Closes)
</HEADLINE>
<TEXT>
<P>
( (S (NP (DT The) (NN mill) (-LRB- -LRB-) (JJ old) (-RRB- -RRB-)) (VP (VBD closed)) (. .)))
( (S (NP (PRP It)) (VP (VBD lost) (NP (CD 1\\/2))) (. .)))
</P>
</TEXT>
<sentences><sentence id="1"><tokens><token id="1"><word>The</word></token></tokens></sentence></sentences>
</DOC>
"""
    text = f'<FILE id="nyt_eng_200102">\n{document.format(1)}{document.format(2)}</FILE>\n'
    records, _ = read(tmp_path / "nyt_eng_200102.xml.gz", gzip.compress(text.encode()))
    assert [(r.article, r.headline) for r in records] == [
        ("The mill ( old ) closed . It lost 1/2 .", "Mill Closes")
    ] * 2


def nitf(number, paragraphs, doctype='SYSTEM "absent.dtd"'):
    return f"""<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE nitf {doctype}>
<nitf><head><docdata><doc-id id-string="{number}"/></docdata></head><body>
<body.head><hedline><hl1>Mill Closes</hl1><hl2>Online headline</hl2></hedline></body.head>
<body.content><block class="lead_paragraph"><p>Repeated.</p></block>
<block class="full_text">{"".join(f"<p>{text}</p>" for text in paragraphs)}</block>
<block class="correction_text"><p>We erred.</p></block></body.content></body></nitf>""".encode()


def tar(members, mode):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def test_nyt_archives_are_streamed_and_never_unpacked(tmp_path):
    month = {
        "01/01/1.xml": nitf(1, ["LEAD: The mill shut.", "The mill shut.", "Staff left."]),
        "../2.xml": nitf(2, ["LEAD: The mill shut.", "Staff left."]),
        "01/01/3.xml": nitf(3, []),
    }
    archive = tar({"index.html": b"<html>", "data/1987/01.tgz": tar(month, "w:gz")}, "w:gz")
    records, tally = read(tmp_path / "nyt.tgz", archive)
    assert records == [Record(number, "The mill shut.\n\nStaff left.", "Mill Closes") for number in "12"]
    assert tally.dropped == {"no article": 1}
    assert [file.name for file in tmp_path.iterdir()] == ["nyt.tgz"]
    assert not (tmp_path.parent / "2.xml").exists()
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path / "cut.tar", tar(month, "w")[:700])


def test_xml_resolves_no_outside_entity(tmp_path):
    (tmp_path / "private.txt").write_text("private")
    doctype = f'[<!ENTITY outside SYSTEM "file://{tmp_path}/private.txt">]'
    (row,), _ = read(tmp_path / "1.xml", nitf(1, ["&outside;"], doctype))
    assert isinstance(row, BadRow) and "entities" in row.reason
