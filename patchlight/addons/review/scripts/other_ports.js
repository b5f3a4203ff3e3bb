// Unsaved work that this browser holds from a viewer of the same folder on another port.
// A page can read only its own port's storage, but all ports share their cookies. For that reason
// a cookie holds no work, and only the random id of the port's last unsaved entry.
import { unsaved } from "./journal.js";
import { ask } from "./server.js";
import { site } from "./site.js";

const NAME = `patchlight-unsaved-${site.id}-`;
const YEAR_S = 365 * 24 * 3600;

function setCookie(port, id) {
  const age = id ? YEAR_S : 0;
  // biome-ignore lint/suspicious/noDocumentCookie: Firefox and Safari of 2023 have no cookieStore.
  document.cookie = `${NAME}${port}=${id}; path=/; max-age=${age}; samesite=strict`;
}

export const noteUnsaved = () => setCookie(location.port, [...unsaved.keys()].at(-1) ?? "");

export async function portsWithUnsavedWork() {
  const ports = [];
  for (const [, port, id] of document.cookie.matchAll(`${NAME}(\\d+)=([\\w-]+)`)) {
    if (port === location.port) continue;
    // The work may have reached the folder after all, as a file or from a viewer that woke up.
    if (await ask(`logged/${id}`)) setCookie(port, "");
    else ports.push(port);
  }
  return ports;
}
