"""The commands of docs/cohorts.md, on miniatures with each cohort's own folders and names."""

import json
import re
import shlex
import shutil
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest

from patchlight.cli.app import execute
from tests.cohorts import by_slide, write_csv
from tests.slides import scene, write_red_mask, write_svs, write_tiff

ROOT = Path(__file__).parents[1]
# The tumour of `scene`, and an area inside it that the outlines take back.
TUMOUR, CUT_OUT = (128, 128, 384, 384), (128, 128, 192, 192)


@pytest.fixture
def follow(tmp_path, monkeypatch, tiny_flags):
    """Run a section's commands in tmp_path, and give the metrics that each one leaves."""
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    machine = ["--workers=1", "--device=cpu", "--heatmaps=none"]
    training = ["--folds=2", "--epochs=2"]
    quick = {
        "run": [*tiny_flags, *training, "--heatmaps=none"],
        "train": machine + training,
        "predict": machine,
    }

    def run_section(title):
        page = (ROOT / "docs" / "cohorts.md").read_text(encoding="utf-8").replace("\\\n", "")
        section = page.split(f"## {title}\n")[1].split("\n## ")[0]
        metrics = []
        for line in re.findall(r"(?m)^patchlight (.*)", section):
            words = shlex.split(line)
            assert execute([*words, *quick.get(words[0], [])]) == 0, line
            out = Path(words[words.index("--out") + 1] if "--out" in words else words[1])
            assert (out / "report.html").is_file()
            metrics.append(json.loads((out / "metrics.json").read_text()))
        return metrics

    return run_section


def write_asap(path, **boxes):
    annotations = ""
    for group, (left, top, right, bottom) in boxes.items():
        corners = enumerate([(left, top), (right, top), (right, bottom), (left, bottom)])
        points = "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in corners)
        annotations += (
            f'<Annotation Type="Polygon" PartOfGroup="{group}">'
            f"<Coordinates>{points}</Coordinates></Annotation>"
        )
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        f"<ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>"
    )


def test_camelyon16(tmp_path, follow):
    root = tmp_path / "CAMELYON16"
    training = [f"{kind}_00{number}" for kind in ("normal", "tumor") for number in (1, 2, 3, 4)]
    rows = []
    for index, name in enumerate([*training, "test_001", "test_002", "test_003"]):
        has_tumour = name.startswith("tumor") or name in ("test_001", "test_002")
        write_tiff(root / "images" / f"{name}.tif", scene(tumour=has_tumour, seed=index))
        if has_tumour:
            write_asap(root / "annotations" / f"{name}.xml", Tumor=TUMOUR, Exclusion=CUT_OUT)
        kind, size = ("tumor", "macro") if has_tumour else ("normal", "negative")
        rows.append({"image": f"{name}.tif", "type": kind, "class": size, "center": index % 2})
    write_csv(root / "evaluation" / "reference.csv", rows)

    *_, test = follow("CAMELYON16")
    assert sorted(by_slide(tmp_path / "camelyon16" / "predictions.csv")) == training
    assert (test["patch"]["slides"], test["patch"]["positives"]) == (3, 2 * 15)

    older = tmp_path / "reference.csv"
    older.write_text("test_001,Tumor,IDC,Macro\ntest_002,Tumor,ILC,Micro\ntest_003,Normal,,None\n")
    outlines = f"--annotations={root / 'annotations'}"
    assert (
        execute(["evaluate", "camelyon16-test", f"--labels={older}", "--target=2", outlines]) == 0
    )
    again = json.loads((tmp_path / "camelyon16-test" / "metrics.json").read_text())
    assert again["patch"] == test["patch"]


