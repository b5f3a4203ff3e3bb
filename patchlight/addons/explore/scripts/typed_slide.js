// A slide's picture, with its tissue types over it.
import { cohort } from "./cohort.js";

export const NO_OVERLAY = 0;
export const ALL_TYPES = -1;
const TINT = 0.55;
const VEIL = 0.78;
const COLOURS = cohort.colours.map((hex) => hex.match(/\w\w/g).map((part) => parseInt(part, 16)));

async function loaded(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  return image;
}

function pixelsOf(image) {
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, image.width, image.height);
}

// All types are colours over grey. One type keeps its own look inside an outline, and the rest fades.
function overlay(pixels, numbers, shown) {
  const { data, width } = pixels;
  const isOther = (at) => numbers[at] !== shown;
  const steps = [4, -4, 8, -8, 4 * width, -4 * width, 8 * width, -8 * width];
  for (let at = 0; at < data.length; at += 4) {
    const colour = COLOURS[numbers[at] - 1];
    const grey = (data[at] + data[at + 1] + data[at + 2]) / 3;
    const isEdge = !isOther(at) && steps.some((step) => isOther(at + step));
    for (let channel = 0; channel < 3; channel++) {
      const own = data[at + channel];
      if (shown === ALL_TYPES) {
        data[at + channel] = colour ? grey + TINT * (colour[channel] - grey) : own;
      } else if (isEdge) data[at + channel] = colour[channel];
      else if (isOther(at)) data[at + channel] = own + VEIL * (255 - own);
    }
  }
}

export async function drawSlide(canvas, slide, shown) {
  // If the canvas is drawn again while the images load, only the latest request may finish.
  const ticket = Symbol();
  canvas.ticket = ticket;
  const pixels = pixelsOf(await loaded(slide.picture));
  if (slide.types && shown !== NO_OVERLAY)
    overlay(pixels, pixelsOf(await loaded(slide.types)).data, shown);
  if (canvas.ticket !== ticket) return;
  Object.assign(canvas, { width: pixels.width, height: pixels.height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  canvas.dataset.shown = shown;
}
