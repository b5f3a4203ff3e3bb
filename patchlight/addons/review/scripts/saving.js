// Getting the reader's work out of the browser: to the server at once, or as one file.
import { byId } from "../../../heatmaps/scripts/dom.js";
import { recall, remember } from "../../../heatmaps/scripts/memory.js";
import { changes, isKept, markSaved, merge, unsaved } from "./journal.js";
import { addNaming } from "./naming.js";
import { noteUnsaved, portsWithUnsavedWork } from "./other_ports.js";
import { nameOf, readerId } from "./reader.js";
import { batch, download, load, SENT } from "./returned_file.js";
import { ask, NO_ANSWER, PATIENCE_MS } from "./server.js";
import { site } from "./site.js";

const RETRY_MS = 3000;
const TYPING_MS = 1000;
const MOST_A_REQUEST = 200;
let timer;
let isSending = false;
let problem = "";
let otherPorts = [];
let showOthers;

function stateOfCopy() {
  const sent = new Set(recall(SENT));
  if (![...unsaved.values()].some(({ slide }) => slide))
    return "This browser holds no work on these slides yet, so a saved file would be empty.";
  if (!nameOf(readerId))
    return "Kept in this browser. Give your name above, then save the file and send it.";
  if (!sent.size) return "Kept in this browser. When you are done, save the file and send it.";
  return [...unsaved.keys()].every((id) => sent.has(id))
    ? "Kept in this browser. The file that you saved last has all of your work."
    : "Kept in this browser. Your last file lacks the latest work, so save it again.";
}

const leftOnPort = (port) =>
  `Work that was entered on port ${port} is not saved yet, but kept in this browser. To save it, ` +
  `end any viewer on that port, start 'patchlight view' with --port ${port}, and open its address.`;

function showState() {
  let text = unsaved.size ? "Saving…" : "All is saved.";
  if (!site.server) text = stateOfCopy();
  if (otherPorts.length) text = leftOnPort(otherPorts[0]);
  if (problem)
    text = unsaved.size ? `Not saved yet, but kept in this browser. ${problem}` : problem;
  if (!isKept && unsaved.size)
    text = `This browser cannot keep your work. Save the file before you leave. ${problem}`;
  const isAtRisk = Boolean(problem) || (!isKept && unsaved.size > 0);
  const className = isAtRisk || otherPorts.length ? "caution" : "quiet";
  Object.assign(byId("saved"), { textContent: text, className });
  byId("download").hidden = Boolean(site.server) && !(isAtRisk && unsaved.size);
}

function showProblem(text) {
  problem = text;
  showState();
}

// Says so if an exchange with the server fails or takes long. A slow one may still succeed.
async function exchange(requests) {
  const patience = setTimeout(() => showProblem(NO_ANSWER), PATIENCE_MS);
  try {
    await requests();
  } catch (error) {
    problem = error.message;
  }
  clearTimeout(patience);
  showState();
}

async function send() {
  if (isSending || !unsaved.size) return;
  isSending = true;
  const sent = [...unsaved.values()].slice(0, MOST_A_REQUEST);
  const headers = { "Content-Type": "application/json" };
  await exchange(async () => {
    await ask("entries", {
      method: "POST",
      headers,
      body: batch(sent),
      referrerPolicy: "same-origin",
    });
    await showOthers();
    markSaved(sent.map(({ id }) => id));
    noteUnsaved();
    problem = "";
  });
  isSending = false;
  sendSoon(problem ? RETRY_MS : 0);
}

// Each request becomes a file, so a comment or a name is not sent letter by letter.
function sendSoon(least) {
  clearTimeout(timer);
  const isTyping = document.activeElement?.matches("textarea, [type=text]");
  timer = setTimeout(send, Math.max(least, isTyping ? TYPING_MS : 0));
}

// Other tabs and readers may have saved more since.
function refresh(slide) {
  return exchange(async () => {
    const address = slide ? `entries/${encodeURIComponent(slide)}` : "entries";
    const [entries] = await Promise.all([ask(address), showOthers()]);
    otherPorts = await portsWithUnsavedWork();
    if (!unsaved.size) problem = "";
    merge(entries);
  });
}

// `others` shows the other readers' work anew, whenever it or this reader's may have changed.
export async function addSaving(slide, others = () => {}) {
  showOthers = others;
  byId("download").onclick = () => {
    download();
    showState();
  };
  if (byId("load")) {
    byId("load").onchange = load;
    byId("loaded").textContent = recall("loaded", "sessionStorage");
    remember("loaded", "", "sessionStorage");
  }
  changes.addEventListener("change", showState);
  addEventListener("beforeunload", (event) => {
    if (!isKept && unsaved.size) event.preventDefault();
  });
  if (site.server) {
    changes.addEventListener("change", noteUnsaved);
    changes.addEventListener("change", () => sendSoon(0));
    addEventListener("focusout", send);
    addEventListener("focus", () => refresh(slide));
    await refresh(slide);
  }
  showState();
  addNaming();
}
