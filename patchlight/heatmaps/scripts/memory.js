// What the browser remembers between pages. The pages also work where storage is disabled.
export function recall(key, store = "localStorage") {
  try {
    return JSON.parse(window[store].getItem(`patchlight:${key}`));
  } catch {
    return null;
  }
}

export function remember(key, value, store = "localStorage") {
  try {
    window[store].setItem(`patchlight:${key}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

// A choice that each tab keeps for itself. A new tab starts from the last one that any tab made.
export function rememberInTab(key, value) {
  remember(key, value, "sessionStorage");
  remember(key, value);
}

export function recallInTab(key) {
  const value = recall(key, "sessionStorage") ?? recall(key);
  remember(key, value, "sessionStorage");
  return value;
}

export function forget(key) {
  if (recall(key) !== null) localStorage.removeItem(`patchlight:${key}`);
}

export function recallAll(prefix) {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(`patchlight:${prefix}`));
    return keys.map((key) => JSON.parse(localStorage.getItem(key)));
  } catch {
    return [];
  }
}
