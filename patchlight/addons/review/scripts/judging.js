// Accepting or rejecting each finding, with one key.
import { element, once, onKey } from "../../../heatmaps/scripts/dom.js";
import {
  chooseFinding,
  current,
  findingKey,
  findingRows,
  goToFinding,
  outlines,
} from "../../../heatmaps/scripts/findings.js";
import { data, shifted } from "../../../heatmaps/scripts/slide.js";
import { changes } from "./journal.js";
import { site } from "./site.js";
import { readersEntry, record } from "./slide_review.js";

const CHOICES = {
  accepted: { key: "a", title: "Accept", sign: "✓" },
  rejected: { key: "r", title: "Reject", sign: "✗" },
};
let offered = -1;
const judgement = (index) => readersEntry("finding", findingKey(index))?.text;
const nextOpen = (after) =>
  data.lesions.findIndex((_, index) => index > after && !judgement(index));

function judge(index, text) {
  const { name, polygons } = data.lesions[index];
  const area = {
    of_class: text === "accepted" ? name : site.background,
    polygons: shifted(polygons, -1),
  };
  record(`judging lesion ${index + 1}`, {
    kind: "finding",
    key: findingKey(index),
    text,
    ...(text ? area : {}),
  });
}

function judgeAndGoOn(text) {
  const index = current;
  if (index < 0) return;
  judge(index, text);
  const next = nextOpen(index) >= 0 ? nextOpen(index) : nextOpen(-1);
  if (next >= 0) goToFinding(next);
}

function show() {
  // Until the reader goes to a finding, the keys are for the first that is not judged yet.
  if (current === offered) {
    offered = nextOpen(-1);
    chooseFinding(offered);
  }
  findingRows.forEach((row, index) => {
    const judged = judgement(index);
    for (const button of row.querySelectorAll("[value]"))
      button.setAttribute("aria-pressed", button.value === judged);
    outlines[index].setStyle({
      dashArray: judged === "rejected" ? "2 6" : null,
      weight: judged === "accepted" ? 3 : 1.5,
    });
  });
}

export function addJudging() {
  findingRows.forEach((row, index) => {
    const buttons = Object.entries(CHOICES).map(([value, { title, sign }]) => {
      const onclick = once(() => judge(index, judgement(index) === value ? "" : value));
      return element(
        "button",
        { value, title, ariaLabel: `${title} lesion ${index + 1}`, onclick },
        sign,
      );
    });
    row.append(element("td", { className: "judge" }, ...buttons));
  });
  for (const [text, { key }] of Object.entries(CHOICES)) onKey(key, () => judgeAndGoOn(text));
  changes.addEventListener("change", show);
  show();
}
