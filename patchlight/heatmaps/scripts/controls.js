// The overlay's controls and legend. Their settings are kept for the next slide.
import { byId, element, onKey } from "./dom.js";
import { recall, remember } from "./memory.js";
import { hatching, overlay } from "./overlay.js";
import { arrays, data, map } from "./slide.js";
import { showTopPatches } from "./top_patches.js";

const KEY = `controls:${data.modelId}`;
// Settings that hide nearly everything are not kept, or the next slide would seem to be clear.
const LEAST_KEPT_OPACITY = 20;
const MOST_KEPT_THRESHOLD = 50;
const chosenClass = () => data.classes[byId("class").selectedIndex];

function showLayer() {
  const layer = chosenClass().layers[byId("layer").selectedIndex];
  const [caption, canvas, ticks, unit] = byId("legend").children;
  const strip = new ImageData(256, 1);
  strip.data.set(arrays[layer.colours]);
  canvas.getContext("2d").putImageData(strip, 0, 0);
  caption.textContent = layer.title;
  unit.textContent = layer.unit ? `Unit: ${layer.unit}.` : "";
  ticks.replaceChildren(...layer.ticks.map((text) => element("span", {}, text)));
  overlay.show(layer, Number(byId("threshold").value));
  showOverlay();
}

// A sentence on why less is coloured than the legend shows, or an empty string.
function whatIsHidden() {
  const { layer } = overlay;
  const step = Number(byId("threshold").value);
  if (!byId("shown").checked) return "The heatmap is hidden.";
  if (byId("opacity").value < LEAST_KEPT_OPACITY)
    return `The opacity is ${byId("opacity").value}%.`;
  if (!step) return "";
  if (layer.kind === "weight") return "Patches that count little are hidden.";
  const cutoff = layer.isSigned ? `±${layer.cutoffs[step]}` : `${step}%`;
  return `Coloured only from ${cutoff}.`;
}

function showOverlay() {
  byId("cutoff").textContent = whatIsHidden();
  const opacity = byId("shown").checked ? byId("opacity").value / 100 : 0;
  // Up to half opacity a probability leaves the tissue its lightness, so that nuclei can be read.
  const isTint = overlay.layer.kind === "probability" && opacity <= 0.5;
  // Yellow over pink would be tan. As in the PNG, a paler colour replaces twice as much stain.
  overlay.setOpacity(isTint ? 2 * opacity : opacity);
  Object.assign(map.getPane("heat").style, {
    mixBlendMode: isTint ? "color" : "",
    filter: isTint ? "saturate(0.5)" : "",
  });
  for (const pane of ["lesions", "unscored"]) map.getPane(pane).hidden = !byId("shown").checked;
}

// The class and the layer stay with their slide. Each slide opens on its own likeliest class, and on
// the first layer, since even a normal slide has patches of high weight.
function keepSettings() {
  const form = byId("controls");
  const slideKey = `${KEY}:${data.slide}`;
  const { opacity, threshold } = recall(KEY) ?? {};
  const kept = { ...recall(slideKey, "sessionStorage") };
  if (opacity >= LEAST_KEPT_OPACITY) kept.opacity = opacity;
  if (threshold <= MOST_KEPT_THRESHOLD) kept.threshold = threshold;
  for (const [id, value] of Object.entries(kept)) byId(id).value = value;
  for (const list of form.querySelectorAll("select"))
    list.selectedIndex = Math.max(list.selectedIndex, 0);
  form.addEventListener("input", () => {
    remember(KEY, { opacity: byId("opacity").value, threshold: byId("threshold").value });
    const shown = { class: byId("class").value, layer: byId("layer").value };
    remember(slideKey, shown, "sessionStorage");
  });
}

function showClass() {
  showLayer();
  showTopPatches(chosenClass());
}

export function addControls() {
  const kinds = data.classes[0].layers.map(({ kind }) => kind);
  const weight = kinds[0] === "weight" ? "Attention" : "Weight";
  const names = { probability: "Probability", score: "Score", evidence: "Signed evidence", weight };
  byId("class").append(...data.classes.map(({ name }) => element("option", {}, name)));
  byId("layer").append(...kinds.map((kind) => element("option", {}, names[kind])));
  for (const list of [byId("class"), byId("layer")]) list.labels[0].hidden = list.length < 2;
  keepSettings();
  byId("class").onchange = showClass;
  byId("layer").onchange = showLayer;
  byId("threshold").oninput = showLayer;
  byId("shown").onchange = showOverlay;
  byId("opacity").oninput = showOverlay;
  onKey("h", () => byId("shown").click());
  showClass();
  overlay.addTo(map);
  hatching?.addTo(map);
}