def test_camelyon17(tmp_path, follow):
    root = tmp_path / "CAMELYON17"
    rows = []
    for patient in range(6):
        centre = {"center": patient // 3}
        rows.append({"patient": f"patient_00{patient}.zip", "stage": "pN1", **centre})
        stages = ["negative", ("micro", "macro")[patient % 2]] + ["itc"] * (patient == 0)
        for node, stage in enumerate(stages):
            name = f"patient_00{patient}_node_{node}"
            write_tiff(root / "images" / f"{name}.tif", scene(tumour=node, seed=len(rows)))
            rows.append({"patient": f"{name}.tif", "stage": stage, **centre})
            if stage == "macro":
                write_asap(root / "annotations" / f"{name}.xml", metastases=TUMOUR, normal=CUT_OUT)
    write_tiff(root / "images" / "patient_100_node_0.tif", scene())
    write_csv(root / "stages.csv", rows)

    _, evaluated = follow("CAMELYON17")
    predictions = by_slide(tmp_path / "camelyon17" / "predictions.csv").values()
    assert len(predictions) == len(list((tmp_path / "camelyon17" / "features").glob("*.h5"))) == 12
    assert len({(row["patient"], row["fold"]) for row in predictions}) == 6
    assert (evaluated["patch"]["slides"], evaluated["patch"]["positives"]) == (9, 3 * 15)


def test_tcga_subtypes(tmp_path, follow):
    sites = {"05": "LUAD", "44": "LUAD", "18": "LUSC", "22": "LUSC"}
    diagnostic = [f"TCGA-{site}-{n}000-01Z-00-DX1" for site in sites for n in (1, 2)]
    others = ["TCGA-05-1000-01A-01-TS1", "TCGA-05-1000-11A-01-BS1", "TCGA-18-1000-11Z-00-DX1"]
    lines = ["File ID\tFile Name\tData Category\tData Type\tProject ID\tCase ID\tSample ID"]
    for index, barcode in enumerate(diagnostic + others):
        file_id, name = UUID(int=index), f"{barcode}.{str(UUID(int=index + 250)).upper()}.svs"
        project = sites[barcode[5:7]]
        folder = tmp_path / "gdc" / str(file_id)
        write_svs(folder / name, scene(tumour=project == "LUSC", seed=index))
        (folder / "logs").mkdir()
        (folder / "logs" / f"{name}.parcel").touch()
        cells = [file_id, name, "Biospecimen", "Slide Image", f"TCGA-{project}", barcode[:12]]
        lines.append("\t".join(map(str, [*cells, barcode[:16]])))
    (tmp_path / "gdc_sample_sheet.tsv").write_text("\n".join(lines))

    follow("TCGA subtypes")
    predictions = by_slide(tmp_path / "subtypes" / "predictions.csv")
    assert sorted(slide[:23] for slide in predictions) == sorted(diagnostic)
    assert len({(slide[5:7], row["fold"]) for slide, row in predictions.items()}) == len(sites)


def test_panda(tmp_path, follow):
    root = tmp_path / "panda"
    rows = []
    for index, grade in enumerate([0, 0, 0, 0, 1, 1, 2, 3, 4, 5]):
        name = np.random.default_rng(index).bytes(16).hex()
        provider = ("radboud", "karolinska")[index % 2]
        write_tiff(root / "train_images" / f"{name}.tiff", scene(tumour=grade, seed=index))
        mask = np.zeros((512, 768), np.uint8)
        mask[64:-64, 64:-64] = 2 if provider == "radboud" else 1
        if grade:
            mask[128:384, 128:384] = 3 + index % 3 if provider == "radboud" else 2
        if index != 9:  # Some slides have no mask.
            write_red_mask(root / "train_label_masks" / f"{name}_mask.tiff", mask)
        gleason = ["negative", "3+3", "3+4", "4+3", "4+4", "4+5"][grade]
        cells = {"data_provider": provider, "isup_grade": grade, "gleason_score": gleason}
        rows.append({"image_id": name, **cells})
    write_csv(root / "train.csv", rows)

    _, radboud, grades, karolinska = follow("PANDA")
    assert (radboud["patch"]["slides"], radboud["patch"]["positives"]) == (5, 3 * 16)
    assert (karolinska["patch"]["slides"], karolinska["patch"]["positives"]) == (4, 2 * 16)
    assert grades["task"] == "ordinal"
