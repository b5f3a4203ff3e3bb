import re
import time

import patchlight
from patchlight.pipeline.extraction.batch import SlideBatch


def test_waiting_for_a_job_is_not_waiting_for_pixels(
    new_cohort, tiny, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO")
    record = SlideBatch._record
    monkeypatch.setattr(SlideBatch, "_record", lambda *given: time.sleep(3) or record(*given))
    patchlight.extract(new_cohort / "slides" / "s20.tiff", out=tmp_path, **tiny)
    assert int(re.search(r"waited for pixels (\d+)%", caplog.text)[1]) <= 100
