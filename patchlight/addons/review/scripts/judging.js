// Accepting or rejecting each finding, with one key.
import { byId, element, once, onKey } from "../../../heatmaps/scripts/dom.js";
import {
  chooseFinding,
  current,
  dashesOf,
  findingKey,
  findingRows,
  findings,
  goToFinding,
  isCandidate,
  isListed,
  listFinding,
  outlines,
  visited,
} from "../../../heatmaps/scripts/findings.js";
import { map, shifted } from "../../../heatmaps/scripts/slide.js";
import { changes } from "./journal.js";
import { reachesInto } from "./outlines.js";
import { site } from "./site.js";
import { readersEntry, record } from "./slide_review.js";

const CHOICES = {
  accepted: { key: "a", title: "Accept", sign: "✓" },
  rejected: { key: "r", title: "Reject", sign: "✗" },
};
const judgement = (index) => readersEntry("finding", findingKey(index))?.text;
const nameOf = (index) => `${isCandidate(index) ? "candidate" : "lesion"} ${index + 1}`;
const nextOpen = (after) =>
  findings.findIndex((_, index) => index > after && isListed(index) && !judgement(index));
const isInSight = (index) =>
  isListed(index) && findings[index].polygons.some(([ring]) => reachesInto(ring, map.getBounds()));

function judge(index, text) {
  const { name, polygons } = findings[index];
  const area = {
    of_class: text === "accepted" ? name : site.background,
    polygons: shifted(polygons, -1),
  };
  record(`judging ${nameOf(index)}`, {
    kind: "finding",
    key: findingKey(index),
    is_candidate: isCandidate(index),
    text,
    ...(text ? area : {}),
  });
}

// A key never judges what the reader cannot see. It shows that finding instead.
function judgeAndGoOn(text) {
  const index = current;
  if (index < 0) return;
  if (!isInSight(index)) return goToFinding(index);
  judge(index, text);
  const next = nextOpen(index) >= 0 ? nextOpen(index) : nextOpen(-1);
  if (next >= 0) goToFinding(next);
}

function show() {
  // Until the reader goes to a finding, the keys are for the first that is not judged yet.
  if (visited < 0) chooseFinding(nextOpen(-1));
  findingRows.forEach((row, index) => {
    const judged = judgement(index);
    for (const button of row.querySelectorAll("[value]"))
      button.setAttribute("aria-pressed", button.value === judged);
    const dashArray = { accepted: null, rejected: "1 6" }[judged];
    outlines[index].setStyle({
      dashArray: judged ? dashArray : dashesOf(index),
      weight: judged === "accepted" ? 3 : 1.5,
    });
  });
}

export function addJudging() {
  findingRows.forEach((row, index) => {
    const buttons = Object.entries(CHOICES).map(([value, { title, sign }]) => {
      const onclick = once(() => judge(index, judgement(index) === value ? "" : value));
      const ariaLabel = `${title} ${nameOf(index)}`;
      return element("button", { value, title, ariaLabel, onclick }, sign);
    });
    row.append(element("td", { className: "judge" }, ...buttons));
    if (judgement(index)) listFinding(index);
  });
  for (const [text, { key }] of Object.entries(CHOICES)) onKey(key, () => judgeAndGoOn(text));
  byId("candidates")?.addEventListener("toggle", show);
  changes.addEventListener("change", show);
  show();
}
