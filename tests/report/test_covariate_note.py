"""A combined model's figures name its covariates."""

from patchlight.report.plotting import Plot, name_covariates, new_axes


def test_the_kaplan_meier_figure_says_what_is_in_its_groups():
    plots = {"kaplan_meier": Plot(new_axes("", "", ""), []), "at_risk": Plot(None, [])}
    figure = plots["kaplan_meier"].axes.figure
    name_covariates(plots, ())
    assert not figure.get_suptitle()
    name_covariates(plots, ("age", "stage"))
    assert figure.get_suptitle() == "The risk groups combine the image with age, stage."
