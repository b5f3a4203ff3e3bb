// Getting the reader's work out of the browser: to the server at once, or as one file.
import { byId, element } from "../../heatmaps/scripts/dom.js";
import { changes, isKept, keep, markSaved, merge, reader, setReader, unsaved } from "./journal.js";
import { site } from "./site.js";

const RETRY_MS = 3000;
const TYPING_MS = 1000;
const MOST_A_REQUEST = 200;
export const STOPPED =
  "The viewer has stopped. Start 'patchlight view' again, and open the address that it prints.";
let timer;
let isSending = false;
let problem = "";

const batch = (entries) =>
  JSON.stringify({ format_version: 1, pseudonyms: site.pseudonyms, entries });

export async function ask(address, options) {
  const reply = await fetch(site.server + address, options).catch(() => null);
  if (!reply || reply.status === 403) throw new Error(STOPPED);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

function showState() {
  let text = site.server
    ? "All is saved."
    : "Kept in this browser. When you are done, save the file and send it.";
  if (site.server && unsaved.size) text = "Saving…";
  if (problem)
    text = unsaved.size ? `Not saved yet, but kept in this browser. ${problem}` : problem;
  if (!isKept && unsaved.size)
    text = `This browser cannot keep your work. Save the file before you leave. ${problem}`;
  const isAtRisk = Boolean(problem) || (!isKept && unsaved.size > 0);
  Object.assign(byId("saved"), { textContent: text, className: isAtRisk ? "caution" : "quiet" });
  byId("download").hidden = Boolean(site.server) && !(isAtRisk && unsaved.size);
  if (document.activeElement !== byId("reader"))
    byId("reader").value = reader.isNamed ? reader.name : "";
}

function showProblem(error) {
  problem = error.message;
  showState();
}

async function send() {
  if (isSending || !unsaved.size) return;
  isSending = true;
  const sent = [...unsaved.values()].slice(0, MOST_A_REQUEST);
  const headers = { "Content-Type": "application/json" };
  try {
    await ask("entries", {
      method: "POST",
      headers,
      body: batch(sent),
      referrerPolicy: "same-origin",
    });
    markSaved(sent.map(({ id }) => id));
    problem = "";
  } catch (error) {
    problem = error.message;
  }
  isSending = false;
  showState();
  sendSoon(problem ? RETRY_MS : 0);
}

// Each request becomes a file, so a comment is not sent letter by letter.
function sendSoon(least) {
  clearTimeout(timer);
  timer = setTimeout(
    send,
    Math.max(least, document.activeElement?.matches("textarea") ? TYPING_MS : 0),
  );
}

function download() {
  const href = URL.createObjectURL(
    new Blob([batch([...unsaved.values()])], { type: "application/json" }),
  );
  element("a", { href, download: `review ${reader.name}.json` }).click();
}

async function load({ target }) {
  try {
    const { pseudonyms, entries } = JSON.parse(await target.files[0].text());
    if (pseudonyms !== site.pseudonyms || !entries.every(({ id }) => id)) throw new Error();
    keep(entries);
    const last = entries
      .filter(({ kind }) => kind !== "name")
      .sort((a, b) => a.time - b.time)
      .at(-1);
    if (last && !reader.isNamed) setReader(last.reader);
  } catch {
    Object.assign(byId("saved"), {
      textContent: "That file is no review of this copy.",
      className: "caution",
    });
  }
}

export async function addSaving(slide) {
  byId("download").onclick = download;
  byId("reader").onchange = ({ target }) => setReader(target.value.trim());
  if (byId("load")) byId("load").onchange = load;
  changes.addEventListener("change", showState);
  addEventListener("beforeunload", (event) => !isKept && unsaved.size && event.preventDefault());
  showState();
  if (!site.server) return;
  changes.addEventListener("change", () => sendSoon(0));
  addEventListener("focusout", send);
  // Other tabs and readers may have saved more since.
  const refresh = () =>
    ask(slide ? `entries/${encodeURIComponent(slide)}` : "entries").then((entries) => {
      if (!unsaved.size) problem = "";
      merge(entries);
    }, showProblem);
  addEventListener("focus", refresh);
  await refresh();
}
