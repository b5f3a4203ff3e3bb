// The patches that speak most for the call, and then those against it.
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

function patchButton(patch, rank, [layer]) {
  const caption = layer.kind === "probability" ? percent(arrays[layer.raw][patch]) : `#${rank + 1}`;
  const picture = data.pictures[patch]
    ? [element("img", { src: data.pictures[patch], alt: "" })]
    : [];
  return element(
    "button",
    { title: "Go to this patch", onclick: () => jumpTo(patch) },
    ...picture,
    caption,
  );
}

export function showTopPatches({ top, layers }) {
  const sections = top.map(({ heading, patches }) => [
    element("h2", {}, heading),
    element(
      "div",
      { className: "patches" },
      ...patches.map((patch, rank) => patchButton(patch, rank, layers)),
    ),
  ]);
  byId("lead").replaceChildren(...sections.slice(0, 1).flat());
  byId("top").replaceChildren(...sections.slice(1).flat());
}
