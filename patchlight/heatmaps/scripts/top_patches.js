// The patches that most support the prediction, and then those that most oppose it.
import { byId, element } from "./dom.js";
import { percent, showValues } from "./readout.js";
import { arrays, data, map, overviewUrl, patchBox, patchZoom, slideBox, xs, ys } from "./slide.js";

const frame = L.rectangle(slideBox, {
  pane: "markerPane",
  color: "#00c8ff",
  fill: false,
  interactive: false,
});

function jumpTo(patch) {
  map.setView(patchBox(patch).getCenter(), patchZoom, { animate: false });
  frame.setBounds(patchBox(patch)).addTo(map);
  showValues(patch);
}

// Of two classes, a patch is captioned with the one that it is more like.
function probabilityCaption(name, value) {
  if (data.outputs.length === 2 && value < 0.5) {
    const other = data.outputs.find((output) => output !== name);
    return `${percent(1 - value)} ${other}`;
  }
  return `${percent(value)} ${name}`;
}

// The picture of the whole slide, behind a frame that shows only this patch.
function cutOut(patch) {
  const { origin, size } = data.overview;
  const inFrames = (length) => `${(100 * length) / data.footprint}%`;
  const picture = element("img", { src: overviewUrl, alt: "" });
  Object.assign(picture.style, {
    left: inFrames(origin[0] - xs[patch]),
    top: inFrames(origin[1] - ys[patch]),
    width: inFrames(size[0]),
    height: inFrames(size[1]),
  });
  return element("div", { className: "cut-out" }, picture);
}

function picturesOf(patch) {
  if (data.pictures[patch]) return [element("img", { src: data.pictures[patch], alt: "" })];
  return data.hasFullDetail ? [cutOut(patch)] : [];
}

function patchButton(patch, caption) {
  return element(
    "button",
    { title: "Go to this patch", onclick: () => jumpTo(patch) },
    ...picturesOf(patch),
    element("span", {}, caption),
  );
}

export function showTopPatches({ name, top, layers: [layer] }) {
  const hasProbabilities = layer.kind === "probability";
  const caption = (patch, rank) =>
    hasProbabilities ? probabilityCaption(name, arrays[layer.raw][patch]) : `#${rank + 1}`;
  const [lead = [], ...rest] = top.map(({ heading, patches }) => [
    element("h2", {}, heading),
    element(
      "div",
      { className: "patches" },
      ...patches.map((patch, rank) => patchButton(patch, caption(patch, rank))),
    ),
  ]);
  const note = "Each figure is the model's uncalibrated probability for that patch alone.";
  if (hasProbabilities) lead.push(element("p", { className: "quiet" }, note));
  byId("lead").replaceChildren(...lead);
  byId("top").replaceChildren(...rest.flat());
}
