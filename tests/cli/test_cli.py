import subprocess
import sys

import pytest

import patchlight
from patchlight.cli.app import execute
from patchlight.pipeline import demo as synthetic
from tests.slides import scene, write_tiff


def run(capsys, *words):
    status = execute([str(word) for word in words])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def test_help_check_status_and_the_parent_of_extraction_import_no_torch(
    cohort, trained, tiny_flags, tmp_path
):
    commands = [
        ["--help"],
        ["check", f"{cohort}/slides", f"--labels={cohort}/labels.csv"],
        ["status", str(trained)],
        ["extract", f"{cohort}/slides/s00.tiff", f"--out={tmp_path}", *tiny_flags],
    ]
    code = (
        "import sys; from patchlight.cli.app import execute; "
        f"assert not any(map(execute, {commands})); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stderr
    assert all(
        text in done.stderr for text in ("Encoding slides: 1 of 1", "a second", "was the limit")
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["extract", "nowhere", "--out", "o"], "nowhere does not exist"),
        (["extract", ".", "--out", "o"], "has no slides"),
        (["extract", ".", "--out", "o", "--shard", "4/4"], "--shard cannot be"),
        (["extract", ".", "--out", "o", "--mpp", "fine"], "--mpp"),
        (["run", ".", "--out", "o"], "--labels"),
        (["train", ".", "--labels", "l.csv", "--out", "o"], "no patch features"),
        (["predict", ".", ".", "--out", "o"], "holds no model"),
        (["evaluate", ".", "--labels", "l.csv"], "holds no predictions"),
        (["status", "."], "not an output folder"),
        (["status", "nope"], "nope does not exist"),
        (["predict", "me/repo", ".", "--out", "o"], "write hf-hub:me/repo"),
        (["submit", ".", "--out", "o", "--time", "4h"], "such as 4:00:00"),
        (["submit", ".", "--out", "o", "--memory", "16 GB"], "such as 16G"),
        (["submit", ".", "--out", "o", "--config", "a", "--config", "b"], "takes one file"),
        (["evaluate", ".", "--labels", "l.csv", "--prevalence", "5%"], "fraction: 0.05."),
        (["check", ".", "--tune", "dropout=0.1"], "cannot be 'dropout=0.1':"),
        (["check", ".", "--tune", "dropout=0.1", "0.2"], "commas between them"),
        (["view", "."], "holds no predictions"),
        (["frobnicate"], "frobnicate"),
    ],
    ids=str,
)
def test_a_mistake_gets_its_cause_and_status_2_and_leaves_nothing(
    capsys, tmp_path, monkeypatch, words, said
):
    monkeypatch.chdir(tmp_path)
    status, printed = run(capsys, *words)
    assert (status, said in printed, list(tmp_path.iterdir())) == (2, True, [])


def test_a_failed_slide_gives_status_1_and_its_name_stays_text(capsys, tmp_path):
    write_tiff(tmp_path / "[red]\x1b[2J.tiff", scene(), mpp=None)
    status, said = run(capsys, "tile", tmp_path, "--out", tmp_path / "out", "--workers", "1")
    assert status == 1
    assert "[red]?[2J: The slide states no scale" in said
    assert run(capsys, "status", tmp_path / "out")[0] == run(capsys, "check", tmp_path)[0] == 1


def test_check_counts_only_the_slides_that_it_read(capsys, cohort):
    labels = f"--labels={cohort / 'labels.csv'}"
    _, said = run(capsys, "check", cohort / "slides", labels, "--where=slide=s0*", "--workers=1")
    assert "10 of 10 slides passed. Not read, as excluded: 2 more." in said


def test_status_says_what_tiled_slides_wait_for(capsys, cohort, trained, tmp_path):
    patchlight.tile(cohort / "slides" / "s00.tiff", out=tmp_path, patch_size=32, workers=1)
    assert "Tiled and waiting to be encoded: 1 pending slide." in run(capsys, "status", tmp_path)[1]
    assert "waiting" not in run(capsys, "status", trained)[1]


def test_a_model_without_false_alarm_rates_is_given_none(capsys, trained):
    _, said = run(capsys, "status", trained)
    assert "Findings have no false-alarm rate" in said
    assert "the heatmaps raise an alarm on" in said
    assert "rate of 0.1" not in said


def test_a_run_left_with_too_few_slides_stops_with_status_3(capsys, cohort, tiny_flags, tmp_path):
    for index in range(12):
        (tmp_path / f"s{index:02d}.svs").write_text("?")
    status, said = run(
        capsys,
        "run",
        tmp_path,
        "--labels",
        cohort / "labels.csv",
        "--out",
        tmp_path / "out",
        *tiny_flags,
    )
    assert status == 3
    assert "like no slide" in said


def test_doctor_passes_here_and_fails_on_what_is_missing(capsys, tiny, tmp_path):
    assert run(capsys, "doctor", "--out", tmp_path, "--encoder", tiny["encoder"])[0] == 0
    (tmp_path / "file").touch()
    status, said = run(capsys, "doctor", "--out", tmp_path / "file" / "x", "--device", "cuda:99")
    assert (status, said.count("FAIL")) == (1, 3)


def test_encoders_lists_licence_and_access(capsys):
    (line,) = (
        line for line in run(capsys, "encoders")[1].splitlines() if line.startswith("uni2-h")
    )
    assert line.split()[1:-1] == ["pathology", "1536", "CC", "BY-NC-ND", "4.0", "gated", "no"]


def test_the_demo_runs_the_real_pipeline(capsys, tmp_path, monkeypatch):
    for name, value in {"SLIDES": 10, "WIDTH_PX": 896, "HEIGHT_PX": 672}.items():
        monkeypatch.setattr(synthetic, name, value)
    status, said = run(capsys, "demo", "--out", tmp_path)
    assert status == 0
    assert all(
        text in said
        for text in (
            "synthetic",
            "ImageNet",
            "class 'tumor', the positive one",
            "By patch",
            "report.html",
        )
    )
    assert (tmp_path / "heatmaps" / "synthetic-01.html").is_file()


def test_a_flag_beyond_its_limits_is_refused_in_plain_words(capsys, cohort):
    status, said = run(capsys, "check", cohort / "slides", "--width=30")
    assert (status, said.strip()) == (
        2,
        "Error: --width cannot be 30: it should be a multiple of 4.",
    )
