"""A shared copy names nobody unless it is asked to, and its key brings the reviews back."""

import json
import stat

import pytest

import patchlight
from patchlight import InputError, StoppedError
from patchlight.addons.review.result import ShareKey
from patchlight.cli.app import execute
from patchlight.store.folder import OutputFolder
from tests.addons.review.test_taking_back import batch, entry, returned
from tests.cohorts import by_slide, read_csv, train, write_bags, write_csv


def contents(copy):
    files = (path for path in copy.rglob("*") if path.is_file())
    return {path.relative_to(copy).as_posix(): path.read_bytes() for path in files}


def share(folder, **options):
    return contents(patchlight.export(folder, to="share", **options).folder)


def keys(folder):
    paths = folder.glob("share-keys/*")
    return [ShareKey.model_validate_json(path.read_text()) for path in paths]


def test_no_file_of_a_default_copy_holds_a_slides_or_patients_name(tmp_path):
    write_bags(tmp_path)
    rows = read_csv(tmp_path / "labels.csv")
    for number, row in enumerate(rows):
        (bag,) = (tmp_path / "bags").glob(f"{row['slide']}.*")
        row.update(slide=f"Biopsy-{number}", patient=f"Record-{number}")
        bag.rename(bag.with_stem(row["slide"]))
    write_csv(tmp_path / "labels.csv", rows)
    out = train(tmp_path, folds=2, epochs=1).folder

    def found(files):
        everything = b"".join([*files.values(), *map(str.encode, files)])
        return [word in everything for word in (b"Biopsy-", b"Record-", b">Label<")]

    assert found(share(out, with_names=True)) == [True, True, True]
    assert not keys(out)
    assert found(share(out)) == [False, False, False]
    (path,) = out.glob("share-keys/*")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_default_copy_is_the_same_whatever_the_labels_and_patients_are(trained_copy):
    chosen = {"slides": ["s00", "s01", "s02"]}
    before = share(trained_copy, **chosen)
    for path in trained_copy.glob("scores/*.json"):
        stored = json.loads(path.read_text())
        other = {"normal": "tumor", "tumor": "normal"}[stored["label"]]
        path.write_text(json.dumps(stored | {"label": other, "patient": "somebody else"}))
    assert share(trained_copy, **chosen) == before


def test_a_slide_keeps_its_pseudonym_and_a_review_finds_it(trained_copy, tmp_path):
    share(trained_copy, slides="s05")
    share(trained_copy, slides=["s01", "s05"])
    share(trained_copy, slides="s01")
    (key,) = keys(trained_copy)
    assert key.slides == {"Case 1": "s05", "Case 2": "s01"}
    said = entry("diagnosis", slide="Case 2", text="normal")
    (tmp_path / "review.json").write_bytes(batch(said, pseudonyms=key.copy_id))
    assert not patchlight.collect(trained_copy, tmp_path / "review.json").failed
    row = by_slide(trained_copy / "reviews.csv")["s01"]
    assert (row["diagnosis"], row["label_before"]) == ("normal", "tumor")


def test_a_key_of_format_version_1_goes_on_for_blind_copies_alone(trained_copy):
    model_id = json.loads((trained_copy / "metrics.json").read_text())["model_id"]
    old = {"format_version": 1, "copy_id": "abc", "model_id": model_id, "slides": {"Case 1": "s03"}}
    path = trained_copy / "share-keys" / "abc.json"
    path.parent.mkdir()
    path.write_text(json.dumps(old))
    share(trained_copy, slides="s00")
    share(trained_copy, slides=["s01", "s03"], blind=True)
    assert json.loads(path.read_text())["slides"] == {"Case 1": "s03", "Case 2": "s01"}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_copy_whose_pseudonyms_another_export_gave_away_is_not_written(trained_copy, tmp_path):
    def overwrite_key(stage, *_):
        for key in keys(trained_copy):
            key.model_copy(update={"slides": {"Case 1": "s02"}}).write(folder)

    folder = OutputFolder(trained_copy)
    with pytest.raises(StoppedError, match="another export"):
        share(trained_copy, slides="s01", progress=overwrite_key)
    assert not (trained_copy / "share").exists()


def test_names_are_only_for_a_copy_that_is_not_blind(trained_copy):
    words = ["export", str(trained_copy), "--slides", "s01", "--with-names"]
    assert execute([*words, "--to", "share"]) == 0
    assert ">s01<" in (trained_copy / "share" / "index.html").read_text()
    assert execute(words) == 2
    with pytest.raises(InputError, match="must not see"):
        share(trained_copy, blind=True, with_names=True)


@pytest.mark.parametrize("earlier", ["diagnosis", "choice"])
def test_a_later_disagree_withdraws_the_diagnosis_from_another_copy(trained_copy, earlier):
    about = {"call": "tumor", "model_id": patchlight.status(trained_copy).metrics["model_id"]}
    returned(trained_copy, entry(earlier, 1, text="tumor", **about))
    result = returned(trained_copy, entry("verdict", 2, text="disagree", **about))
    assert result.metrics["readers"]["A"]["agrees"]["yes"] == 0
    (row,) = read_csv(trained_copy / "reviews.csv")
    assert (row["verdict"], row["diagnosis"]) == ("disagree", "")
