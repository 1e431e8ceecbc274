"""Writes the stages of one compilation to a folder of their own, with a page that holds them all."""

import dis
import html
import inspect
import tempfile
import time
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from string import Template

from torch._dynamo.utils import orig_code_map

from firesteel._report import describe_graph
from firesteel._stats import Compilation


class Dump:
    def __init__(self, parent: str) -> None:
        Path(parent).mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        self.title = "a graph"
        self.parts: list[tuple[str, str, str]] = []

    def add(self, stage: str, name: str, text: str) -> None:
        if self.parts and text == self.parts[-1][2]:
            return
        plain = "".join(letter if letter.isalnum() else "_" for letter in name)[:50]
        file = f"{len(self.parts):03}-{stage}-{plain}.txt"
        self.write(file, text)
        self.parts.append((file, f"{stage}: {name}", text))

    def write(self, file: str, text: str) -> None:
        (self.folder / file).write_text(text, encoding="utf-8", errors="backslashreplace")

    def add_bytecode(self) -> None:
        """A graph is compiled at its first call, so the code that Dynamo wrote around it is running now."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code not in orig_code_map:
            frame = frame.f_back
        if frame is not None:
            code = frame.f_code
            self.title = f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
            self.add("dynamo", "transformed bytecode", dis.Bytecode(code).dis())

    def finish(self, compilation: Compilation | None) -> None:
        """Without a compilation, the page shows how far it got before it failed."""
        if compilation is not None:
            self.add("result", "kernels", "\n".join(describe_graph(1, compilation, loops=True)))
        if compilation is not None and compilation.variant is not None:
            self.add("result", "generated code", "\n".join(compilation.variant.listings()))
            self.add("result", "program", compilation.variant.program_text())
        self.write("index.html", self.page(compilation.seconds if compilation else {}))

    def page(self, seconds: Mapping[str, float]) -> str:
        total = sum(seconds.values())
        times = [
            f"<tr><th>{html.escape(stage)}</th><td>{taken * 1e3:.1f} ms</td>"
            f'<td><div class="bar" style="width: {taken / total:.1%}"></div></td></tr>'
            for stage, taken in seconds.items()
        ]
        links = [
            f'<li><a href="#part{k}">{html.escape(part[1])}</a></li>' for k, part in enumerate(self.parts)
        ]
        sections = [
            f'<section id="part{k}"><h2>{html.escape(name)} <a href="{file}">{file}</a></h2>'
            f"<pre>{html.escape(text)}</pre></section>"
            for k, (file, name, text) in enumerate(self.parts)
        ]
        return Template(files("firesteel").joinpath("dump_page.html").read_text(encoding="utf-8")).substitute(
            title=html.escape(self.title),
            total=f"Compiled in {total * 1e3:.1f} ms" if seconds else "The compilation failed",
            times="\n".join(times),
            links="\n".join(links),
            sections="\n".join(sections),
        )
