"""A slide's call, numbers and cautions as a TID 1500 structured report."""

from collections.abc import Iterator, Sequence

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from patchlight.dicom.names import uid
from patchlight.dicom.series import NO_UNITS, SQUARE_MM, Series, own_code
from patchlight.store.slide_record import INTENDED_USE, SlideRecord

_QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")


def report(series: Series, study: Dataset, images: Sequence[Dataset]) -> Dataset:
    """The report in the study of that header. `images` are the slide and its other results."""
    record = series.record
    device = sr.DeviceObserverIdentifyingAttributes(uid(record.model_id), name=series.model)
    observer = sr.ObserverContext(codes.DCM.Device, device)
    group = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(series.uid("slide"), "Whole slide"),
        algorithm_id=sr.AlgorithmIdentification(series.model, record.patchlight_version),
        measurements=[
            sr.Measurement(own_code(name), n, unit) for name, n, unit in _numbers(record)
        ],
        qualitative_evaluations=[
            sr.QualitativeEvaluation(own_code("Call"), own_code(str(record.prediction)))
        ],
        source_images=list(map(sr.SourceImageForMeasurementGroup.from_source_image, images[:1])),
    )
    (root,) = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=observer),
        codes.DCM.WholeSlideImaging,
        [group],
    )
    words = sr.ContainerContentItem(_QUALITATIVE_EVALUATIONS, relationship_type="CONTAINS")
    words.ContentSequence = sr.ContentSequence(
        [sr.TextContentItem(own_code(name), text, "CONTAINS") for name, text in _sentences(record)]
    )
    root.ContentSequence.append(words)
    made = sr.Comprehensive3DSR(
        [study, *images[1:]],
        root,
        is_complete=True,
        record_evidence=bool(images),
        **series.keywords(),
    )
    if not images:
        made.pop("CurrentRequestedProcedureEvidenceSequence", None)
    return series.settled(made)


def _numbers(record: SlideRecord) -> Iterator[tuple[str, float, Code]]:
    plain = {
        **{f"Probability of {name}": p for name, p in record.probabilities.items()},
        **{f"Threshold for {name}": least for name, least in record.thresholds.items()},
        **{name: value for name, value in record.values.items() if not name.startswith("logit_")},
        "Novelty": record.novelty,
        "Lesions": record.lesion_count,
        "Hot share of the tissue": record.positive_share,
    }
    for name, value in plain.items():
        if isinstance(value, int | float):
            yield name, float(f"{value:.6g}"), NO_UNITS
    if record.positive_mm2 is not None:
        yield "Hot area", float(f"{record.positive_mm2:.6g}"), SQUARE_MM


def _sentences(record: SlideRecord) -> Iterator[tuple[str, str]]:
    yield "Intended use", INTENDED_USE
    yield "Target", f"{record.target} ({record.task})"
    yield "Call", str(record.prediction)
    for name, value in record.covariates.items():
        yield (
            "The call, but not the heatmap, also rests on",
            f"{name}: {'unknown' if value is None else value}",
        )
    yield from (
        ("Not ruled out", name) for name in record.prediction_set or () if name != record.prediction
    )
    yield from (("Caution", caution) for caution in record.cautions)
