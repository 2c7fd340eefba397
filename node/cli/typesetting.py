"""An answer's Markdown on a terminal, as it arrives.

Only the last block can still change, so the others are printed once, and scroll away like any output.
"""

from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.text import Text

from node.terminal import plain

_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["image", "reference"])


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """With no margin, so that it can be copied as it stands."""
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Markdown(Markdown):
    """It shows what rich would drop or hide: HTML, the ends of lines, and where a link leads."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"fence": _Code, "code_block": _Code}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            token.content = plain(token.content)  # an entity can spell a control character
            token.type = "hardbreak" if token.type == "softbreak" else token.type


class Typeset:
    def __init__(self) -> None:
        self._console, self._open, self._is_thinking = Console(), "", False
        self._drawn: tuple[tuple[str, int], list[list[Segment]]] = ("", 0), []
        self._live = Live(self, console=self._console, transient=True, refresh_per_second=10)

    def __enter__(self) -> "Typeset":
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._print(self._open)

    def think(self) -> None:
        self._is_thinking = True

    def write(self, piece: str) -> None:
        self._open += plain(piece.replace("\r", ""))
        if "\n" in piece:  # half a line may yet turn out to belong to the block before it
            lines = self._open.split("\n")
            starts = [t.map[0] for t in _PARSER.parse("\n".join(lines[:-1])) if t.level == 0 and t.map]
            if len(starts) > 1:
                self._open = "\n".join(lines[starts[-1] :])
                self._print("\n".join(lines[: starts[-1]]))
                self._console.print()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """The end of the open block: what has left the screen could not be drawn again."""
        if not self._open.strip():
            yield Text("Thinking..." if self._is_thinking else "", style="dim")
        else:
            yield SegmentLines(self._lines(self._open)[-max(console.height - 2, 1) :], new_lines=True)

    def _print(self, text: str) -> None:
        self._console.print(SegmentLines(self._lines(text), new_lines=True))

    def _lines(self, text: str) -> list[list[Segment]]:
        key, lines = self._drawn
        if key != (text, self._console.width):
            lines = self._console.render_lines(_Markdown(text), pad=False)
            while lines and not any(segment.text.strip() for segment in lines[0]):
                del lines[0]
            self._drawn = (text, self._console.width), lines
        return lines
