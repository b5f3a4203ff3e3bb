"""Faults for worker processes. `sitecustomize` installs them, so the product needs no test hook."""

import os
import textwrap
import time


def inject(folder, monkeypatch, code):
    """Run `code` at the start of every worker that this test starts."""
    folder.mkdir(parents=True, exist_ok=True)
    guard = "import sys\nif sys.orig_argv[-1].endswith('extraction.worker'):\n"
    (folder / "sitecustomize.py").write_text(guard + textwrap.indent(textwrap.dedent(code), "    "))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def when_reading(slide, action, method="patches"):
    """Code that runs `action` when the slide's patches are read."""
    return f"""
        import os, pathlib, resource, signal, time
        from patchlight.tiling.slide import Slide
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        original = Slide.{method}
        def faulty(self, *arguments, **options):
            if self.path.stem == {slide!r}:
                {action}
            return original(self, *arguments, **options)
        Slide.{method} = faulty
    """


def stall_once(slide, flag):
    """The first worker to read the slide writes its process id to `flag`, and waits."""
    path = f"pathlib.Path({str(flag)!r})"
    return when_reading(
        slide, f"{path}.exists() or ({path}.write_text(str(os.getpid())), time.sleep(600))"
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The awaited event did not come."
        time.sleep(0.1)
    return value
