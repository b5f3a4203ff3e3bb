// Small helpers for elements and keys. Text only ever enters a page as text.
export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const TYPING = "textarea, select, input[type=text], input[type=search]";

export function onKey(key, action) {
  document.addEventListener("keydown", (event) => {
    const isChord = event.ctrlKey || event.metaKey || event.altKey;
    if (event.key?.toLowerCase() !== key || isChord || event.repeat) return;
    if (event.target.matches(TYPING) || action(event) === false) return;
    event.preventDefault();
  });
}
