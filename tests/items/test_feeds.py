"""Product feeds, and the forms of JSON that shops and public data sets come in."""

from xml.sax.saxutils import escape

import pytest

from gpan.core.errors import InputError
from tests.items.test_reader import TABLE, column, read

GOOGLE = 'xmlns:g="http://base.google.com/ns/1.0"'
RSS = f'<rss version="2.0" {GOOGLE}><channel><title>Shop</title>{{}}</channel></rss>'
ATOM = f'<feed xmlns="http://www.w3.org/2005/Atom" {GOOGLE}><title>Shop</title>{{}}</feed>'


def entries(tag="item", more=""):
    return "\n".join(
        f"<{tag}><g:id>{item}</g:id><title><![CDATA[{title}]]></title><g:price>{price} EUR</g:price>"
        f"<g:category>{escape(category)}</g:category>{more}</{tag}>"
        for item, title, category, price in TABLE.itertuples(index=False)
    )


@pytest.mark.parametrize(
    "text",
    [
        '<?xml version="1.0"?>\n' + RSS.format(entries()),
        '\n <?xml version="1.0"?>' + RSS.format(entries()),
        "\ufeff" + RSS.format(entries()),
        ATOM.format(entries("entry")),
        "\n".join(map(repr, TABLE.to_dict("records"))),
        repr(TABLE.to_dict("records")),
    ],
    ids=["rss", "blank line", "byte order mark", "atom", "python lines", "python list"],
)
def test_a_feed_reads_as_its_table(text, tmp_path):
    (tmp_path / "feed").write_text(text)
    assert read(tmp_path / "feed").digest() == read(TABLE).digest()


def test_a_feed_has_its_declared_encoding_and_a_repeated_tag_is_a_list(tmp_path):
    feed = RSS.format(entries(more="<g:tag>Игры</g:tag><g:tag>Дом</g:tag>"))
    (tmp_path / "feed").write_text('<?xml version="1.0" encoding="windows-1251"?>' + feed, "cp1251")
    assert set(column(tmp_path / "feed", "tag")) == {"Игры|Дом"}


def test_a_bad_feed_is_refused_with_its_cause(tmp_path):
    (secret := tmp_path / "other.txt").write_text("private")
    growing = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 9))
    with_entity = RSS.format(entries(more="<note>&e8;</note>"))
    for text, cause in {
        RSS.format(entries())[:-30]: "cannot be read .*line 40",
        "<urlset><url>a</url></urlset>": "without the <item>",
        f'<!DOCTYPE rss [<!ENTITY e0 "{"a" * 99}">{growing}]>{with_entity}': "amplification",
        f'<!DOCTYPE rss [<!ENTITY e8 SYSTEM "{secret.as_uri()}">]>{with_entity}': "undefined entity",
    }.items():
        (tmp_path / "feed").write_text('<?xml version="1.0"?>' + text)
        with pytest.raises(InputError, match=cause):
            read(tmp_path / "feed")
