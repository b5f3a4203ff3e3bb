// The patches that most support the prediction, and then those that most oppose it.
import { byId, element } from "./dom.js";
import { percent, showValues } from "./readout.js";
import { arrays, data, map, patchBox, patchZoom, slideBox } from "./slide.js";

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

function patchButton(patch, caption) {
  const picture = data.pictures[patch]
    ? [element("img", { src: data.pictures[patch], alt: "" })]
    : [];
  return element(
    "button",
    { title: "Go to this patch", onclick: () => jumpTo(patch) },
    ...picture,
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
