"""Builds HTML. Every string is escaped unless it is an `Html` instance."""

import html
from collections.abc import Iterable, Sequence
from importlib.resources import files

from compiler.reporting.formatting import escape_unprintable

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Html(str):
    """Markup that is already escaped."""


def create_element(name: str, *children: object, **attributes: object) -> Html:
    """Return an element, as in `create_element("td.host", text, colspan=2)`. `name` may end in CSS classes."""
    name, *classes = name.split(".")
    attributes = {key.replace("_", "-"): value for key, value in attributes.items() if value is not None}
    attributes |= {"class": " ".join(classes)} if classes else {}
    attribute_text = "".join(f' {key}="{_escape_text(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{attribute_text}>{join_markup(children)}</{name}>")


def join_markup(content: object) -> Html:
    """Return `content` escaped and concatenated. Nested iterables are flattened, and None is omitted."""
    if isinstance(content, Html):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return Html("".join(map(join_markup, content)))
    return Html("" if content is None else _escape_text(content))


def _escape_text(text: object) -> str:
    return html.escape(f"{text:.6g}" if isinstance(text, float) else escape_unprintable(text))


def render_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Html:
    body = (create_element("tr", (create_element("td", cell) for cell in row)) for row in rows)
    return create_element(
        "table",
        create_element("thead", create_element("tr", (create_element("th", cell) for cell in header))),
        create_element("tbody", body),
    )


def render_names(names: Sequence[str]) -> Html:
    """Return the first of `names`, with the others in a collapsed list."""
    if len(names) < 2:
        return create_element("code", names)
    summary = create_element(
        "summary", create_element("code", names[0]), create_element("span.muted", f" and {len(names) - 1} more")
    )
    return create_element("details.names", summary, (create_element("code", name) for name in names[1:]))


def render_fragment(content: object) -> Html:
    """Return `content` with the style sheet, which is scoped to this fragment."""
    style = Html(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    return create_element("div.npufit", create_element("style", style), content)


def render_document(title: str, content: object) -> str:
    """Return a complete HTML document with `content` as its body."""
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">'
        f'<link rel="icon" href="data:,">{create_element("title", title)}</head>'
        f"{create_element('body.npufit-page', render_fragment(content))}</html>\n"
    )
