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
    """Code that runs the statements in `action` when the slide's patches are read."""
    action = textwrap.indent(textwrap.dedent(action), " " * 16).strip()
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
    action = f"""
        flag = pathlib.Path({str(flag)!r})
        if not flag.exists():
            flag.write_text(str(os.getpid()))
            time.sleep(600)
    """
    return when_reading(slide, action)


def wait_for(condition, seconds=120):
    """Poll `condition` until its value is true, and return that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The awaited event did not come."
        time.sleep(0.1)
    return value
