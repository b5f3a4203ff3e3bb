"""Random sequences of readers, renames, reloads, saves, loads and collects lose nothing."""

import random
from dataclasses import dataclass, field
from itertools import count

import pytest
from playwright.sync_api import expect

import patchlight
from patchlight.addons.review.result import ShareKey
from tests.browser.pages import change_reader, give_name, ready, saved, send_back
from tests.cohorts import read_csv

STEPS = 30


@dataclass(eq=False)
class Person:
    """What someone has entered. Their comments on a slide are a set, as browsers may interleave."""

    name: str = ""
    comments: dict = field(default_factory=dict)
    diagnoses: dict = field(default_factory=dict)
    blind: dict = field(default_factory=dict)


@dataclass
class Tab:
    page: object
    person: Person
    known: set
    """The people whose work the tab's browser has."""


class Session:
    """Two tabs of one browser and one of another, on a copy or on a served folder."""

    def __init__(self, seed, folder, visits, addresses, files):
        self.rng, self.numbers = random.Random(seed), count()
        self.folder, self.addresses, self.files = folder, addresses, files
        self.is_served, self.saved_files = addresses["list"].startswith("http"), []
        self.people, self.tabs = [Person(), Person()], []
        home = addresses["list"].removesuffix("index.html")
        known = [{*self.people}] * 2 if self.is_served else [{person} for person in self.people]
        for browser in (0, 0, 1):
            page = ready(visits[browser](addresses["list"], home, new_tab=True))
            self.tabs.append(Tab(page, self.people[browser], known[browser]))

    def play(self):
        acts = [self.comment, self.diagnose] * 3 + [self.rename, self.switch] * 2 + [self.reload]
        acts.append(self.collect)
        if not self.is_served:
            acts += [self.save, self.load, self.load]
        for _ in range(STEPS):
            tab = self.rng.choice(self.tabs)
            self.rng.choice(acts)(tab)
            if self.is_served:
                saved(tab.page)
        for tab in self.tabs:
            self.save(tab)
        self.rng.shuffle(self.saved_files)
        assert not patchlight.collect(self.folder, *(path for path, *_ in self.saved_files)).failed

    def go(self, tab, place):
        tab.page.goto(self.addresses[place])
        return ready(tab.page)

    def any_slide(self, tab):
        slide = self.rng.choice(sorted(self.addresses.keys() - {"list"}))
        return slide, self.go(tab, slide)

    def comment(self, tab):
        slide, page = self.any_slide(tab)
        text = f"comment {next(self.numbers)}"
        page.fill("#comment", text)
        tab.person.comments.setdefault(slide, set()).add(text)

    def diagnose(self, tab):
        slide, page = self.any_slide(tab)
        others = {"normal", "tumor", "other"} - {page.input_value("#diagnosis")}
        text = self.rng.choice(sorted(others))
        page.select_option("#diagnosis", text)
        if page.is_visible("#reveal"):
            page.click("#reveal")
            tab.person.blind.setdefault(slide, text)
        tab.person.diagnoses[slide] = text

    def rename(self, tab):
        self.reload(tab)
        tab.person.name = f"Name {next(self.numbers)}."
        give_name(tab.page, tab.person.name)

    def switch(self, tab):
        """To a new reader, or to one whose latest name this browser has."""
        self.reload(tab)
        offered = tab.page.evaluate(
            """() => {
                document.getElementById("change-reader").click();
                document.getElementById("changing").close();
                return document.getElementById("known-readers").textContent;
            }"""
        )
        named = [p for p in self.people if p.name and p.name in offered]
        assert set(named) <= tab.known - {tab.person}
        tab.person = self.rng.choice([*named, Person()])
        change_reader(tab.page, tab.person.name or "A new reader")
        expect(tab.page.locator("#reader")).to_have_value(tab.person.name)
        if tab.person not in self.people:
            self.people.append(tab.person)
        tab.known.add(tab.person)

    def reload(self, tab):
        tab.page.reload()
        ready(tab.page)

    def save(self, tab):
        if not self.is_served:
            folder = self.files / str(next(self.numbers))
            folder.mkdir()
            self.saved_files.append((send_back(tab.page, folder), tab.person, {*tab.known}))

    def load(self, tab):
        """Go on as the reader of any earlier file, which may be out of date."""
        self.save(self.rng.choice(self.tabs))
        path, person, known = self.rng.choice(self.saved_files)
        page = self.go(tab, "list")
        page.set_input_files("#load", path)
        expect(page.locator("#loaded")).to_contain_text("is loaded")
        if ready(page).is_visible("#changing"):
            page.click("#stay")
        else:
            tab.person = person
        tab.known |= known

    def collect(self, tab):
        self.save(tab)
        if self.saved_files or (self.folder / "reviews.csv").exists():
            some = self.rng.sample(self.saved_files, min(2, len(self.saved_files)))
            assert not patchlight.collect(self.folder, *(path for path, *_ in some)).failed

    def check(self, slides):
        """The table has each person's work, under their last name, and nothing else."""
        found = {}
        for row in read_csv(self.folder / "reviews.csv"):
            said = (sorted(row["comment"].splitlines()), row["diagnosis"], row["blind_diagnosis"])
            found.setdefault(row["reader"], {})[row["slide"]] = said
        expected = [
            (
                person.name,
                {
                    slides[slide]: (
                        sorted(person.comments.get(slide, ())),
                        person.diagnoses.get(slide, ""),
                        person.blind.get(slide, ""),
                    )
                    for slide in {*person.comments, *person.diagnoses}
                },
            )
            for person in self.people
            if person.comments or person.diagnoses
        ]
        assert len(found) == len(expected) > 1
        for name, work in expected:
            assert work == found[name] if name else work in found.values()


@pytest.mark.parametrize(("seed", "where"), [(0, "copy"), (1, "blind copy"), (2, "view")])
def test_no_entry_is_lost_or_moved(
    another_browser, trained_copy, tmp_path, monkeypatch, seed, where
):
    monkeypatch.setattr("patchlight.addons.review.collect.write_report", lambda folder: None)
    slides = {1: "s00", 2: "s01"}
    visits = [another_browser(), another_browser()]
    with patchlight.view(trained_copy) as viewer:
        addresses = {n: f"{viewer.url}heatmaps/{slide}.html" for n, slide in slides.items()}
        addresses["list"] = viewer.url
        if where != "view":
            named = {"slides": list(slides.values()), "blind": where == "blind copy"}
            index = patchlight.export(trained_copy, to="share", **named).folder / "index.html"
            addresses = {n: f"{index.as_uri()}?slide={n}" for n in slides} | {
                "list": index.as_uri()
            }
        session = Session(seed, trained_copy, visits, addresses, tmp_path)
        session.play()
    for key in trained_copy.glob("share-keys/*"):
        slides = dict(enumerate(ShareKey.model_validate_json(key.read_text()).slides.values(), 1))
    session.check(slides)
