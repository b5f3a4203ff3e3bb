// Small helpers for elements and keys. Text only ever enters a page as text.
export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The second click of a double click would hit whatever has moved under the pointer.
export const once = (action) => (event) => event.detail < 2 && action();

// Replaces a list's items only if `content` differs, so that a click on one is never lost.
export function fill(list, content, items) {
  const shown = JSON.stringify(content);
  if (list.shown === shown) return;
  const { scrollTop } = list;
  list.replaceChildren(...items());
  Object.assign(list, { shown, scrollTop });
}

const TYPING = "textarea, input[type=text]:not([readonly]), input[type=search]";

// Keys work wherever the focus is, except in text boxes and dialogs. If the action returns false,
// the browser handles the key as usual.
export function onKey(key, action, { repeats = false, withControl = false } = {}) {
  document.addEventListener("keydown", (event) => {
    if (event.key?.toLowerCase() !== key || (event.repeat && !repeats) || event.altKey) return;
    if ((event.ctrlKey || event.metaKey) !== withControl) return;
    if (event.target.matches(TYPING) || document.querySelector("dialog[open]")) return;
    if (action(event) !== false) event.preventDefault();
  });
}
