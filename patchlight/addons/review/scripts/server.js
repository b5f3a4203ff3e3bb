// Requests to `view`, and what to tell the reader when it gives no answer.
import { site } from "./site.js";

// After this long the reader is told. The request is given up, and made again, only much later.
export const PATIENCE_MS = 5000;
const LONGEST_WAIT_MS = 60_000;
// The browser keeps unsaved work by port.
const RESTART = `'patchlight view' again with --port ${location.port}, and open the address that it prints.`;
const STOPPED = `The viewer has stopped. Start ${RESTART}`;
export const NO_ANSWER = `The viewer does not answer. If that lasts, end it, start ${RESTART}`;

export async function ask(address, options) {
  const signal = AbortSignal.timeout(LONGEST_WAIT_MS);
  const reply = await fetch(site.server + address, { ...options, signal }).catch(() => null);
  if (signal.aborted) throw new Error(NO_ANSWER);
  if (!reply || reply.status === 403) throw new Error(STOPPED);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}
